//! An input that is read once, from its start to its end: a file, a pipe or a terminal.

use std::fs::{File, FileType};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use oncewire::Seq;
use rustix::event::PollFlags;
use rustix::fs::OFlags;

use super::appender::{Appender, NoLink, Outcome, Role};
use super::input::{self, Ending};
use super::resume::{self, Agreement};
use crate::lines::LineBuffer;
use crate::signals::{self, TICK};
use crate::stdio;

/// For how long after a stop the lines that wait in a pipe are still appended.
const DRAIN: Duration = Duration::from_millis(200);
const UNREADABLE: &str = "cannot read the input";

/// What came of an attempt to read.
#[derive(PartialEq, Eq)]
pub enum Supply {
    More,
    /// Nothing came in the time allowed.
    Idle,
    Ended,
}

pub trait Source {
    /// Adds to `lines`, waiting up to `time` for something to come.
    fn read(&mut self, lines: &mut LineBuffer, time: Duration) -> io::Result<Supply>;

    /// Says that the input before `offset` has been dealt with.
    fn consume(&mut self, _offset: u64) -> io::Result<()> {
        Ok(())
    }

    /// How many bytes from `offset` on have been taken from an input that cannot be read again.
    fn taken_from(&self, offset: u64) -> u64;
}

/// Anything but a pipe on Linux, where a pipe can be read without taking from it.
struct Plain {
    file: File,
    is_regular: bool,
    len_read: u64,
}

impl Source for Plain {
    fn read(&mut self, lines: &mut LineBuffer, time: Duration) -> io::Result<Supply> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        if stdio::wait(&self.file, PollFlags::IN, time).is_empty() {
            return Ok(Supply::Idle);
        }
        match lines.fill(|room| self.file.read(room)) {
            Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => Ok(Supply::Idle),
            Err(error) => Err(error),
            Ok(0) => Ok(Supply::Ended),
            Ok(len) => {
                self.len_read += len as u64;
                Ok(Supply::More)
            }
        }
    }

    fn taken_from(&self, offset: u64) -> u64 {
        if self.is_regular { 0 } else { self.len_read - offset }
    }
}

fn source_of(file: File, kind: FileType) -> io::Result<Box<dyn Source>> {
    #[cfg(target_os = "linux")]
    if kind.is_fifo() {
        return Ok(Box::new(super::pipe::Pipe::new(file)?));
    }
    Ok(Box::new(Plain { file, is_regular: kind.is_file(), len_read: 0 }))
}

/// A FIFO that a node keeps open from one writer to the next.
pub struct KeptFifo {
    pub path: PathBuf,
    pub inode: u64,
}

pub fn feed(
    file: File,
    resumes: bool,
    fifo: Option<KeptFifo>,
    appender: &mut Appender,
) -> anyhow::Result<Ending> {
    let kind = file.metadata().context(UNREADABLE)?.file_type();
    let source = source_of(file, kind).context(UNREADABLE)?;
    let mut stream = Stream {
        source,
        fifo,
        lines: LineBuffer::new(appender.max_line()),
        is_regular: kind.is_file(),
        has_ended: false,
        stop: Stop::default(),
        is_resumable: (resumes || appender.producer.appended() == Seq(0))
            && !appender.args.skip_bad_lines,
        appender,
    };
    if resumes && !stream.resume()? {
        return stream.stopped(true);
    }
    let ending = stream.append_all();
    stream.source.consume(stream.lines.offset()).context(UNREADABLE)?;
    ending.map_err(|error| match error.downcast_ref() {
        Some(NoLink { .. }) => anyhow!(
            "{error}: give a link and {}, or use a new ring with a larger --ring-size",
            stream.way_on()
        ),
        None => error,
    })
}

/// When a stop was first seen.
#[derive(Default)]
struct Stop(Option<Instant>);

impl Stop {
    fn is_overdue(&mut self) -> bool {
        signals::should_stop() && self.0.get_or_insert_with(Instant::now).elapsed() > DRAIN
    }
}

struct Stream<'a> {
    appender: &'a mut Appender,
    source: Box<dyn Source>,
    fifo: Option<KeptFifo>,
    lines: LineBuffer,
    is_regular: bool,
    has_ended: bool,
    stop: Stop,
    /// `--resume` counts every op in the ring, so it is right only if each is a line of this input.
    is_resumable: bool,
}

impl Stream<'_> {
    /// Returns false if a stop cuts it short.
    fn resume(&mut self) -> anyhow::Result<bool> {
        let Self { appender, source, lines, has_ended, stop, .. } = self;
        let read_more = |lines: &mut LineBuffer| {
            source.consume(lines.offset())?;
            if !*has_ended && source.read(lines, TICK)? == Supply::Ended {
                *has_ended = true;
                lines.finish();
            }
            Ok(!*has_ended && !stop.is_overdue())
        };
        let (ring, appended) = (appender.args.ring(), appender.producer.appended());
        let agreement =
            resume::pass_over(ring, (Seq(0), appended), &appender.decoder, lines, read_more)?;
        if matches!(agreement, Agreement::Shorter { .. }) && !*has_ended {
            return Ok(false);
        }
        resume::require(agreement, lines, appended).map(|()| true)
    }

    fn append_all(&mut self) -> anyhow::Result<Ending> {
        let mut wait_for_room = Duration::ZERO;
        loop {
            let is_stopping = signals::should_stop();
            let is_overdue = is_stopping && self.is_regular || self.stop.is_overdue();
            let outcome = self.appender.append_next(&mut self.lines, wait_for_room)?;
            wait_for_room = Duration::ZERO;
            match outcome {
                Some(Outcome::Appended(_) | Outcome::Blank) => {}
                Some(Outcome::Refused(reason)) => self.refuse(&reason)?,
                Some(Outcome::Full) if is_overdue => return self.stopped(true),
                Some(Outcome::Full) => {
                    // Otherwise a kill during the wait would leave appended lines in a pipe.
                    self.source.consume(self.lines.offset()).context(UNREADABLE)?;
                    wait_for_room = TICK;
                }
                None if self.has_ended => return Ok(Ending::Exhausted),
                None => match self.read(is_stopping)? {
                    Supply::More if is_overdue => return self.stopped(true),
                    Supply::Idle if is_overdue || is_stopping && self.lines.len() == 0 => {
                        return self.stopped(false);
                    }
                    Supply::Idle => self.follow_fifo()?,
                    _ => {}
                },
            }
        }
    }

    fn read(&mut self, is_stopping: bool) -> anyhow::Result<Supply> {
        self.source.consume(self.lines.offset()).context(UNREADABLE)?;
        let time = if is_stopping { TICK / 5 } else { TICK };
        let supply = self.source.read(&mut self.lines, time).context(UNREADABLE)?;
        // A stop that reaches a whole pipeline also ends its writer, perhaps within a line.
        if supply == Supply::Ended
            && self.lines.len() > 0
            && !self.is_regular
            && signals::stops_within(TICK)
        {
            return Ok(Supply::Idle);
        }
        if supply == Supply::Ended {
            self.has_ended = true;
            self.lines.finish();
        }
        Ok(supply)
    }

    /// Goes on in the FIFO that has replaced the one being read, or shows that there is none.
    fn follow_fifo(&mut self) -> anyhow::Result<()> {
        let Some(KeptFifo { path, inode }) = &mut self.fifo else { return Ok(()) };
        let found = path.metadata().ok().filter(|found| found.file_type().is_fifo());
        if found.as_ref().is_some_and(|found| found.ino() != *inode) {
            let file = input::open(path, OFlags::RDWR)?;
            let about = file.metadata()?;
            *inode = about.ino();
            self.source = source_of(file, about.file_type())?;
            self.lines = LineBuffer::new(self.appender.max_line());
            self.appender
                .say(format_args!("the FIFO {path:?} has been replaced: going on in the new one"));
        }
        self.appender.set_stall(
            found.is_none().then(|| format!("its FIFO {path:?} has gone: make it again")),
        );
        Ok(())
    }

    fn refuse(&mut self, reason: &str) -> anyhow::Result<()> {
        if !self.appender.args.skip_bad_lines {
            bail!("{reason}. The lines before it are in the ring: mend it, and {}", self.way_on());
        }
        self.appender.say(format_args!("skipping a line: {reason}"));
        self.lines.advance();
        Ok(())
    }

    /// Takes the rest of the first line out of the input, or the next run would make an op of that.
    fn drop_line(&mut self) -> io::Result<()> {
        let (count, start) = (self.lines.count(), Instant::now());
        while start.elapsed() < DRAIN {
            let has_line = self.lines.peek().is_some();
            if self.lines.count() > count {
                break;
            } else if has_line {
                self.lines.advance();
            } else {
                self.source.read(&mut self.lines, TICK / 5)?;
            }
        }
        self.source.consume(self.lines.offset())
    }

    fn stopped(&mut self, has_lines_left: bool) -> anyhow::Result<Ending> {
        let (taken, number) = (self.source.taken_from(self.lines.offset()), self.lines.count() + 1);
        if taken > 0 {
            self.drop_line().context(UNREADABLE)?;
            bail!(
                "stopped with {taken} bytes taken from the input that could not be appended: send them again, from line {number} on"
            );
        }
        let unsent = match self.appender.role {
            Role::Node if self.is_regular => None,
            Role::Node => has_lines_left.then(|| {
                format!(
                    "producer {:?} leaves lines in its pipe, which keeps them only while a program has it open",
                    self.appender.args.producer
                )
            }),
            Role::Command => has_lines_left
                .then(|| format!("stopped before the end of the input: {}", self.way_on())),
        };
        if !has_lines_left && self.lines.len() > 0 {
            self.appender.say(format_args!(
                "line {number} is not sent, as its end had not come by the stop"
            ));
        }
        Ok(Ending::Stopped { unsent })
    }

    fn way_on(&self) -> String {
        match self.appender.role {
            Role::Node if self.is_regular => "restart the node".into(),
            Role::Node => "restart the node; `skip_bad_lines = true` passes over bad lines".into(),
            Role::Command if self.is_resumable => "run again with --resume".into(),
            Role::Command => {
                format!(
                    "send the input again from line {} on, without --resume",
                    self.lines.count() + 1
                )
            }
        }
    }
}
