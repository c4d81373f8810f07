//! `send --follow`: a log that grows and is rotated.
//!
//! The ring's bookmark says which file was being read, and where. It is stored now and then, and
//! always before the first op of a file and after a line that is skipped. So the ops after it are
//! the next lines of that one file, and a restart passes over as many.

mod cursor;
mod file;
mod names;
mod rotation;

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use oncewire::{Bookmark, Seq};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use self::cursor::{Cursor, Found, Mark};
use self::file::{LogFile, SAMPLE_LEN, modified_ns, nanos};
use self::rotation::{History, Rotation};
use super::appender::{Appender, Outcome};
use super::resume::{self, Agreement};
use crate::lines::LineBuffer;
use crate::signals::{self, TICK};

/// How often a file that has not grown is asked again.
const POLL: Duration = Duration::from_millis(10);
/// How often the directory is listed while a rotation is under way.
const LOOK: Duration = Duration::from_millis(100);
/// How often the bookmark is brought up to date.
const STORE: Duration = Duration::from_secs(1);
/// How long a rotated file must have been left alone before the next is begun.
const QUIET: Duration = Duration::from_secs(1);
/// How often a restart looks for its place, in a file that is truncated as it does.
const MAX_RETURNS: usize = 10;
/// About what the ring takes for an op besides its payload.
const OP_OVERHEAD: u64 = 64;

/// The contents of the bookmark, as JSON.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Place {
    /// A hash of the log's name.
    log: u64,
    /// Absent between two files.
    current: Option<Mark>,
    history: History,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    place: Place,
    stored_ns: u64,
}

/// Fails if `path` cannot be followed. It need not exist yet.
pub fn check(path: &Path) -> anyhow::Result<()> {
    Ok(LogFile::open(path).map(drop)?)
}

/// Appends the log's lines until a stop.
pub fn feed(path: PathBuf, appender: &mut Appender) -> anyhow::Result<()> {
    let mut follower = Follower {
        rotation: Rotation::new(path, History::default()),
        cursor: None,
        lines: LineBuffer::new(0),
        stored: None,
        stored_at: Instant::now(),
        looked_at: Instant::now(),
        grew_at: Instant::now(),
        left: None,
        appender,
    };
    if !follower.resume()? {
        return Ok(());
    }
    while !signals::should_stop() {
        match follower.step() {
            // A file that has just been made may not have its permissions yet, for one.
            Err(error) if error.is::<io::Error>() => {
                follower.appender.set_stall(Some(format!("{error}; trying again")));
                signals::stops_within(LOOK);
            }
            outcome => outcome?,
        }
    }
    follower.store()
}

struct Follower<'a> {
    appender: &'a mut Appender,
    rotation: Rotation,
    /// Absent until there is a file with something to read.
    cursor: Option<Cursor>,
    lines: LineBuffer,
    /// What the bookmark holds, or `None` if it must be stored before the next op.
    stored: Option<Place>,
    stored_at: Instant,
    looked_at: Instant,
    grew_at: Instant,
    /// The file before the current one, and its length when it was left.
    left: Option<(Rc<LogFile>, u64)>,
}

impl Follower<'_> {
    fn log_hash(&self) -> u64 {
        xxh3_64(self.rotation.path.file_name().unwrap_or_default().as_encoded_bytes())
    }

    /// Returns to where the last run ended. Returns false if a stop cuts that short.
    fn resume(&mut self) -> anyhow::Result<bool> {
        let bookmark = self.appender.producer.bookmark().and_then(|bookmark| {
            let stored: Stored = serde_json::from_slice(&bookmark.bytes).ok()?;
            (stored.place.log == self.log_hash()).then_some((stored, bookmark))
        });
        match bookmark {
            Some((stored, bookmark)) => self.return_to(stored, &bookmark)?,
            None => self.begin()?,
        }
        if signals::should_stop() {
            return Ok(false);
        }
        self.store().map(|()| true)
    }

    /// Takes up a log that has not been followed. It may have been sent without `--follow`.
    fn begin(&mut self) -> anyhow::Result<()> {
        self.rotation.skip_existing()?;
        let appended = self.appender.producer.appended();
        if appended == Seq(0) {
            return Ok(());
        }
        self.look()?;
        self.open_next()?;
        let is_same =
            self.cursor.is_some() && self.pass_over(Seq(0), appended, true)? == Agreement::Whole;
        if !is_same && !signals::should_stop() {
            self.cursor = None;
            self.appender.say(format_args!(
                "its {appended} ops so far are not the lines of {:?}, which is sent from its start",
                self.rotation.path
            ));
        }
        Ok(())
    }

    fn return_to(&mut self, stored: Stored, bookmark: &Bookmark) -> anyhow::Result<()> {
        let Stored { place: Place { current, history, .. }, stored_ns } = stored;
        self.rotation.history = history;
        self.look()?;
        if !self.rotation.find_unread()? {
            self.report_gone(
                "the file that had its name has been compressed, moved or deleted unread",
            );
        }
        let Some(mark) = current else {
            return Ok(self.report_compressed(stored_ns, None)?);
        };
        // A truncation while the lines are passed over would end that early, and the rest would be sent twice.
        for _ in 0..MAX_RETURNS {
            if self.return_to_mark(&mark, bookmark)? {
                return Ok(());
            }
        }
        bail!("{:?} keeps being overwritten: follow a file that only grows", self.rotation.path)
    }

    /// Returns false if the file has been truncated meanwhile.
    fn return_to_mark(&mut self, mark: &Mark, bookmark: &Bookmark) -> anyhow::Result<bool> {
        self.cursor = None;
        let sent = mark.lines + (bookmark.last.0 - bookmark.seq.0.min(bookmark.last.0));
        let Some(file) = self.rotation.find_marked(mark.id, &mark.fingerprint)? else {
            self.report_gone(&format!(
                "the file that was sent up to line {sent} has been truncated, compressed, moved or deleted"
            ));
            self.rotation.finish(None)?;
            self.rotation.skip_archives()?;
            return Ok(true);
        };
        if !self.rotation.has_known_name(&file)? {
            self.appender.say(format_args!(
                "{:?} has been rotated to {:?}, which is not a numbered or dated name: if it was rotated more than once, the files between are not sent",
                self.rotation.path, file.path
            ));
        }
        let (is_live, is_short) =
            (self.rotation.is_live(&file), file.len()? < mark.fingerprint.end);
        self.rotation.note_begun(file.id);
        self.cursor = Some(Cursor::at_mark(file.clone(), mark)?);
        self.lines = LineBuffer::at(self.appender.max_line(), mark.offset, mark.lines);
        let agreement = self.pass_over(bookmark.seq, bookmark.last, !is_live)?;
        if is_live && !file.matches(&mark.fingerprint)? {
            return Ok(false);
        }
        match agreement {
            _ if signals::should_stop() => {}
            Agreement::Whole if !is_short => {}
            Agreement::Shorter { .. } | Agreement::Whole if !is_live => self
                .report_gone("the copy that was made before it was truncated lacks its last lines"),
            _ => self.appender.say(format_args!(
                "{:?} no longer has the lines that were sent after line {}: going on from there",
                self.rotation.path,
                self.lines.count()
            )),
        }
        Ok(true)
    }

    /// Passes over the lines of the ops after `after`. The last may lack its newline if `may_be_open`.
    fn pass_over(&mut self, after: Seq, last: Seq, may_be_open: bool) -> anyhow::Result<Agreement> {
        let Self { appender, cursor, lines, .. } = self;
        let cursor = cursor.as_mut().expect("a file has been found");
        let read_more = |lines: &mut LineBuffer| {
            let has_more = cursor.read(lines)? == Found::More;
            if !has_more && may_be_open {
                lines.finish();
            }
            Ok(has_more && !signals::should_stop())
        };
        resume::pass_over(appender.args.ring(), (after, last), &appender.decoder, lines, read_more)
    }

    fn report_gone(&self, what: &str) {
        self.appender.say(format_args!(
            "lines of {:?} may be gone for good: {what}. Going on with the lines that are left",
            self.rotation.path
        ));
    }

    fn report_compressed(&self, since_ns: u64, current: Option<&LogFile>) -> io::Result<()> {
        for path in self.rotation.compressed_since(since_ns, current)? {
            self.report_gone(&format!("{path:?} was compressed unread"));
        }
        Ok(())
    }

    /// A backup of a log cannot be told from a later file that has the same lines, so it is sent too.
    fn report_repeat(&self, finished: &Cursor) -> io::Result<()> {
        let (read, waiting) =
            (&finished.fingerprint, self.rotation.waiting(Some(finished.file.id))?);
        if let Some(next) = waiting.first().filter(|_| read.end - read.start >= SAMPLE_LEN)
            && next.is_copy_of(read)?
        {
            self.appender.say(format_args!(
                "{:?} begins as the file before it did: if it is a backup of that, its lines are sent twice",
                next.path
            ));
        }
        Ok(())
    }

    /// Appends what has been read, and then reads, changes files or waits a little.
    fn step(&mut self) -> anyhow::Result<()> {
        let Some(cursor) = &self.cursor else {
            if !self.open_next()? {
                self.store()?;
                signals::stops_within(LOOK);
            }
            return Ok(());
        };
        // A short fingerprint says little, so it is stored as it grows.
        let stored = self.stored.as_ref().and_then(|place| place.current.as_ref());
        if stored.is_none_or(|mark| {
            let print = &mark.fingerprint;
            mark.id != cursor.file.id || print.end - print.start < SAMPLE_LEN
        }) {
            self.store()?;
        }
        if !self.append_lines()? {
            return Ok(());
        }
        self.keep_up_to_date()?;
        match self.cursor.as_mut().expect("it is still there").read(&mut self.lines)? {
            Found::More => self.grew_at = Instant::now(),
            Found::Overwritten => self.follow_truncation()?,
            Found::Nothing if self.is_superseded()? => self.leave_file(true)?,
            Found::Nothing => std::thread::sleep(POLL),
        }
        self.appender.set_stall(None);
        Ok(())
    }

    /// Returns false if a stop comes before all the whole lines are appended.
    fn append_lines(&mut self) -> anyhow::Result<bool> {
        // With no more than this after the bookmark, a restart finds those ops in the ring to compare.
        let max_unmarked = self.appender.producer.max_payload() as u64 / 2;
        while self.lines.peek().is_some() {
            let mark = self.stored.as_ref().and_then(|place| place.current.as_ref());
            let (offset, count) = mark.map_or((0, 0), |mark| (mark.offset, mark.lines));
            let unmarked = self.lines.offset().saturating_sub(offset)
                + OP_OVERHEAD * self.lines.count().saturating_sub(count);
            if self.stored.is_none() || unmarked > max_unmarked {
                self.store()?;
            }
            match self.appender.append_next(&mut self.lines, TICK)? {
                Some(Outcome::Full) if signals::should_stop() => return Ok(false),
                Some(Outcome::Full) => self.keep_up_to_date()?,
                Some(Outcome::Refused(reason)) => self.refuse(&reason)?,
                _ => {}
            }
        }
        Ok(true)
    }

    fn refuse(&mut self, reason: &str) -> anyhow::Result<()> {
        let path = &self.rotation.path;
        if !self.appender.args.skip_bad_lines {
            bail!(
                "in {path:?}, {reason}. To go on without such lines, run again with --skip-bad-lines"
            );
        }
        self.appender.say(format_args!("skipping a line of {path:?}: {reason}"));
        self.lines.advance();
        self.stored = None;
        Ok(())
    }

    /// Does what is due from time to time: opening newly rotated files, and storing the bookmark.
    fn keep_up_to_date(&mut self) -> anyhow::Result<()> {
        let is_live =
            self.cursor.as_ref().is_some_and(|cursor| self.rotation.is_live(&cursor.file));
        if self.looked_at.elapsed() >= if is_live { STORE } else { LOOK } {
            self.look()?;
        }
        if self.stored_at.elapsed() >= STORE {
            self.store()?;
            self.report_late_lines()?;
        }
        Ok(())
    }

    fn look(&mut self) -> io::Result<()> {
        self.rotation.look()?;
        self.looked_at = Instant::now();
        match &self.cursor {
            Some(cursor) if self.rotation.is_live(&cursor.file) && cursor.is_intact()? => {
                self.rotation.note_still_live(&cursor.file)
            }
            _ => Ok(()),
        }
    }

    fn report_late_lines(&mut self) -> io::Result<()> {
        if let Some((file, len)) = &self.left
            && file.len()? > *len
        {
            self.appender.say(format_args!(
                "a rotated file of {:?} has grown beyond its {len} bytes after the next was begun. Those lines \
                 are not sent: have every writer reopen the log when it is rotated",
                self.rotation.path
            ));
            self.left = None;
        }
        Ok(())
    }

    /// Begins the next file that has something to read, and returns whether there is one.
    fn open_next(&mut self) -> io::Result<bool> {
        // The live file is read first. If it is rotated after that, its fingerprint shows it, and if
        // it was rotated before, the look that follows does.
        let live = LogFile::open(&self.rotation.path)?.map(Rc::new);
        let begun = live.clone().map(|live| self.read_start(live)).transpose()?.flatten();
        self.look()?;
        let mut next = None;
        for file in self.rotation.waiting(None)? {
            next = self.read_start(file)?;
            if next.is_some() {
                break;
            }
        }
        let next = next.or(begun);
        if next.is_none() && self.rotation.waiting(None)?.is_empty() {
            // Otherwise the empty files of an idle log would pile up.
            self.rotation.finish(None)?;
        }
        live.iter().for_each(|live| self.rotation.note_unread(live.id));
        let Some((cursor, lines)) = next else {
            let reason = format!("waiting for {:?}, which does not exist", self.rotation.path);
            self.appender.set_stall(live.is_none().then_some(reason));
            return Ok(false);
        };
        self.rotation.note_begun(cursor.file.id);
        if cursor.fingerprint.start > 0 {
            self.appender.say(format_args!(
                "passing over {} NUL bytes at the start of {:?}, as a truncation leaves them",
                cursor.fingerprint.start, cursor.file.path
            ));
        }
        (self.cursor, self.lines, self.grew_at) = (Some(cursor), lines, Instant::now());
        Ok(true)
    }

    fn read_start(&self, file: Rc<LogFile>) -> io::Result<Option<(Cursor, LineBuffer)>> {
        let Some((mut cursor, mut lines)) = Cursor::at_start(file, self.appender.max_line())?
        else {
            return Ok(None);
        };
        Ok((cursor.read(&mut lines)? == Found::More).then_some((cursor, lines)))
    }

    /// Whether the writer has moved on from the current file, all of which has been read.
    fn is_superseded(&mut self) -> io::Result<bool> {
        let cursor = self.cursor.as_ref().expect("a file is being read");
        if self.rotation.is_live(&cursor.file) {
            return Ok(false);
        }
        let is_live_begun = self.rotation.path.metadata().is_ok_and(|live| live.len() > 0);
        let later = self.rotation.waiting(Some(cursor.file.id))?.len() + usize::from(is_live_begun);
        let age = cursor.file.metadata()?.modified()?.elapsed().unwrap_or_default();
        let is_quiet = age.max(self.grew_at.elapsed()) >= QUIET;
        Ok((later > 1 || later == 1 && is_quiet) && !cursor.has_more()?)
    }

    /// Goes on in the copy that was made before the file was truncated, or else from the file's new start.
    fn follow_truncation(&mut self) -> anyhow::Result<()> {
        self.look()?;
        let cursor = self.cursor.as_mut().expect("a file is being read");
        self.rotation.note_unread(cursor.file.id);
        if let Some(copy) = self.rotation.find_copy(cursor.file.id, &cursor.fingerprint)? {
            self.rotation.note_begun(copy.id);
            cursor.move_to(copy)?;
            return Ok(());
        }
        self.report_gone(&format!(
            "it was truncated or overwritten after line {} had been read, and no copy lies beside it",
            self.lines.count()
        ));
        self.leave_file(false)
    }

    /// Ends the current file, which `is_whole` unless it has been truncated.
    fn leave_file(&mut self, is_whole: bool) -> anyhow::Result<()> {
        if self.lines.len() > 0 {
            self.appender.say(format_args!(
                "line {} of a rotated file of {:?} has no newline, and is sent as it is",
                self.lines.count() + 1,
                self.rotation.path
            ));
            self.lines.finish();
            if !self.append_lines()? {
                return Ok(());
            }
        }
        self.look()?;
        let cursor = self.cursor.take().expect("a file is being read");
        if is_whole {
            self.report_compressed(modified_ns(&cursor.file.metadata()?), Some(&cursor.file))?;
            self.report_repeat(&cursor)?;
            self.rotation.finish(Some(&cursor.file))?;
        } else {
            self.rotation.finish(None)?;
            self.rotation.skip_archives()?;
        }
        self.left = is_whole.then_some((cursor.file, cursor.fingerprint.end));
        self.stored = None;
        Ok(())
    }

    /// Stores the bookmark, unless it is up to date.
    fn store(&mut self) -> anyhow::Result<()> {
        let current = self.cursor.as_ref().map(|cursor| cursor.mark(&self.lines));
        let place = Place { log: self.log_hash(), current, history: self.rotation.history.clone() };
        self.stored_at = Instant::now();
        if self.stored.as_ref() != Some(&place) {
            self.cursor.iter().for_each(|cursor| cursor.file.try_to_sync());
            let stored = Stored { place, stored_ns: nanos(SystemTime::now()) };
            self.appender.producer.store_bookmark(&serde_json::to_vec(&stored)?)?;
            self.stored = Some(stored.place);
        }
        Ok(())
    }
}
