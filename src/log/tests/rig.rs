//! A ring on a disk that loses power on demand, with one consumer and a model of both.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::volume::{Fault, Volume};
use crate::base::manual_executor::ManualExecutor;
use crate::base::notifier::Notifier;
use crate::log::{
    AppendError, Cursor, Environment, LogReader, LogWriter, Release, RingError, Role, Syncer,
};
use crate::wire::record::{Kind, Records, intact_prefix};
use crate::wire::{Name, Ops, Position, Progress};

pub const CAPACITY: usize = 8192;

pub struct Rig {
    pub volume: Volume,

    pub writer: LogWriter,
    pub syncer: Syncer,
    /// Every payload appended after `start`.
    pub model: Vec<Vec<u8>>,
    start: Position,
    pub reader: LogReader,
}

pub fn consumer() -> Name {
    Name::new("c").unwrap()
}

pub fn open(volume: &Volume) -> Result<(LogWriter, Syncer), RingError> {
    open_on(volume, Arc::default())
}

pub fn open_on(
    volume: &Volume,
    executor: Arc<ManualExecutor>,
) -> Result<(LogWriter, Syncer), RingError> {
    let mut ring = volume.open(None)?;
    ring.set_release(Release::Eager)?;
    let environment = Environment { executor, retired: Arc::default(), syncer: Notifier::new() };
    let (writer, syncer) = ring.start(Name::new("p").unwrap(), Role::Origin, &environment)?;
    Ok((writer, syncer.unwrap()))
}

fn resume(writer: &LogWriter, syncer: &mut Syncer, position: Position) -> LogReader {
    syncer.flush(Instant::now()).unwrap();
    assert_eq!(writer.log().history().check(position), Ok(()));
    let mut reader = LogReader::new(writer.log().clone(), consumer());
    reader.register(Progress::at(position), Default::default(), Default::default()).unwrap();
    reader
}

impl Rig {
    /// An empty ring whose counters stand at `tail`.
    pub fn new(tail: Cursor) -> Self {
        let volume = Volume::new(CAPACITY, tail);
        let (writer, mut syncer) = open(&volume).unwrap();
        let reader = resume(&writer, &mut syncer, tail.position);
        Self { volume, writer, syncer, model: Vec::new(), start: tail.position, reader }
    }

    /// Returns whether there was room.
    pub fn append(&mut self, len: usize) -> bool {
        let mut payload = vec![0; len];
        fastrand::Rng::with_seed(self.model.len() as u64).fill(&mut payload);
        let outcome = self.writer.append(Kind::Plain, &[], len, Some(Duration::ZERO), |body| {
            body.copy_from_slice(&payload);
            Ok((len, 1))
        });
        match outcome {
            Err(AppendError::Full) => return false,
            outcome => {
                assert_eq!(outcome.unwrap(), self.start.seq.plus(self.model.len() as u64 + 1))
            }
        }
        self.model.push(payload);
        true
    }

    pub fn sync(&mut self) {
        while self.syncer.step(Instant::now()).unwrap() {}
    }

    /// Takes one batch, checks it against the model, and reports it durable. Returns whether there was one.
    pub fn deliver(&mut self, max_len: usize) -> bool {
        let Some(span) = self.reader.read(max_len).unwrap() else { return false };
        let (len, position, _) = intact_prefix(&span.records, span.from.position);
        assert_eq!((len, position), (span.records.len(), span.to.position));
        for op in Ops::new("p", Records::new(&span.records, span.from.position)) {
            assert_eq!(op.payload(), self.model[(op.seq().0 - self.start.seq.0 - 1) as usize]);
        }
        self.reader.advance(span.to);
        self.reader.report(Progress::at(span.to.position), None);
        true
    }

    /// Delivers everything, and frees what space it can.
    pub fn drain(&mut self) {
        self.sync();
        while self.deliver(CAPACITY) {}
        self.sync();
        assert_eq!(self.reader.cursor().position.seq, self.writer.seq());
    }

    /// The process dies, and the ring is opened again.
    pub fn crash(&mut self) -> Result<(), RingError> {
        self.volume.write_back();
        (self.writer, self.syncer) = open(&self.volume)?;
        self.reader = resume(&self.writer, &mut self.syncer, self.reader.cursor().position);
        Ok(())
    }

    /// The power fails during a sync. Each sector not yet synced, in either file, is old or new.
    pub fn cut_power(&mut self, is_kept: impl FnMut() -> bool) -> Result<(), RingError> {
        let synced = self.writer.log().lock().synced.position.seq;
        self.volume.platter.0.lock().fault = Some((0, Fault::Interrupted));
        let _ = self.syncer.step(Instant::now());
        self.volume.cut_power(is_kept);
        self.crash()?;
        assert!(self.writer.seq() >= synced, "a synced op is lost");
        self.model.truncate((self.writer.seq().0 - self.start.seq.0) as usize);
        Ok(())
    }
}
