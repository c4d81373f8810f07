//! Which files a log has been rotated to, and which of them is to be read next.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::file::{FileId, Fingerprint, LogFile, SAMPLE_LEN, began_ns, modified_ns};
use super::names;

/// How many files that wait their turn are kept open. Later ones are found again by their names.
const MAX_OPEN: usize = 256;
/// How many files of one instant a horizon tells apart.
const MAX_TIES: usize = 32;

/// The set of all files that began up to some time, in little space.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Horizon {
    until_ns: u64,
    /// Those that began at just that time, as file times only move with the kernel's tick.
    inodes: Vec<u64>,
    /// When the last of them was last written. Unpacking one makes a new file, which keeps that time.
    modified_ns: u64,
}

impl Horizon {
    fn covers(&self, file: &Metadata) -> bool {
        let (began, id) = (began_ns(file), FileId::of(file));
        let is_unpacked = id.created_ns > Some(began) && began <= self.modified_ns;
        is_unpacked
            || began < self.until_ns
            || began == self.until_ns && self.inodes.contains(&id.inode)
    }

    fn include(&mut self, file: &Metadata) {
        self.merge(&Self {
            until_ns: began_ns(file),
            inodes: vec![FileId::of(file).inode],
            modified_ns: modified_ns(file),
        });
    }

    fn merge(&mut self, other: &Self) {
        self.modified_ns = self.modified_ns.max(other.modified_ns);
        if other.until_ns > self.until_ns {
            (self.until_ns, self.inodes) = (other.until_ns, Vec::new());
        }
        for inode in other.inodes.iter().filter(|_| other.until_ns == self.until_ns) {
            if !self.inodes.contains(inode) && self.inodes.len() < MAX_TIES {
                self.inodes.push(*inode);
            }
        }
    }
}

/// What a bookmark keeps of the rotated files.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Those that have been read, or were there before the log was first followed.
    done: Horizon,
    /// Those that were there while the file being read still had the log's name. None of them
    /// comes after that file, but one may be the copy that is made of it before it is truncated.
    earlier: Horizon,
    /// Files that are still to be read although a horizon may cover them. A file that is truncated
    /// again and again began before its copies, but its lines come after theirs.
    unread: Vec<FileId>,
}

pub struct Rotation {
    /// The log's path, as it was given.
    pub path: PathBuf,
    pub history: History,
    /// The files that may still have to be read. Being open, they outlast compression and deletion.
    open: Vec<Rc<LogFile>>,
}

impl Rotation {
    pub fn new(path: PathBuf, history: History) -> Self {
        Self { path, history, open: Vec::new() }
    }

    /// Counts the files that have been rotated so far as none of our business.
    pub fn skip_existing(&mut self) -> io::Result<()> {
        for (_, file) in self.list(names::is_rotated)? {
            self.history.done.include(&file);
        }
        self.skip_archives()
    }

    /// Counts the compressed files that there are now as done with, should they ever be unpacked.
    pub fn skip_archives(&mut self) -> io::Result<()> {
        for (_, file) in self.list(names::is_compressed)? {
            self.history.done.modified_ns = self.history.done.modified_ns.max(modified_ns(&file));
        }
        Ok(())
    }

    /// Whether the file has the log's name now.
    pub fn is_live(&self, file: &LogFile) -> bool {
        FileId::at(&self.path) == Some(file.id)
    }

    /// The directory that the log really lies in, and its name there.
    fn place(&self) -> (PathBuf, String) {
        let target = self.path.read_link().map(|target| self.path.with_file_name(target));
        let real = self.path.canonicalize().or(target).unwrap_or_else(|_| self.path.clone());
        let name = real.file_name().unwrap_or_default().to_string_lossy().into_owned();
        (real.parent().unwrap_or(Path::new("/")).into(), name)
    }

    /// The files beside the log whose names `is_wanted` takes, given the log's own.
    fn list(&self, is_wanted: fn(&str, &str) -> bool) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let (dir, log) = self.place();
        let entries = match dir.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => return Err(io::Error::other(format!("cannot list {dir:?}: {error}"))),
            Ok(entries) => entries.flatten(),
        };
        // A link called `app.log` may point at one dated file after another.
        let given = self.path.file_name().unwrap_or_default().to_string_lossy();
        let wanted = entries.filter(|entry| {
            [&*log, &given].iter().any(|log| is_wanted(log, &entry.file_name().to_string_lossy()))
        });
        let mut files =
            Vec::from_iter(wanted.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))));
        files.retain(|(_, file)| file.is_file());
        files.sort_by_key(|(_, file)| (began_ns(file), FileId::of(file).inode));
        Ok(files)
    }

    /// Opens the log's files that are not done with.
    pub fn look(&mut self) -> io::Result<()> {
        until_settled(|| Ok(self.try_to_look()?.then_some(())))
    }

    /// Returns false if the files were being renamed meanwhile, so that one may have been missed.
    fn try_to_look(&mut self) -> io::Result<bool> {
        let (live, files) = (LogFile::open(&self.path)?, self.list(names::is_rotated)?);
        for (path, file) in files
            .iter()
            .filter(|(_, file)| self.is_unread(file, &self.history.done))
            .take(MAX_OPEN)
            .collect::<Vec<_>>()
        {
            if !self.is_open(FileId::of(file)) {
                self.keep(LogFile::open(path)?);
            }
        }
        let live_id = live.as_ref().map(|live| live.id);
        self.keep(live);
        Ok(self.is_unchanged(&files)? && FileId::at(&self.path) == live_id)
    }

    /// Whether the rotated files are still these, under the same names.
    fn is_unchanged(&self, rotated: &[(PathBuf, Metadata)]) -> io::Result<bool> {
        let identify = |(path, file): &(PathBuf, Metadata)| (path.clone(), FileId::of(file));
        let [old, new] = [rotated, &self.list(names::is_rotated)?]
            .map(|files| BTreeSet::from_iter(files.iter().map(identify)));
        Ok(old == new)
    }

    /// The name that a file has among those that `is_wanted` takes.
    fn path_of(
        &self,
        id: FileId,
        is_wanted: fn(&str, &str) -> bool,
    ) -> io::Result<Option<PathBuf>> {
        until_settled(|| {
            let (rotated, files) = (self.list(names::is_rotated)?, self.list(is_wanted)?);
            let path =
                files.iter().find(|(_, file)| FileId::of(file) == id).map(|(path, _)| path.clone());
            Ok((path.is_some() || self.is_unchanged(&rotated)?).then_some(path))
        })
    }

    fn is_open(&self, id: FileId) -> bool {
        self.open.iter().any(|file| file.id == id)
    }

    fn keep(&mut self, file: Option<LogFile>) {
        let has_room = self.open.len() < 2 * MAX_OPEN;
        let new = file.filter(|file| !self.is_open(file.id) && (has_room || self.is_live(file)));
        self.open.extend(new.map(Rc::new));
    }

    fn is_unread(&self, file: &Metadata, horizon: &Horizon) -> bool {
        !horizon.covers(file) || self.history.unread.contains(&FileId::of(file))
    }

    /// The file that has the log's name, as of the last look.
    pub fn live(&self) -> Option<Rc<LogFile>> {
        let id = FileId::at(&self.path)?;
        self.open.iter().find(|file| file.id == id).cloned()
    }

    /// Notes that the file being read has had the log's name, and its lines, since before the last look.
    pub fn note_still_live(&mut self, current: &LogFile) -> io::Result<()> {
        for file in self.open.iter().filter(|file| file.id != current.id) {
            self.history.earlier.include(&file.metadata()?);
        }
        // Only the newest few can be a copy that a truncation is about to follow.
        let excess = self.open.len().saturating_sub(MAX_TIES);
        self.open.drain(..excess);
        Ok(())
    }

    /// The rotated files with lines that come after those of `current`, oldest first.
    pub fn waiting(&self, current: Option<FileId>) -> io::Result<Vec<Rc<LogFile>>> {
        let (live, log, mut waiting) = (self.live(), self.place().1, Vec::new());
        for file in self.open.iter().filter(|file| Some(file.id) != current) {
            let about = file.metadata()?;
            let is_part_of_live = match &live {
                Some(live) => live.id == file.id || file.is_being_copied_from(live)?,
                None => false,
            };
            let History { done, earlier, .. } = &self.history;
            if about.len() > 0
                && !is_part_of_live
                && self.is_unread(&about, done)
                && self.is_unread(&about, earlier)
            {
                waiting.push((about.modified()?, file.clone()));
            }
        }
        if waiting.len() > 1 {
            let listed = self.list(names::is_rotated)?;
            waiting.sort_by_cached_key(|(time, file)| {
                let found = listed.iter().find(|(_, about)| FileId::of(about) == file.id);
                let name = found.and_then(|(path, _)| path.file_name()).unwrap_or_default();
                (*time, names::age_order(&log, &name.to_string_lossy()))
            });
        }
        Ok(waiting.into_iter().map(|(_, file)| file).collect())
    }

    /// Notes that a file is to be read from its start, whenever it began.
    pub fn note_unread(&mut self, id: FileId) {
        if !self.history.unread.contains(&id) {
            self.history.unread.push(id);
        }
    }

    pub fn note_begun(&mut self, id: FileId) {
        self.history.unread.retain(|unread| *unread != id);
    }

    /// Finds the unread files again after a restart. Returns whether all are still there.
    pub fn find_unread(&mut self) -> io::Result<bool> {
        let mut has_all = true;
        for id in self.history.unread.clone() {
            if self.find(id)?.is_none() {
                self.note_begun(id);
                has_all = false;
            }
        }
        Ok(has_all)
    }

    /// Finds a file by its identity, under any name in the log's directory.
    pub fn find(&mut self, id: FileId) -> io::Result<Option<Rc<LogFile>>> {
        if let Some(file) = self.open.iter().find(|file| file.id == id) {
            return Ok(Some(file.clone()));
        }
        let found = until_settled(|| {
            let Some(path) = self.path_of(id, |_, _| true)? else { return Ok(Some(None)) };
            // Another file may have taken that name since.
            Ok(LogFile::open(&path)?.filter(|file| file.id == id).map(|file| Some(Rc::new(file))))
        })?;
        self.open.extend(found.clone());
        Ok(found)
    }

    /// Finds the file that had these bytes, or if it has been truncated, its copy.
    pub fn find_marked(
        &mut self,
        id: FileId,
        read: &Fingerprint,
    ) -> io::Result<Option<Rc<LogFile>>> {
        match self.find(id)? {
            Some(file) if file.matches(read)? => return Ok(Some(file)),
            Some(truncated) => self.note_unread(truncated.id),
            None => {}
        }
        // The copy may be younger than the last look.
        self.look()?;
        self.find_copy(id, read)
    }

    /// Finds the longest copy of the file `original`, of which `read` has been read.
    pub fn find_copy(
        &self,
        original: FileId,
        read: &Fingerprint,
    ) -> io::Result<Option<Rc<LogFile>>> {
        let mut best: Option<(u64, &Rc<LogFile>)> = None;
        for file in self.open.iter().filter(|file| file.id != original) {
            let is_copy = if self.is_live(file) {
                // An editor or rsync replaces a file, but a new log may well begin as the last did.
                read.end - read.start >= SAMPLE_LEN && file.matches(read)?
            } else {
                !self.history.done.covers(&file.metadata()?) && file.is_copy_of(read)?
            };
            let len = file.len()?;
            if is_copy && best.is_none_or(|(best_len, _)| len > best_len) {
                best = Some((len, file));
            }
        }
        Ok(best.map(|(_, file)| file.clone()))
    }

    /// Notes that a file has been read to its end, or with `None` that none is being read any more.
    pub fn finish(&mut self, file: Option<&LogFile>) -> io::Result<()> {
        let mut later = self.waiting(file.map(|file| file.id))?;
        later.extend(self.live());
        let History { done, earlier, unread } = &mut self.history;
        done.merge(earlier);
        if let Some(file) = file {
            done.include(&file.metadata()?);
        }
        later.retain(|file| file.metadata().is_ok_and(|about| done.covers(&about)));
        *unread = later.iter().map(|file| file.id).collect();
        let mut open = std::mem::take(&mut self.open);
        let is_needed =
            |about: Metadata| about.len() > 0 && self.is_unread(&about, &self.history.done);
        open.retain(|file| self.is_live(file) || file.metadata().is_ok_and(is_needed));
        self.open = open;
        Ok(())
    }

    /// Whether a file has a name under which the files after it would be found too.
    pub fn has_known_name(&self, file: &LogFile) -> io::Result<bool> {
        Ok(self.is_live(file) || self.path_of(file.id, names::is_rotated)?.is_some())
    }

    /// The compressed files that were last written after `since_ns` and before any file that waits.
    pub fn compressed_since(
        &self,
        since_ns: u64,
        current: Option<&LogFile>,
    ) -> io::Result<Vec<PathBuf>> {
        let next = self
            .waiting(current.map(|file| file.id))?
            .first()
            .map(|file| file.metadata())
            .transpose()?;
        let times = since_ns..next.as_ref().map_or(u64::MAX, modified_ns);
        let mut files = self.list(names::is_compressed)?;
        files.retain(|(_, file)| times.contains(&modified_ns(file)));
        files.sort_by_key(|(_, file)| modified_ns(file));
        // If the current file has been compressed meanwhile, it is the first of these.
        let is_deleted =
            current.is_some_and(|file| file.metadata().is_ok_and(|about| about.nlink() == 0));
        let has_own =
            is_deleted || files.first().is_some_and(|(_, file)| modified_ns(file) == since_ns);
        Ok(files.into_iter().skip(has_own.into()).map(|(path, _)| path).collect())
    }
}

/// Repeats an attempt that a rotation can spoil, until it gives something.
fn until_settled<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    let settled = (0..100).find_map(|_| attempt().transpose());
    settled.unwrap_or_else(|| {
        Err(io::Error::other("the log's files are renamed too often to be listed"))
    })
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    #[test]
    fn a_file_is_found_while_a_rotation_renames_it() {
        let dir = tempfile::tempdir().unwrap();
        let old = |number: u32| dir.path().join(format!("app.log.{number}"));
        (0..40).for_each(|number| fs::write(old(number), "line\n").unwrap());
        for round in 0..500 {
            let id = FileId::at(&old(round + round % 40)).unwrap();
            let mut rotation = Rotation::new(dir.path().join("app.log"), History::default());
            thread::scope(|scope| {
                scope.spawn(|| {
                    (round..round + 40)
                        .rev()
                        .for_each(|it| fs::rename(old(it), old(it + 1)).unwrap())
                });
                assert!(
                    rotation.find(id).unwrap().is_some_and(|file| file.id == id),
                    "round {round}"
                );
            });
        }
    }
}
