//! `recv --ack`: ops go to stdout, and are durable only once stdin has acknowledged them.
//!
//! One thread writes stdout and another reads stdin. So the consumer goes on passing
//! acknowledgements to the holders while the program is slow to read.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::anyhow;
use oncewire::{Checkpoint, Fault, Filter, Group, Node, Position, Seq, Sink};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Deserialize;

use super::stdout::{self, Failure};
use crate::args::Recv;
use crate::console::say;
use crate::format::{Encoder, json};
use crate::lines::{Line, LineBuffer};
use crate::stdio;

/// The consumer is paused while more than this waits to be written.
const MAX_UNWRITTEN: usize = 1 << 20;
/// A program may acknowledge an op by echoing its line, so these can be as long as any.
const MAX_LINE: usize = 7 * oncewire::MAX_RECORD;
/// How long acknowledgements are still read after the program has closed its end of stdout.
const LAST_ACKS: Duration = Duration::from_secs(1);

/// What has been given out of one producer, and what has come back.
#[derive(Default)]
struct Ledger {
    committed: Position,
    /// It means nothing while `unacknowledged` is empty.
    acknowledged: Position,
    /// The last op that has been given out in each epoch that is not wholly acknowledged.
    unacknowledged: VecDeque<Position>,
}

impl Ledger {
    /// With no op outstanding, that includes the ops that a filter has left out.
    fn durable(&self) -> Position {
        if self.unacknowledged.is_empty() { self.committed } else { self.acknowledged }
    }

    fn give_out(&mut self, op: Position) {
        self.unacknowledged.pop_back_if(|last| last.epoch == op.epoch);
        self.unacknowledged.push_back(op);
    }

    fn acknowledge(&mut self, seq: Seq) {
        while let Some(last) = self.unacknowledged.pop_front_if(|last| last.seq <= seq) {
            self.acknowledged = last;
        }
        if let Some(last) = self.unacknowledged.front().filter(|_| seq > self.acknowledged.seq) {
            self.acknowledged = Position { epoch: last.epoch, seq };
        }
    }
}

struct Shared {
    node: Node,
    consumer: String,
    ledgers: Mutex<BTreeMap<String, Ledger>>,
    unwritten: Mutex<Vec<u8>>,
    has_unwritten: Condvar,
    stdout_failure: Failure,
    ahead_warning: Once,
    /// How stdin has ended, once it has.
    stdin_ending: OnceLock<Result<(), String>>,
}

impl Shared {
    fn write_ops(&self) -> io::Result<()> {
        let (mut lines, mut unwritten) = (Vec::new(), self.unwritten.lock());
        loop {
            self.has_unwritten.wait_while(&mut unwritten, |unwritten| unwritten.is_empty());
            lines.clear();
            std::mem::swap(&mut lines, &mut unwritten);
            if lines.len() > MAX_UNWRITTEN {
                self.node.find_consumer(&self.consumer).inspect(|consumer| consumer.resume());
            }
            MutexGuard::unlocked(&mut unwritten, || stdout::write(&lines))?;
        }
    }

    fn read_acks(&self) -> Result<(), String> {
        let mut lines = LineBuffer::new(MAX_LINE);
        loop {
            let len = lines
                .fill(|room| stdio::read(io::stdin(), room))
                .map_err(|error| format!("cannot read stdin: {error}"))?;
            if len == 0 {
                lines.finish();
            }
            while let Some(line) = lines.peek() {
                match self.take_ack(line) {
                    // A program that was killed may have left half a line.
                    Err(_) if len == 0 => {}
                    Err(reason) => {
                        return Err(format!("line {} of stdin: {reason}", lines.count() + 1));
                    }
                    Ok(()) => {}
                }
                lines.advance();
            }
            if len == 0 {
                return Ok(());
            }
        }
    }

    fn take_ack(&self, line: Line<'_>) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Ack {
            producer: String,
            seq: u64,
        }
        let parsed = match line {
            Line::Whole(line) if line.trim_ascii().is_empty() => return Ok(()),
            Line::Whole(line) => json::parse(line),
            Line::TooLong => Err("it is too long".into()),
        };
        let Ack { producer, seq } = parsed.map_err(|reason| {
            format!(r#"{reason}. Write only acknowledgements there, such as {{"producer":"orders","seq":12}}"#)
        })?;
        match self.ledgers.lock().get_mut(&producer) {
            Some(ledger) if Seq(seq) <= ledger.committed.seq => ledger.acknowledge(Seq(seq)),
            // A program may begin by saying how far it got last time. Those ops still come, to be acknowledged.
            _ => self.ahead_warning.call_once(|| {
                say(format_args!(
                    "op {seq} of \"{}\" has not been given out in this run, so its acknowledgement is ignored, as any other such will be",
                    json::excerpt(producer.as_bytes())
                ));
            }),
        }
        Ok(())
    }
}

/// The main thread's view of the two pipes.
pub struct Acknowledged {
    shared: Arc<Shared>,
    stdout_closed_at: Option<Instant>,
}

impl Acknowledged {
    pub fn start(node: &Node, args: &Recv, encoder: Encoder) -> io::Result<(Self, AckSink)> {
        let shared = Arc::new(Shared {
            node: node.lend(),
            consumer: args.consumer().into(),
            ledgers: Mutex::default(),
            unwritten: Mutex::default(),
            has_unwritten: Condvar::new(),
            stdout_failure: Failure::default(),
            ahead_warning: Once::new(),
            stdin_ending: OnceLock::new(),
        });
        let (writer, reader) = (shared.clone(), shared.clone());
        thread::Builder::new()
            .spawn(move || writer.write_ops().map_err(|error| writer.stdout_failure.set(error)))?;
        thread::Builder::new().spawn(move || reader.stdin_ending.set(reader.read_acks()))?;
        let (checkpoint, filter) = (Checkpoint::default(), args.filter());
        let sink = AckSink { shared: shared.clone(), encoder, checkpoint, filter };
        Ok((Self { shared, stdout_closed_at: None }, sink))
    }

    /// Whether more acknowledgements can come.
    pub fn is_open(&mut self) -> anyhow::Result<bool> {
        if let Some(ending) = self.shared.stdin_ending.get() {
            return ending.clone().map(|()| false).map_err(|reason| anyhow!(reason));
        }
        Ok(self.shared.stdout_failure.is_open()?
            || self.stdout_closed_at.get_or_insert_with(Instant::now).elapsed() < LAST_ACKS)
    }
}

pub struct AckSink {
    shared: Arc<Shared>,
    encoder: Encoder,
    checkpoint: Checkpoint,
    filter: Filter,
}

impl Sink for AckSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        // An op is in the ledger before the program can see it.
        let mut ledgers = self.shared.ledgers.lock();
        for batch in group.batches() {
            let ledger = ledgers.entry(batch.producer().into()).or_default();
            if ledger.unacknowledged.is_empty() {
                ledger.acknowledged = batch.from();
            }
            batch.ops().for_each(|op| ledger.give_out(op.position()));
        }
        for advance in group.advances() {
            ledgers.entry(advance.producer().into()).or_default().committed = advance.to();
        }
        drop(ledgers);
        self.checkpoint.apply(&group);

        let mut unwritten = self.shared.unwritten.lock();
        group.ops().for_each(|op| self.encoder.encode(op, &mut unwritten));
        if unwritten.len() > MAX_UNWRITTEN
            && let Some(consumer) = self.shared.node.find_consumer(&self.shared.consumer)
        {
            consumer.pause("the program that reads its ops is behind");
        }
        self.shared.has_unwritten.notify_one();
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn synced(&self) -> Option<Checkpoint> {
        let ledgers = self.shared.ledgers.lock();
        let positions = ledgers.iter().map(|(producer, ledger)| (producer, ledger.durable()));
        Some(
            Checkpoint::from_parts(positions, [], [], &self.filter)
                .expect("the names came with ops"),
        )
    }
}
