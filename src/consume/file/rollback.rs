//! Takes one producer's last ops out of the output, and closes up what others wrote in between.
//!
//! The new ends of the output and of its index are first written to two redo files. A journal entry
//! then commits the roll-back, and copying the ends into place can be repeated after any crash.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::FileSink;
use super::index::Block;
use super::journal::{Entry, Lengths};
use crate::consume::{Advance, Group};

/// The block in which the first op to go lies, and how many ops come before it there.
struct Cut {
    at: Lengths,
    kept: usize,
}

impl FileSink {
    /// Commits a roll-back. The sink must be recovered afterwards, which completes it.
    pub(super) fn begin_rollback(&mut self, group: &Group<'_>) -> io::Result<()> {
        self.make_durable(false)?;
        let advance = &group.advances()[0];
        let Some(cut) = self.find_cut(advance)? else { return self.append(group) };
        let end = self.write_new_ends(advance, &cut)?;
        let mut checkpoint = self.checkpoint.clone();
        checkpoint.apply(group);
        (self.is_consistent, self.synced) = (false, None);
        self.journal.append(&Entry::RolledBack { at: cut.at, end, checkpoint })
    }

    fn find_cut(&self, advance: &Advance) -> io::Result<Option<Cut>> {
        let (common, mut end, mut cut) = (advance.to.seq, self.end.index, None);
        while end > 0 {
            let (block, start) = Block::before(&self.index, end)?;
            let ops =
                Vec::from_iter(block.ops().enumerate().filter(|(_, op)| *op.0 == advance.producer));
            for (kept, (_, seq, _)) in ops.into_iter().rev() {
                if seq > common {
                    cut = Some(Cut { at: Lengths { output: block.from, index: start }, kept });
                }
                if seq <= common.plus(1) {
                    return Ok(cut);
                }
            }
            end = start;
        }
        Ok(cut)
    }

    /// Writes what stays to the redo files, and what goes to a file for the operator.
    fn write_new_ends(&self, advance: &Advance, cut: &Cut) -> io::Result<Lengths> {
        let create = |path| File::create(path).map(BufWriter::new);
        let [output_redo, index_redo] = self.redo_paths();
        let (mut output, mut index) = (create(output_redo)?, create(index_redo)?);
        let mut lost =
            create(self.path.with_added_extension(format!("lost-{}", advance.from.epoch)))?;
        (&self.file).seek(SeekFrom::Start(cut.at.output))?;
        let (mut old, mut end, mut next, mut kept) =
            (BufReader::new(&self.file), cut.at, cut.at.index, cut.kept);
        while next < self.end.index {
            let (block, block_end) = Block::after(&self.index, next)?;
            let (mut new, mut bytes) = (Block::new(end.output), Vec::new());
            for (number, (producer, seq, len)) in block.ops().enumerate() {
                let stays = number < kept || *producer != advance.producer;
                if io::copy(&mut (&mut old).take(len), if stays { &mut output } else { &mut lost })?
                    < len
                {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                if stays {
                    new.push(producer, seq, len as usize);
                    end.output += len;
                }
            }
            if !new.is_empty() {
                new.encode(&mut bytes);
            }
            index.write_all(&bytes)?;
            (end.index, next, kept) = (end.index + bytes.len() as u64, block_end, 0);
        }
        [output, index, lost].into_iter().try_for_each(|file| file.into_inner()?.sync_all())?;
        self.journal.sync_dir().map(|()| end)
    }

    /// Completes the roll-back with which the journal ends, if it does. Returns whether it did.
    pub(super) fn finish_rollback(&mut self, entries: &[Entry]) -> io::Result<bool> {
        let [entry @ Entry::RolledBack { at, end, checkpoint }] = entries else { return Ok(false) };
        // It may have been read from the cache, and what follows cannot be undone.
        self.journal.append(entry)?;
        let parts = [(&self.file, at.output, end.output), (&self.index, at.index, end.index)];
        for (path, (mut file, at, end)) in self.redo_paths().into_iter().zip(parts) {
            let mut redo = File::open(&path).map_err(|error| {
                io::Error::other(format!("a roll-back was cut short, and needs {path:?}: {error}"))
            })?;
            if file.metadata()?.len() < at || at.checked_add(redo.metadata()?.len()) != Some(end) {
                return Err(io::Error::other(format!(
                    "a roll-back was cut short, and {path:?} does not fit it: restore all of its files together"
                )));
            }
            file.seek(SeekFrom::Start(at))?;
            io::copy(&mut redo, &mut file)?;
            file.set_len(end)?;
        }
        (self.end, self.checkpoint) = (*end, checkpoint.clone());
        self.make_durable(false)?;
        self.redo_paths().into_iter().try_for_each(fs::remove_file).map(|()| true)
    }

    fn redo_paths(&self) -> [PathBuf; 2] {
        ["position-redo", "position-index-redo"]
            .map(|extension| self.path.with_added_extension(extension))
    }
}
