//! A file system whose power can be cut. It needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::run;

/// An ext4 image on a loop device, unmounted when this is dropped.
pub struct Volume {
    image: PathBuf,
    mount: PathBuf,
}

impl Volume {
    /// Makes the directory `mount`, and the image beside it.
    pub fn new(mount: &Path) -> Self {
        let volume = Self { image: mount.with_added_extension("image"), mount: mount.into() };
        File::create(&volume.image).unwrap().set_len(256 << 20).unwrap();
        fs::create_dir(mount).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-b", "4096"]).arg(&volume.image));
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
