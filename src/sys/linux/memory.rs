//! Huge pages, and files that live in memory.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use memmap2::{Advice, MmapRaw};
use rustix::fs::{
    MemfdFlags, SealFlags, StatFs, fcntl_add_seals, fcntl_get_seals, fstatfs, memfd_create, statfs,
};

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// It is only advice.
pub(crate) fn prefer_huge_pages(mapping: &MmapRaw) {
    let _ = mapping.advise(Advice::HugePage);
}

fn is_tmpfs(about: &StatFs) -> bool {
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    about.f_type as u32 == TMPFS_MAGIC
}

/// A directory whose files outlive their process, and never a power loss.
pub(crate) fn volatile_dir() -> Option<PathBuf> {
    const DIR: &str = "/dev/shm";
    statfs(DIR).is_ok_and(|about| is_tmpfs(&about)).then(|| DIR.into())
}

/// A file in memory whose size nobody can change.
pub(crate) fn create_sealed(len: u64) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("oncewire-link", flags)?);
    file.set_len(len)?;
    fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
    Ok(file)
}

/// Whether it is such a file. One of huge pages is not, as it could run out of those at a fault.
pub(crate) fn is_sealed(file: &File) -> bool {
    fcntl_get_seals(file).is_ok_and(|found| found.contains(FIXED_SIZE))
        && fstatfs(file).is_ok_and(|about| is_tmpfs(&about))
}
