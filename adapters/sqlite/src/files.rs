//! The small files that oncewire keeps beside a database.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

/// A file's device and inode.
pub type Identity = (u64, u64);

pub fn identity(about: Metadata) -> Identity {
    (about.dev(), about.ino())
}

/// The path of a file that goes with the database, as its log does.
pub fn beside(database: &Path, suffix: &str) -> io::Result<PathBuf> {
    let mut name = database.canonicalize()?.into_os_string();
    name.push(suffix);
    Ok(name.into())
}

/// Makes a file with the database's owner and mode, as SQLite makes its log. Then whoever may use
/// the database may use the file, even if root made it.
pub fn create_like(database: &Path, path: &Path) -> io::Result<File> {
    let (model, file) = (database.metadata()?, File::create_new(path)?);
    // Only root may give a file away, and only a member may give it to a group.
    let _ = fchown(&file, None, Some(model.gid()));
    let _ = file.set_permissions(Permissions::from_mode(model.mode() & 0o666));
    let _ = fchown(&file, Some(model.uid()), None);
    Ok(file)
}
