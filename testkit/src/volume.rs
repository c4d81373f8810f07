//! A file system whose power can be cut. It needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::run;

/// An image on a loop device, unmounted when this is dropped.
pub struct Volume {
    image: PathBuf,
    mount: PathBuf,
}

impl Volume {
    /// Makes the directory `mount`, and an ext4 image beside it.
    pub fn new(mount: &Path) -> Self {
        Self::format(mount, 256 << 20, Command::new("mkfs.ext4").args(["-q", "-b", "4096"]))
    }

    /// As `new`, with a file system that can share blocks between files.
    pub fn xfs(mount: &Path) -> Self {
        Self::format(mount, 320 << 20, Command::new("mkfs.xfs").args(["-q", "-m", "reflink=1"]))
    }

    fn format(mount: &Path, len: u64, mkfs: &mut Command) -> Self {
        let volume = Self { image: mount.with_added_extension("image"), mount: mount.into() };
        File::create(&volume.image).unwrap().set_len(len).unwrap();
        fs::create_dir(mount).unwrap();
        run(mkfs.arg(&volume.image));
        volume.mount();
        volume
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-o", "loop"]).args([&self.image, &self.mount]));
    }

    /// Shuts it down with nothing flushed, has `kill` end whatever uses it, and mounts it again.
    pub fn cut_power(&self, kill: impl FnOnce()) {
        // It must be this file system that is shut down, and not the one below.
        run(Command::new("mountpoint").arg(&self.mount));
        run(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(&self.mount));
        kill();
        run(Command::new("umount").arg(&self.mount));
        self.mount();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount).output();
    }
}
