//! Rebuilds a ring's synced file from its mapped one, which ends with a copy of the label and the header.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use super::dir::{self, MAPPED, SYNCED, UNFINISHED};
use super::disk::Disk;
use super::header::{self, Header, RECORDS_AT};
use super::{Ring, RingError};

impl Ring {
    /// As [`open_existing`](Self::open_existing), but first rebuilds `ring.synced` from `ring.mapped` if it
    /// is [unreadable](RingError::Unreadable). What was left of it is kept, as `ring.damaged-` and a number.
    ///
    /// Opening does not do this by itself, because `ring.mapped` is never synced: if the machine has
    /// lost power since the last append, the rebuilt ring may lack ops, which its consumers then see as a fork.
    ///
    /// # Errors
    /// As for `open_existing`, and if `ring.mapped` is unusable too.
    pub fn mend(dir: impl AsRef<Path>) -> Result<Self, RingError> {
        let dir = dir.as_ref();
        let path = match Self::open_existing(dir) {
            Err(RingError::Unreadable { path, .. }) => path,
            opened => return opened,
        };
        let failed = |error| RingError::Io { action: format!("mend the ring in {dir:?}"), error };
        let mapped = dir::lock(dir)?;
        let Some((capacity, header)) = read_backup(&mapped).map_err(failed)? else {
            return Err(RingError::Unreadable { path, reason: "`ring.mapped` cannot mend it" });
        };
        rebuild(dir, capacity, header).map_err(failed)?;
        drop(mapped);
        let mut ring = Self::open_existing(dir)?;
        ring.contents.repairs.insert(0, format!("{SYNCED} has been rebuilt from {MAPPED}"));
        Ok(ring)
    }
}

/// The capacity and the header. The label is searched for, as it alone says where the records end.
fn read_backup(mut mapped: &File) -> io::Result<Option<(u64, Header)>> {
    let (start, mut end) = (mapped.metadata()?.len().saturating_sub(RECORDS_AT), Vec::new());
    mapped.seek(SeekFrom::Start(start))?;
    mapped.take(RECORDS_AT).read_to_end(&mut end)?;
    Ok(memchr::memmem::rfind_iter(&end, header::MAGIC).find_map(|at| {
        let capacity = start + at as u64;
        let mut sealed = end[at..].strip_prefix(&*header::encode_label(capacity))?;
        Some((capacity, crate::wire::unseal(&mut sealed).ok()?))
    }))
}

/// The records that the old file has are kept, and opening the ring mends the rest.
fn rebuild(dir: &Path, capacity: u64, backup: Header) -> io::Result<()> {
    let (old, new) = (dir.join(SYNCED), dir.join(UNFINISHED));
    let mut file = dir::options().create(true).truncate(true).open(&new)?;
    if old.exists() {
        io::copy(&mut File::open(&old)?.take(RECORDS_AT + capacity), &mut file)?;
    }
    dir::allocate(&file, RECORDS_AT + capacity)?;
    file.write_at(&header::encode_label(capacity), 0)?;
    let own = Header::read(&file)?.filter(|own| own.generation >= backup.generation);
    let header = own.filter(Header::is_plausible).unwrap_or(backup);
    header.write(&file).and_then(|()| header.mirror(&file))?;
    file.sync_all()?;
    if old.exists() {
        let mut names = (1..).map(|number| dir.join(format!("ring.damaged-{number}")));
        fs::rename(&old, names.find(|name| !name.exists()).expect("the numbers do not run out"))?;
    }
    fs::rename(new, old)?;
    File::open(dir)?.sync_all()
}
