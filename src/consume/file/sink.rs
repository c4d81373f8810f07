//! The sink itself: it writes the file, its index and its journal, in an order that survives any crash.

#[cfg(test)]
mod tests;

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::error::FileSinkError;
use super::index::Block;
use super::journal::{Entry, Journal, Lengths};
use super::output::{Fate, Output};
use super::recovery::{self, State, Verdict};
use super::rollback::{self, Rollback};
use crate::base::fault::Fault;
use crate::base::file::ExpectedFile;
use crate::consume::{Checkpoint, Group, Sink};
use crate::wire::Op;

/// Formatted ops are written once there are this many bytes of them.
const WRITE_LEN: usize = 256 << 10;
/// How many notices are kept until they are taken.
const MAX_NOTICES: usize = 16;

type Format = Box<dyn FnMut(Op<'_>, &mut Vec<u8>) + Send>;

/// Appends each op to a file exactly once, however often the process is killed.
///
/// Its positions are kept beside the file, under the same name with `.position` added. Copy, move
/// or delete the two together. Nothing else may write the file: whatever follows the last commit is
/// taken for a torn one, and moved to a file with `.position-cut` added.
///
/// To rotate the file, rename it within its directory, and then [`reopen`](Self::reopen) the sink or
/// open a new one. Each op is in just one of the files.
///
/// It can roll back a fork, for which it keeps about two bytes for each op in a `.position-index`
/// file. What it takes out is saved in a file with `.lost-` and the losing epoch added.
pub struct FileSink {
    path: PathBuf,
    output: Output,
    index: File,
    expected_index: ExpectedFile,
    journal: Journal,
    format: Format,
    buffer: Vec<u8>,
    state: State,
    /// The state at the last sync that succeeded.
    synced: Option<State>,
    /// How the checkpoint has changed since then, unless the next sync has to store all of it.
    unsynced_changes: Option<Checkpoint>,
    health: Health,
    notices: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    /// The files end where the state says.
    Sound,
    /// They may not, or the consumer does not know the state. Nothing is written until it loads that.
    NeedsLoad,
    /// The output may end with a part of a commit.
    FailedWrite,
    /// The cache may show bytes that the disk will never have.
    FailedSync,
}

impl FileSink {
    /// Opens or makes the file, and locks it. Each op is written as its payload and a newline.
    ///
    /// # Errors
    /// If the file is in use, or is not what its positions describe, or those are of a later version.
    /// It is left as it was.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileSinkError> {
        let path = path.as_ref();
        let failed = |error| FileSinkError::Io { path: path.into(), error };
        // Nothing is made for a sink that will be refused.
        if path.is_file() { refuse_later_version(path) } else { Self::verify(path).map(drop) }?;
        let output = Output::open(path)?;
        let (index, expected_index) = open_index(path).map_err(failed)?;
        let path = std::path::absolute(path).map_err(failed)?;
        let mut sink = Self {
            journal: Journal::beside(&path),
            path,
            output,
            index,
            expected_index,
            format: Box::new(|op, out| {
                out.extend_from_slice(op.payload());
                out.push(b'\n');
            }),
            buffer: Vec::new(),
            state: State::default(),
            synced: None,
            unsynced_changes: None,
            health: Health::NeedsLoad,
            notices: Vec::new(),
        };
        sink.recover()?;
        Ok(sink)
    }

    /// Checks that the file goes with its positions, or that neither exists, and changes nothing.
    /// Returns those positions.
    ///
    /// # Errors
    /// Those for which [`open`](Self::open) would refuse it.
    pub fn verify(path: impl AsRef<Path>) -> Result<Checkpoint, FileSinkError> {
        let path = path.as_ref();
        let failed = |error| FileSinkError::Io { path: path.into(), error };
        refuse_later_version(path)?;
        let output = path.exists().then(|| Output::open(path)).transpose()?;
        let mut journal = Journal::beside(path);
        let stored = journal.read().map_err(failed)?;
        if let Some(stored) = stored.as_ref().filter(|stored| rollback::is_unfinished(stored))
            && let (Entry::RolledBack { checkpoint, .. }, Some(_)) = (&stored.entries[0], &output)
        {
            return Ok(checkpoint.clone());
        }
        let index = File::open(index_path(path)).ok();
        let finding = recovery::examine(stored.as_ref(), path, output.as_ref(), index.as_ref());
        match finding.map_err(failed)?.verdict {
            Verdict::Mismatch(reason) => Err(mismatch(path, &journal, reason)),
            Verdict::Same(state) | Verdict::Rotated(state, _) | Verdict::Gone { state, .. } => {
                Ok(state.checkpoint)
            }
        }
    }

    /// Sets how an op is written: `format` appends its bytes to the buffer that it is given.
    #[must_use]
    pub fn format(mut self, format: impl FnMut(Op<'_>, &mut Vec<u8>) + Send + 'static) -> Self {
        self.format = Box::new(format);
        self
    }

    /// Goes on in a new file if the one that it writes has been renamed, after syncing that.
    ///
    /// Until then it goes on writing the renamed file. It needs no asking if the file is moved to
    /// another directory, emptied or deleted.
    ///
    /// # Errors
    /// If a file cannot be written, or the new one is not empty.
    pub fn reopen(&mut self) -> Result<(), FileSinkError> {
        if self.health == Health::Sound {
            self.follow_output()?;
        }
        if self.health != Health::Sound || self.output.is_at(&self.path) {
            return Ok(());
        }
        self.rotate()
    }

    /// Takes lines for a log, which say what others have done to its files and how it has responded.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    fn notify(&mut self, notice: String) {
        tracing::warn!("{notice}");
        if self.notices.len() < MAX_NOTICES {
            self.notices.push(notice);
        }
    }

    /// Brings the files and the state into line with the journal.
    fn recover(&mut self) -> Result<(), FileSinkError> {
        let journal_failed = |path: &Path, error| FileSinkError::Io { path: path.into(), error };
        let stored =
            self.journal.read().map_err(|error| journal_failed(&self.journal.path, error))?;
        if let Some(stored) = stored.as_ref().filter(|stored| rollback::is_unfinished(stored)) {
            return self.finish_rollback(&stored.entries[0]).map_err(|error| self.explain(error));
        }
        let finding =
            recovery::examine(stored.as_ref(), &self.path, Some(&self.output), Some(&self.index))
                .map_err(|error| self.explain(error))?;
        if finding.is_from_copy {
            let journal = &self.journal.path;
            self.notify(format!("{journal:?} was damaged, and has been mended from its copy"));
        }
        match finding.verdict {
            Verdict::Same(state) => {
                let synced = self.synced.clone().filter(|_| self.health == Health::FailedSync);
                self.state = synced.unwrap_or(state);
                self.cut_torn_end(None)?;
                self.index.set_len(self.state.end.index).map_err(|error| self.explain(error))?;
            }
            Verdict::Rotated(state, old) => {
                self.state = state;
                self.cut_torn_end(Some(&Output::open(&old)?))?;
                self.begin_file()?;
            }
            Verdict::Gone { state, is_closed } => {
                self.state = state;
                if !is_closed || self.state.end.output > 0 {
                    let repeats = "; the last ops that it had may be written again";
                    self.notify(format!(
                        "{:?} has been emptied, or its file has gone: going on after the ops that were synced there{}",
                        self.path,
                        if is_closed { "" } else { repeats }
                    ));
                }
                self.begin_file()?;
            }
            Verdict::Mismatch(reason) => return Err(self.mismatch(reason)),
        }
        self.health = Health::Sound;
        Ok(())
    }

    /// Cuts the output, or a `rotated` one, to the state's length. What goes may be anybody's, so it is
    /// saved, unless it is known to be from a write that has just failed.
    fn cut_torn_end(&mut self, rotated: Option<&Output>) -> Result<(), FileSinkError> {
        let (output, len) = (rotated.unwrap_or(&self.output), self.state.end.output);
        let saved = self.path.with_added_extension("position-cut");
        let is_own = matches!(self.health, Health::FailedWrite | Health::FailedSync);
        let cut = || {
            let excess = output.len()?.saturating_sub(len);
            if excess > 0 {
                if !is_own {
                    output.save_beyond(len, &saved)?;
                }
                output.file.set_len(len)?;
            }
            rotated.map_or(Ok(()), |rotated| rotated.file.sync_data()).map(|()| excess)
        };
        let excess = cut().map_err(|error| self.explain(error))?;
        if excess > 0 && !is_own {
            let from = &output.seen_at;
            self.notify(format!(
                "{excess} bytes after the last commit in {from:?} have been moved to {saved:?}; any ops in them are delivered again"
            ));
        }
        Ok(())
    }

    /// Starts the journal and the index afresh, for an empty output that goes on from the checkpoint.
    fn begin_file(&mut self) -> Result<(), FileSinkError> {
        self.state.end = Lengths::default();
        self.state.lineage.began_at = self.state.checkpoint.positions.clone();
        self.journal.restart();
        let begun = self.make_durable(false).and_then(|()| self.index.set_len(0));
        begun.map_err(|error| self.explain(error))
    }

    /// Finishes the output, and goes on in the file that is at the path now.
    fn rotate(&mut self) -> Result<(), FileSinkError> {
        let next = Output::open(&self.path)?;
        if next.len().map_err(|error| self.explain(error))? > 0 {
            return Err(self.mismatch("the file that has taken its place is not empty"));
        }
        self.health = Health::NeedsLoad;
        self.make_durable(true).map_err(|error| self.explain(error))?;
        self.output = next;
        self.begin_file()?;
        self.health = Health::Sound;
        Ok(())
    }

    /// Acts on whatever has been done to the output, so that writes go where a restart will find them.
    fn follow_output(&mut self) -> Result<(), FileSinkError> {
        match self.output.fate(self.state.end.output).map_err(|error| self.explain(error))? {
            Fate::Unharmed => return Ok(()),
            Fate::MovedAway => return self.rotate(),
            Fate::Deleted => self.output = Output::open(&self.path)?,
            Fate::Resized => {}
        }
        let known = self.state.checkpoint.clone();
        self.health = Health::NeedsLoad;
        self.recover()?;
        if self.state.checkpoint != known {
            self.health = Health::NeedsLoad;
        }
        Ok(())
    }

    /// Fails if the consumer has to load the sink before it writes or syncs again.
    fn prepare(&mut self) -> Result<(), FileSinkError> {
        if self.health == Health::Sound {
            self.follow_output()?;
        }
        match self.health {
            Health::Sound => Ok(()),
            _ => Err(self.explain(io::Error::other("it has lost ops that were not synced yet"))),
        }
    }

    fn append(&mut self, group: &Group<'_>) -> io::Result<()> {
        if !self.journal.is_started() || self.journal.needs_compacting() {
            self.make_durable(false)?;
        }
        self.health = Health::FailedWrite;
        let from = self.state.end;
        let (mut end, mut crc, mut blocks) = (from, crc32fast::Hasher::new(), Vec::new());
        let mut ops =
            group.batches().flat_map(|batch| batch.ops().map(|op| (batch.name(), op))).peekable();
        while ops.peek().is_some() {
            let mut block = Block::new(end.output);
            self.buffer.clear();
            while let Some((producer, op)) =
                ops.next_if(|_| self.buffer.len() < WRITE_LEN && !block.is_full())
            {
                let start = self.buffer.len();
                (self.format)(op, &mut self.buffer);
                block.push(producer, op.seq(), self.buffer.len().saturating_sub(start));
            }
            block.encode(&mut blocks);
            crc.update(&self.buffer);
            self.output.file.write_all(&self.buffer)?;
            end.output += self.buffer.len() as u64;
        }
        let len = self.output.len()?;
        if len != end.output {
            // If it was emptied meanwhile, all that it has now is a part of this commit.
            if len <= end.output - from.output {
                self.output.file.set_len(0)?;
            }
            self.health = Health::NeedsLoad;
            return Err(io::Error::other("something else changed its length during a write"));
        }
        self.index.write_all_at(&blocks, end.index)?;
        end.index += blocks.len() as u64;

        let mut changes = Checkpoint::default();
        changes.apply(group);
        let checks = (crc.finalize(), crc32fast::hash(&blocks));
        // Merging changes can only add to a checkpoint.
        self.unsynced_changes
            .take_if(|_| group.reinstated().chain(group.forgotten()).next().is_some());
        self.unsynced_changes.iter_mut().for_each(|unsynced| unsynced.merge(&changes));
        self.journal.append(&Entry::Written { from, end, checks, changes })?;
        self.state.checkpoint.apply(group);
        (self.state.end, self.health) = (end, Health::Sound);
        Ok(())
    }

    fn make_durable(&mut self, is_closed: bool) -> io::Result<()> {
        if self.expected_index.check(0).is_err() {
            // Only a roll-back needs what it had, and says so when it does.
            (self.index, self.expected_index) = open_index(&self.path)?;
            self.index.set_len(self.state.end.index)?;
        }
        let synced = self.output.file.sync_data().and_then(|()| self.index.sync_data());
        synced.inspect_err(|_| self.health = Health::FailedSync)?;
        self.state.lineage.syncs = self.state.lineage.syncs.saturating_add(1);
        self.state.lineage.file = self.output.id;
        let (end, syncs) = (self.state.end, self.state.lineage.syncs);
        let tail_check = self.output.tail_check(end.output)?;
        let changes =
            self.unsynced_changes.take().filter(|_| !is_closed && self.journal.wants_changes());
        let entry = if let Some((changes, synced)) = changes.zip(self.synced.as_mut()) {
            synced.end = end;
            synced.lineage.syncs = syncs;
            synced.checkpoint.merge(&changes);
            Entry::SyncedChanges { syncs, end, tail_check, changes }
        } else {
            self.synced = Some(self.state.clone());
            let State { checkpoint, lineage, .. } = self.state.clone();
            Entry::Synced { end, tail_check, is_closed, checkpoint, lineage }
        };
        self.journal.append(&entry)?;
        self.unsynced_changes = Some(Checkpoint::default());
        Ok(())
    }

    /// Commits a roll-back. The sink must be recovered afterwards, which completes it.
    fn begin_rollback(&mut self, group: &Group<'_>) -> io::Result<()> {
        self.make_durable(false)?;
        let advance = &group.advances()[0];
        if advance.to.seq < self.state.lineage.began_at.get(&advance.producer).seq {
            return Err(io::Error::other(
                "some of the ops to roll back have been rotated out of it: continue instead, or start with an empty file",
            ));
        }
        let Some((at, end)) = self.rollback_files().prepare(advance, self.state.end.index)? else {
            return self.append(group);
        };
        self.journal.sync_dir()?;
        let State { mut checkpoint, lineage, .. } = self.state.clone();
        checkpoint.apply(group);
        (self.health, self.synced) = (Health::NeedsLoad, None);
        self.journal.append(&Entry::RolledBack { at, end, checkpoint, lineage })
    }

    /// Completes the roll-back with which the journal ends.
    fn finish_rollback(&mut self, entry: &Entry) -> io::Result<()> {
        let Entry::RolledBack { at, end, checkpoint, lineage } = entry.clone() else {
            return Ok(());
        };
        // It may have been read from the cache, and what follows cannot be undone.
        self.journal.append(entry)?;
        self.rollback_files().apply(at, end)?;
        self.state = State { end, checkpoint, lineage };
        self.make_durable(false)?;
        self.rollback_files().remove_redo_files()?;
        self.health = Health::Sound;
        Ok(())
    }

    fn rollback_files(&self) -> Rollback<'_> {
        Rollback { path: &self.path, output: &self.output.file, index: &self.index }
    }

    fn explain(&self, error: io::Error) -> FileSinkError {
        FileSinkError::Io { path: self.path.clone(), error }
    }

    fn mismatch(&self, reason: &'static str) -> FileSinkError {
        mismatch(&self.path, &self.journal, reason)
    }
}

/// The copy may be stale, since it is never synced. Without a journal to compare it with, only an operator may use it.
fn mismatch(path: &Path, journal: &Journal, reason: &'static str) -> FileSinkError {
    let reason = if reason == recovery::NO_POSITIONS && journal.has_intact_copy() {
        "they are missing or damaged. Copy the intact `.position-copy` file to their path"
    } else {
        reason
    };
    FileSinkError::Mismatch { path: path.into(), positions: journal.path.clone(), reason }
}

fn refuse_later_version(path: &Path) -> Result<(), FileSinkError> {
    let journal = Journal::beside(path);
    match journal.later_version() {
        Some(version) => Err(FileSinkError::Version { positions: journal.path, version }),
        None => Ok(()),
    }
}

fn index_path(output: &Path) -> PathBuf {
    output.with_added_extension("position-index")
}

fn open_index(output: &Path) -> io::Result<(File, ExpectedFile)> {
    let path = index_path(output);
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
    let expected = ExpectedFile::new(&file, &path)?;
    Ok((file, expected))
}

impl Sink for FileSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        if self.output.fate(self.state.end.output)? == Fate::Deleted {
            self.output = Output::open(&self.path)?;
        }
        // A journal that failed to sync is started afresh, even if the file is in order.
        self.recover()?;
        Ok(self.state.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.prepare()?;
        Ok(self.append(&group).map_err(|error| self.explain(error))?)
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.prepare()?;
        Ok(self.make_durable(false).map_err(|error| self.explain(error))?)
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.prepare()?;
        self.begin_rollback(&group).map_err(|error| self.explain(error))?;
        Ok(self.recover()?)
    }
}

impl Drop for FileSink {
    /// Marks the end of the file, so that what others append to it is not cut off as a torn commit.
    fn drop(&mut self) {
        let fate = self.output.fate(self.state.end.output);
        let is_whole = matches!(fate, Ok(Fate::Unharmed | Fate::MovedAway));
        if self.health == Health::Sound && self.journal.is_started() && is_whole {
            // Without the mark, the next opening merely recovers as after a kill.
            let _ = self.make_durable(true);
        }
    }
}

impl fmt::Debug for FileSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSink")
            .field("path", &self.path)
            .field("len", &self.state.end.output)
            .finish_non_exhaustive()
    }
}
