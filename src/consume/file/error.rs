//! Why a file cannot serve as a sink.

use std::io;
use std::path::PathBuf;

use super::journal;
use crate::wire::unknown_version;

/// A [`FileSink`](super::FileSink) cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileSinkError {
    /// Another sink has the file open.
    #[error("{0:?} is in use: stop the consumer that writes it, or choose another file")]
    Locked(PathBuf),
    /// The path names a directory, a pipe or a device, from which a torn commit cannot be cut off.
    #[error("{0:?} is not a regular file: choose one that is")]
    NotAFile(PathBuf),
    /// The file is not the one that its positions describe.
    #[error(
        "{path:?} does not match its positions in {positions:?}: {reason}. {} the two \
         together, or move both away to start from the first op",
        // A reason of two sentences has a way out of its own.
        if reason.contains(". ") { "Otherwise restore" } else { "Restore" }
    )]
    #[non_exhaustive]
    Mismatch {
        /// The file.
        path: PathBuf,
        /// The file of its positions.
        positions: PathBuf,
        /// How they differ.
        reason: &'static str,
    },
    /// The positions were written in a format that this release does not know.
    #[error("{positions:?} {}", unknown_version(*.version, journal::VERSION))]
    #[non_exhaustive]
    Version {
        /// The file of positions.
        positions: PathBuf,
        /// Its version.
        version: u8,
    },
    /// The operating system refused.
    #[error("cannot write {path:?}: {error}")]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What it said.
        error: io::Error,
    },
}
