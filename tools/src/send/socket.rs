//! A Unix socket on which many programs publish at once, and are told when each op is safe.
//!
//! Each round reads what has come, appends it, waits for one sync and then answers, so publishers
//! share the cost of that sync.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use mio::net::{UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Token};
use oncewire::{Seq, Until, WaitError};
use serde::Serialize;

use super::appender::{Appender, Outcome};
use crate::format::json;
use crate::lines::{LineBuffer, READ_LEN};
use crate::signals::{self, TICK};

/// More publishers than this wait to be accepted.
const MAX_PUBLISHERS: usize = 1024;
/// The most that the unfinished lines of all publishers may take together.
const MAX_BUFFERED: usize = 256 << 20;
/// A publisher is not read while it is owed so many runs of answers.
const MAX_OWED: usize = 1024;
/// How long the last answers are given to leave after a stop.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// How often the socket's file is looked for.
const CHECK_PLACE: Duration = Duration::from_millis(500);
const LISTENER: Token = Token(0);

pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    /// Of the socket's file, which may be removed or replaced.
    inode: u64,
}

impl Socket {
    /// Fails if the socket could not be made. One that `is_running` may be in use.
    pub fn check(path: &Path, is_running: bool) -> anyhow::Result<()> {
        let unusable = || format!("cannot make the socket {path:?}");
        if path.as_os_str().is_empty() {
            bail!("a socket needs a path: write it as unix:PATH");
        }
        std::os::unix::net::SocketAddr::from_pathname(path).with_context(unusable)?;
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        rustix::fs::access(dir, rustix::fs::Access::WRITE_OK)
            .map_err(io::Error::from)
            .with_context(unusable)?;
        match path.symlink_metadata() {
            Ok(found) if !found.file_type().is_socket() => {
                bail!("{path:?} exists, and is not a socket: move it away, or choose another path")
            }
            Ok(_) if !is_running && !is_abandoned(path) => {
                bail!(
                    "the socket {path:?} is in use: stop what listens on it, or choose another path"
                )
            }
            _ => Ok(()),
        }
    }

    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        Self::check(path, false)?;
        // It was left by a process that was killed. If it cannot be removed, binding says so.
        let _ = std::fs::remove_file(path);
        let listener =
            UnixListener::bind(path).with_context(|| format!("cannot make the socket {path:?}"))?;
        Ok(Self { listener, path: path.into(), inode: path.metadata()?.ino() })
    }

    fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|found| found.ino() == self.inode)
    }

    /// Makes the socket again if its file has gone, or shows why that cannot be done.
    fn keep_in_place(&mut self, poll: &Poll, appender: &mut Appender) -> io::Result<()> {
        if self.is_in_place() {
            return Ok(());
        }
        match Self::bind(&self.path) {
            Ok(new) => {
                *self = new;
                poll.registry().register(&mut self.listener, LISTENER, Interest::READABLE)?;
                appender.say(format_args!(
                    "the socket {:?} had gone, and has been made again",
                    self.path
                ));
                appender.set_stall(None);
            }
            Err(error) => appender.set_stall(Some(format!("its socket has gone: {error:#}"))),
        }
        Ok(())
    }

    /// Serves publishers until a stop.
    pub fn feed(mut self, appender: &mut Appender) -> anyhow::Result<()> {
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
        poll.registry().register(&mut self.listener, LISTENER, Interest::READABLE)?;
        let (mut publishers, mut last_token) = (BTreeMap::new(), LISTENER);
        let mut safety = Safety { safe: appender.producer.appended(), awaited: Seq(0) };
        let (mut stopped_at, mut first, mut checked_at) = (None, LISTENER, Instant::now());
        loop {
            if checked_at.elapsed() >= CHECK_PLACE {
                checked_at = Instant::now();
                self.keep_in_place(&poll, appender)?;
            }
            // The round that first sees a stop still takes in what had been written by then.
            let takes_more = stopped_at.is_none();
            stopped_at = stopped_at.or(signals::should_stop().then(Instant::now));
            while takes_more && publishers.len() < MAX_PUBLISHERS {
                let Ok((mut stream, _)) = self.listener.accept() else { break };
                last_token.0 += 1;
                poll.registry().register(
                    &mut stream,
                    last_token,
                    Interest::READABLE | Interest::WRITABLE,
                )?;
                publishers.insert(last_token, Publisher::new(stream, appender.max_line()));
            }
            if takes_more {
                first = take_in(&mut publishers, first, appender)?;
            }
            let safe = safety.advance(appender)?;
            publishers.retain(|_, publisher| {
                publisher.answer(appender.producer.name(), safe);
                !publisher.is_done()
            });

            let owes = publishers.values().any(Publisher::is_owed);
            if stopped_at.is_some_and(|at| !owes || at.elapsed() > LAST_ANSWERS) {
                return Ok(());
            }
            let is_busy = safe < appender.producer.appended()
                || stopped_at.is_none() && publishers.values_mut().any(Publisher::has_input);
            // A signal ends the wait early, which does no harm.
            let _ = poll.poll(&mut events, Some(if is_busy { Duration::ZERO } else { TICK }));
            for event in &events {
                publishers
                    .entry(event.token())
                    .and_modify(|publisher| publisher.is_readable = true);
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn is_abandoned(path: &Path) -> bool {
    UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Gives each publisher a turn, from `first` on, until the ring is full. Returns who is first next time.
fn take_in(
    publishers: &mut BTreeMap<Token, Publisher>,
    first: Token,
    appender: &mut Appender,
) -> anyhow::Result<Token> {
    let turns = publishers.range(first..).chain(publishers.range(..first)).map(|(token, _)| *token);
    let mut next_first = first;
    for token in Vec::from_iter(turns) {
        let publisher = publishers.get_mut(&token).expect("none has left");
        if !publisher.publish(appender)? {
            next_first = Token(token.0 + 1);
            break;
        }
    }
    if publishers.values().map(|publisher| publisher.lines.len()).sum::<usize>() > MAX_BUFFERED {
        let largest = publishers.values_mut().max_by_key(|publisher| publisher.lines.len());
        largest.expect("some publisher has the bytes").end(
            "too many long lines are being published at once: connect again, and send it again",
        );
    }
    Ok(next_first)
}

/// How far the ops are on this disk, and at every standby.
struct Safety {
    safe: Seq,
    /// It stays put until it is reached, or a steady flow would keep it ahead for ever.
    awaited: Seq,
}

impl Safety {
    fn advance(&mut self, appender: &Appender) -> anyhow::Result<Seq> {
        let producer = &appender.producer;
        if self.awaited <= self.safe {
            self.awaited = producer.appended();
        }
        if self.awaited == self.safe {
            return Ok(self.safe);
        }
        let standbys = Vec::from_iter(appender.args.standby.iter().map(String::as_str));
        let synced = producer.wait(self.awaited, Until::Synced, TICK);
        match synced
            .and_then(|()| producer.wait_for(&standbys, self.awaited, Until::Committed, TICK))
        {
            Ok(()) => self.safe = self.awaited,
            Err(WaitError::TimedOut) => {}
            Err(WaitError::Halted(_)) => std::thread::sleep(TICK),
            Err(error) => return Err(error.into()),
        }
        Ok(self.safe)
    }
}

/// The answers that are due to a publisher, in the order of its lines.
enum Owed {
    Ops { first: Seq, last: Seq },
    Refusal(String),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Answer<'a> {
    Safe { producer: &'a str, seq: u64 },
    Refused { error: &'a str },
}

struct Publisher {
    stream: UnixStream,
    lines: LineBuffer,
    is_readable: bool,
    has_ended: bool,
    owed: VecDeque<Owed>,
    /// Answers that the socket has not taken yet.
    unwritten: Vec<u8>,
}

impl Publisher {
    fn new(stream: UnixStream, max_line: usize) -> Self {
        let (lines, owed, unwritten) = (LineBuffer::new(max_line), VecDeque::new(), Vec::new());
        Self { stream, lines, is_readable: true, has_ended: false, owed, unwritten }
    }

    fn has_input(&mut self) -> bool {
        let has_bytes = self.is_readable && !self.has_ended || self.lines.peek().is_some();
        has_bytes && self.owed.len() < MAX_OWED
    }

    fn is_owed(&self) -> bool {
        !self.owed.is_empty() || !self.unwritten.is_empty()
    }

    fn is_done(&self) -> bool {
        self.has_ended && !self.is_owed()
    }

    /// Reads once, and appends the whole lines. Returns false if the ring has no room for them all.
    fn publish(&mut self, appender: &mut Appender) -> anyhow::Result<bool> {
        if self.has_input() && self.lines.peek().is_none() {
            match self.lines.fill(|room| self.stream.read(room)) {
                Ok(1..) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
                // A publisher that is killed within a line must not make an op of its start.
                Ok(0) | Err(_) => self.end("the last line has no newline, so it is not appended"),
            }
        }
        while self.owed.len() < MAX_OWED {
            match (appender.append_next(&mut self.lines, TICK)?, self.owed.back_mut()) {
                (None, _) => break,
                (Some(Outcome::Full), _) => return Ok(false),
                (Some(Outcome::Blank), _) => {
                    self.owed.push_back(Owed::Refusal("the line is blank".into()))
                }
                (Some(Outcome::Appended(seq)), Some(Owed::Ops { last, .. }))
                    if last.0 + 1 == seq.0 =>
                {
                    *last = seq;
                }
                (Some(Outcome::Appended(seq)), _) => {
                    self.owed.push_back(Owed::Ops { first: seq, last: seq });
                }
                (Some(Outcome::Refused(reason)), _) => {
                    self.owed.push_back(Owed::Refusal(reason));
                    self.lines.advance();
                }
            }
        }
        Ok(true)
    }

    /// Reads no more. If that leaves a part of a line, `reason` is the answer to it.
    fn end(&mut self, reason: &str) {
        if self.lines.len() > 0 {
            self.owed.push_back(Owed::Refusal(reason.into()));
        }
        (self.lines, self.has_ended) = (LineBuffer::new(0), true);
    }

    /// Writes the answers up to op `safe`, as far as the socket takes them.
    fn answer(&mut self, producer: &str, safe: Seq) {
        loop {
            while self.unwritten.len() < READ_LEN && self.format_answer(producer, safe) {}
            if self.unwritten.is_empty() {
                return;
            }
            match self.stream.write(&self.unwritten) {
                Ok(len) => drop(self.unwritten.drain(..len)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // It wants no answers, but what it has written still counts.
                Err(_) => (self.unwritten, self.owed) = (Vec::new(), VecDeque::new()),
            }
        }
    }

    /// Returns false if no answer is ready.
    fn format_answer(&mut self, producer: &str, safe: Seq) -> bool {
        let is_last_of_run = match self.owed.front_mut() {
            Some(Owed::Ops { first, last }) if *first <= safe => {
                json::write_line(&Answer::Safe { producer, seq: first.0 }, &mut self.unwritten);
                first.0 += 1;
                first > last
            }
            Some(Owed::Refusal(error)) => {
                json::write_line(&Answer::Refused { error }, &mut self.unwritten);
                true
            }
            _ => return false,
        };
        if is_last_of_run {
            self.owed.pop_front();
        }
        true
    }
}
