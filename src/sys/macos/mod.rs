//! macOS, for development. It is type-checked and has never been run, so it keeps to portable calls.

pub(crate) mod socket;

/// There is no timer that the loop could wait on, so each wait has a timeout instead.
pub(crate) mod alarm {
    use std::io;
    use std::time::{Duration, Instant};

    pub(crate) struct Alarm;

    impl Alarm {
        pub fn new(_: &mio::Registry, _: mio::Token) -> io::Result<Self> {
            Ok(Self)
        }

        pub fn ring_by(&mut self, deadline: Instant) -> io::Result<Option<Duration>> {
            Ok(Some(deadline.saturating_duration_since(Instant::now())))
        }

        pub fn has_rung(&mut self) {}
    }
}

pub(crate) mod clock {
    use rustix::time::{ClockId, Timespec, clock_gettime};

    pub(crate) fn coarse_wall_time() -> Timespec {
        clock_gettime(ClockId::Realtime)
    }
}

/// No thread can force a fence on another, so every append has its own.
pub(crate) mod fence {
    pub(crate) fn has_heavy_fence() -> bool {
        false
    }

    pub(crate) fn heavy_fence() {
        unreachable!("no doorbell is muted without a heavy fence")
    }
}

pub(crate) mod file {
    use std::fs::File;
    use std::io;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use rustix::fs::{FallocateFlags, fallocate};

    pub(crate) type FileId = (u64, u64);

    pub(crate) fn id(file: &File) -> io::Result<FileId> {
        file.metadata().map(|about| (about.dev(), about.ino()))
    }

    pub(crate) fn id_and_len(path: &Path) -> io::Result<(FileId, u64)> {
        path.metadata().map(|about| ((about.dev(), about.ino()), about.len()))
    }

    /// Here the call also sets the length, so it must not be made for a file that is longer.
    pub(crate) fn allocate(file: &File, len: u64) -> io::Result<()> {
        if file.metadata()?.len() < len {
            fallocate(file, FallocateFlags::empty(), 0, len)?;
        }
        Ok(())
    }

    /// APFS has no call for it.
    pub(crate) fn unshare(_: &File, _len: u64) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn begin_write_back(_: &File) {}
}

pub(crate) mod memory {
    use std::fs::File;
    use std::io;
    use std::path::PathBuf;

    pub(crate) fn prefer_huge_pages(_: &memmap2::MmapRaw) {}

    /// Without one, a ring in `Eager` mode asks its consumers after any crash.
    pub(crate) fn volatile_dir() -> Option<PathBuf> {
        None
    }

    pub(crate) fn create_sealed(_len: u64) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn is_sealed(_: &File) -> bool {
        false
    }
}
