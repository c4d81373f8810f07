//! `recv` on stdout, where an op counts as soon as it is written.

use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::bail;
use oncewire::{Checkpoint, Fault, Group, Sink};
use rustix::fs::{FileType, fstat};

use crate::format::Encoder;
use crate::stdio;

/// Why stdout takes nothing more. After a failed write nobody knows how much went out, so nothing
/// is written again.
#[derive(Clone, Default)]
pub struct Failure(Arc<OnceLock<io::Error>>);

impl Failure {
    pub fn set(&self, error: io::Error) -> Fault {
        self.0.get_or_init(|| error).to_string().into()
    }

    /// A reader that has gone is no failure of ours.
    pub fn is_open(&self) -> anyhow::Result<bool> {
        match self.0.get() {
            None => Ok(true),
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            Some(error) => bail!("cannot write to stdout: {error}"),
        }
    }
}

/// Writes whole lines to stdout.
pub fn write(lines: &[u8]) -> io::Result<()> {
    if FileType::from_raw_mode(fstat(io::stdout())?.st_mode).is_file() {
        stdio::write_all(io::stdout(), lines)
    } else {
        stdio::write_lines(io::stdout(), lines)
    }
}

/// Stdout has no transactions, so its positions last only as long as the process.
pub struct Stdout {
    encoder: Encoder,
    buffer: Vec<u8>,
    checkpoint: Checkpoint,
    failure: Failure,
}

impl Stdout {
    pub fn new(encoder: Encoder) -> Self {
        Self {
            encoder,
            buffer: Vec::new(),
            checkpoint: Checkpoint::default(),
            failure: Failure::default(),
        }
    }

    pub fn failure(&self) -> Failure {
        self.failure.clone()
    }
}

impl Sink for Stdout {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        match self.failure.0.get() {
            Some(error) => Err(error.to_string().into()),
            None => Ok(self.checkpoint.clone()),
        }
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        for batch in group.batches() {
            self.buffer.clear();
            batch.ops().for_each(|op| self.encoder.encode(op, &mut self.buffer));
            write(&self.buffer).map_err(|error| self.failure.set(error))?;
        }
        self.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
