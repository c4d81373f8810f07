//! A file system whose power can be cut. It needs root.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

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

    /// Kills the process that uses it, shuts it down with nothing flushed, and mounts it again.
    ///
    /// The kill comes first, as ext4 may report success for a sync that the shutdown has cut short. The
    /// shutdown follows at once, so that it does meet syncs which are under way.
    pub fn cut_power(&self, user: &mut Child) {
        // It must be this file system that is shut down, and not the one below.
        run(Command::new("mountpoint").arg(&self.mount));
        let mut shell = Command::new("xfs_io");
        shell.arg("-x").arg(&self.mount).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let mut commands = shell.stdin.take().unwrap();
        // Its complaint about an unknown command shows that it is ready.
        commands.write_all(b"hello\n").unwrap();
        shell.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        user.kill().unwrap();
        commands.write_all(b"shutdown\n").unwrap();
        drop(commands);
        shell.wait_with_output().and_then(|_| user.wait()).unwrap();
        assert!(fs::write(self.mount.join("probe"), "").is_err(), "it has not been shut down");
        run(Command::new("umount").arg(&self.mount));
        self.mount();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount).output();
    }
}
