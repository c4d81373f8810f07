//! Which kind of input a producer has.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::{Access, Mode, OFlags};

use super::appender::{Appender, Role};
use super::socket::Socket;
use super::stream::KeptFifo;
use super::{follow, resume, stream};
use crate::args::{Send, Usage};

/// How the reading of an input came to an end.
pub enum Ending {
    /// All of it has been appended.
    Exhausted,
    /// A stop came first. If that left lines behind, `unsent` says so, with the way to go on.
    Stopped { unsent: Option<String> },
}

/// What the arguments name.
enum Named<'a> {
    Stdin,
    Path(&'a Path),
    Log(&'a Path),
    Socket(&'a Path),
}

impl<'a> Named<'a> {
    fn of(args: &'a Send) -> Result<Self, Usage> {
        let file = args.file.as_deref().filter(|path| path.as_os_str() != "-");
        // A file whose name happens to begin so is still a file.
        let socket = file
            .filter(|path| !path.exists())
            .and_then(|path| path.as_os_str().as_bytes().strip_prefix(b"unix:"))
            .map(|path| Path::new(std::ffi::OsStr::from_bytes(path)));
        let refuse = |reason: &str| Err(Usage(reason.into()));
        match (&args.follow, socket, file) {
            (Some(_), Some(_), _) => refuse("a socket is not followed: leave out --follow"),
            (Some(Some(_)), _, Some(_)) => refuse("a producer has one input: name it once"),
            (Some(follow), None, file) => match follow.as_deref().or(file) {
                Some(path) if path.as_os_str() != "-" => Ok(Self::Log(path)),
                _ => refuse("--follow needs a FILE: stdin is read to its end without it"),
            },
            (None, Some(_), _) if args.resume || args.no_wait => {
                refuse("a socket has no start and no end: leave out --resume and --no-wait")
            }
            (None, Some(path), _) => Ok(Self::Socket(path)),
            (None, None, file) => Ok(file.map_or(Self::Stdin, Self::Path)),
        }
    }
}

pub enum Input {
    /// A node's producer that has none.
    Nothing,
    /// A file, a pipe or a device.
    Stream {
        file: File,
        resumes: bool,
        fifo: Option<KeptFifo>,
    },
    Log(PathBuf),
    Socket(Socket),
}

impl Input {
    /// A node resumes a file by itself, and keeps a FIFO open from one writer to the next.
    pub fn open(args: &Send, role: Role) -> anyhow::Result<Self> {
        Ok(match Named::of(args)? {
            Named::Stdin if role == Role::Node => Self::Nothing,
            Named::Stdin => {
                let stdin =
                    io::stdin().as_fd().try_clone_to_owned().context("cannot read stdin")?;
                Self::Stream { file: stdin.into(), resumes: args.resume, fifo: None }
            }
            Named::Path(path) => {
                let is_file = is_file(path, args, role)?;
                let is_kept_open = role == Role::Node && path.metadata()?.file_type().is_fifo();
                let file = open(path, if is_kept_open { OFlags::RDWR } else { OFlags::RDONLY })?;
                let inode = file.metadata()?.ino();
                let fifo = is_kept_open.then(|| KeptFifo { path: path.into(), inode });
                let resumes = if role == Role::Node { is_file } else { args.resume };
                Self::Stream { file, resumes, fifo }
            }
            Named::Log(path) => {
                follow::check(path)?;
                Self::Log(std::path::absolute(path)?)
            }
            Named::Socket(path) => Self::Socket(Socket::bind(path)?),
        })
    }

    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Log(_) | Self::Socket(_))
    }

    /// Appends its lines until it ends, or a stop comes.
    pub fn feed(self, appender: &mut Appender) -> anyhow::Result<Ending> {
        let stopped = |()| Ending::Stopped { unsent: None };
        match self {
            Self::Nothing => Ok(Ending::Exhausted),
            Self::Stream { file, resumes, fifo } => stream::feed(file, resumes, fifo, appender),
            Self::Log(path) => follow::feed(path, appender).map(stopped),
            Self::Socket(socket) => socket.feed(appender).map(stopped),
        }
    }
}

pub fn open(path: &Path, access: OFlags) -> anyhow::Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from);
    opened.map(File::from).with_context(|| format!("cannot read {path:?}"))
}

/// Whether `path` is a regular file. It fails if that cannot be read as lines at all.
fn is_file(path: &Path, args: &Send, role: Role) -> anyhow::Result<bool> {
    let kind = path.metadata().with_context(|| format!("cannot read {path:?}"))?.file_type();
    if kind.is_dir() {
        bail!("{path:?} is a directory: name a file of lines");
    }
    if kind.is_socket() {
        bail!("{path:?} is a socket: to have programs publish on it, write unix: before its path");
    }
    if kind.is_file() && role == Role::Node && args.skip_bad_lines {
        bail!(Usage(
            "a file is resumed by counting its lines, so none can be skipped: add `follow = true`"
                .into()
        ));
    }
    Ok(kind.is_file())
}

/// Refuses the input of a node's producer if the node would, without taking anything from it.
/// Returns what it is, in words.
pub fn check(args: &Send, is_running: bool) -> anyhow::Result<String> {
    Ok(match Named::of(args)? {
        Named::Stdin => "has no input".into(),
        Named::Log(path) => {
            follow::check(path)?;
            format!(
                "follows {path:?}{}",
                if path.exists() { "" } else { ", which does not exist yet" }
            )
        }
        Named::Socket(path) => {
            Socket::check(path, is_running)?;
            format!("takes ops on the socket {path:?}")
        }
        Named::Path(path) if is_file(path, args, Role::Node)? => {
            let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
            if !is_running {
                resume::check(file, args)?;
            }
            format!("reads the file {path:?}")
        }
        Named::Path(path) => {
            let is_fifo = path.metadata()?.file_type().is_fifo();
            let access = if is_fifo { Access::READ_OK | Access::WRITE_OK } else { Access::READ_OK };
            rustix::fs::access(path, access)
                .map_err(io::Error::from)
                .with_context(|| format!("cannot read {path:?}"))?;
            format!("reads the {} {path:?}", if is_fifo { "FIFO" } else { "device" })
        }
    })
}
