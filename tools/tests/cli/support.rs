//! Starting, watching and ending the processes of a test.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub use oncewire_testkit::eventually;
use rustix::process::{Pid, Signal, kill_process};

pub const ONCEWIRE: &str = env!("CARGO_BIN_EXE_oncewire");

/// The lines `1` to `count`.
pub fn numbered(count: u32) -> String {
    tagged("", 1..=count)
}

/// A line for each number, with `tag` before it.
pub fn tagged(tag: &str, numbers: std::ops::RangeInclusive<u32>) -> String {
    numbers.map(|number| format!("{tag}{number}\n")).collect()
}

/// A directory to run in, and an address that stays free between runs.
pub struct Site {
    dir: tempfile::TempDir,
    pub address: String,
}

/// A process, which is killed when this is dropped.
pub struct Running {
    pub child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Site {
    pub fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), address: oncewire_testkit::lasting_address() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        String::from_utf8(self.read(name)).unwrap().lines().map(String::from).collect()
    }

    pub fn append(&self, name: &str, text: impl AsRef<[u8]>) {
        let file = fs::File::options().append(true).create(true).open(self.path(name));
        file.unwrap().write_all(text.as_ref()).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn make_fifo(&self, name: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path(name), 0o600.into()).unwrap();
    }

    /// A node's name that no other test has.
    pub fn node(&self) -> String {
        format!("at-{}", self.address)
    }

    /// Writes `node.toml`, for a node of that name which listens on the site's address.
    pub fn configure(&self, tables: &str) {
        self.write(
            "node.toml",
            format!("node = '{}'\nlisten = '{}'\n{tables}\n", self.node(), self.address),
        );
    }

    /// What `oncewire status` shows of that node, or nothing if it does not answer.
    pub fn status(&self) -> String {
        let mut status = self.start(&format!("status --node {}", self.node()));
        eventually(|| status.has_ended());
        status.stdout()
    }

    /// The ops in a ring, as lines.
    pub fn export(&self, args: &str) -> String {
        self.start(&format!("export {args}")).ends(0, "").stdout()
    }

    /// The arguments are split at spaces, and `@` stands for the site's address.
    pub fn start(&self, args: &str) -> Running {
        self.start_with(args, |command| command)
    }

    pub fn start_with(
        &self,
        args: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Running {
        self.spawn(Command::new(ONCEWIRE), args, adjust)
    }

    /// `command` is the program, or something that runs it.
    pub fn spawn(
        &self,
        mut command: Command,
        args: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        command
            .args(args.split(' ').map(|arg| if arg == "@" { &self.address } else { arg }))
            .current_dir(&self.dir)
            .stdin(Stdio::piped());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Running { child: adjust(&mut command).spawn().unwrap(), stdout, stderr }
    }
}

impl Running {
    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn signal(&mut self, signal: Signal) -> &mut Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }

    /// Waits until stderr has `message`.
    #[track_caller]
    pub fn says(&mut self, message: &str) -> &mut Self {
        eventually(|| self.stderr().contains(message) || self.has_ended());
        assert!(self.stderr().contains(message), "{}", self.stderr());
        self
    }

    /// The whole answer to a request for `path`, at the address on which it has said it serves metrics.
    pub fn get(&mut self, path: &str) -> String {
        let stderr = self.says("http://").stderr();
        let address = stderr.split("http://").nth(1).unwrap().split('/').next().unwrap();
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(oncewire_testkit::LONG)).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut answer).map(|_| answer).unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the end, which must have this status, with `message` on stderr.
    #[track_caller]
    pub fn ends(&mut self, status: i32, message: &str) -> &mut Self {
        eventually(|| self.has_ended());
        let (code, stderr) = (self.child.wait().unwrap().code(), self.stderr());
        assert!(code == Some(status) && stderr.contains(message), "{code:?}: {stderr}");
        self
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
