//! Takes one producer's last ops out of the output, and closes up what others wrote in between.
//!
//! The new ends of the output and of its index are first written to two redo files. A journal entry
//! then commits the roll-back, and copying the ends into place can be repeated after any crash.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::index::Block;
use super::journal::{Entry, Lengths, Stored};
use crate::consume::Advance;

/// Whether the journal ends with a roll-back that is still to be copied into place.
pub(super) fn is_unfinished(journal: &Stored) -> bool {
    matches!(journal.entries[..], [Entry::RolledBack { .. }])
}

/// The files that a roll-back changes.
pub(super) struct Rollback<'a> {
    pub path: &'a Path,
    pub output: &'a File,
    pub index: &'a File,
}

/// The block in which the first op to go lies, and how many ops come before it there.
struct Cut {
    at: Lengths,
    kept: usize,
}

impl Rollback<'_> {
    /// Writes the redo files. Returns the lengths that stay and the new lengths, unless no op has to go.
    pub fn prepare(
        &self,
        advance: &Advance,
        index_len: u64,
    ) -> io::Result<Option<(Lengths, Lengths)>> {
        let Some(cut) = self.find_cut(advance, index_len)? else { return Ok(None) };
        Ok(Some((cut.at, self.write_new_ends(advance, &cut, index_len)?)))
    }

    fn find_cut(&self, advance: &Advance, index_len: u64) -> io::Result<Option<Cut>> {
        let (common, mut end, mut cut) = (advance.to.seq, index_len, None);
        while end > 0 {
            let (block, start) = Block::before(self.index, end)?;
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
    fn write_new_ends(&self, advance: &Advance, cut: &Cut, index_len: u64) -> io::Result<Lengths> {
        let create = |path| File::create(path).map(BufWriter::new);
        let [output_redo, index_redo] = self.redo_paths();
        let (mut output, mut index) = (create(output_redo)?, create(index_redo)?);
        let mut lost =
            create(self.path.with_added_extension(format!("lost-{}", advance.from.epoch)))?;
        let mut old = BufReader::new(self.output);
        old.seek(SeekFrom::Start(cut.at.output))?;
        let (mut end, mut next, mut kept) = (cut.at, cut.at.index, cut.kept);
        while next < index_len {
            let (block, block_end) = Block::after(self.index, next)?;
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
        Ok(end)
    }

    /// Puts the redo files in place of what follows `at`. It can be repeated.
    pub fn apply(&self, at: Lengths, end: Lengths) -> io::Result<()> {
        let parts = [(self.output, at.output, end.output), (self.index, at.index, end.index)];
        for (path, (mut file, at, end)) in self.redo_paths().into_iter().zip(parts) {
            let mut redo = File::open(&path).map_err(|error| {
                io::Error::other(format!("a roll-back was cut short, and needs {path:?}: {error}"))
            })?;
            if file.metadata()?.len() < at || at.checked_add(redo.metadata()?.len()) != Some(end) {
                return Err(io::Error::other(format!(
                    "a roll-back was cut short, and {path:?} does not fit it: restore all of its files together"
                )));
            }
            file.set_len(at)?;
            file.seek(SeekFrom::Start(at))?;
            io::copy(&mut redo, &mut file)?;
        }
        Ok(())
    }

    pub fn remove_redo_files(&self) -> io::Result<()> {
        self.redo_paths().into_iter().try_for_each(fs::remove_file)
    }

    fn redo_paths(&self) -> [PathBuf; 2] {
        ["position-redo", "position-index-redo"]
            .map(|extension| self.path.with_added_extension(extension))
    }
}
