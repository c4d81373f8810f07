//! Rebuilds a ring's synced file from its mapped one, which ends with a copy of the label and the header.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::RingError;
use super::dir::{self, SYNCED, UNFINISHED};
use super::disk::Disk;
use super::header::{self, Header, RECORDS_AT};

/// Rebuilds the synced file, which was found to be unreadable at `path`.
pub(super) fn rebuild_synced_file(dir: &Path, path: PathBuf) -> Result<(), RingError> {
    let failed = |error| RingError::Io { action: format!("mend the ring in {dir:?}"), error };
    let mapped = dir::lock(dir)?;
    let Some((capacity, header)) = read_backup(&mapped).map_err(failed)? else {
        return Err(RingError::Unreadable { path, reason: "`ring.mapped` cannot mend it" });
    };
    rebuild(dir, capacity, header).map_err(failed)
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
    crate::sys::file::allocate(&file, RECORDS_AT + capacity)?;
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
