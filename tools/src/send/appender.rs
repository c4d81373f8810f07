//! Makes an op of each line, whatever the lines come from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::bail;
use oncewire::jobs::{self, NewJob};
use oncewire::{AppendError, Draft, MAX_RECORD, Producer, Seq, Until};
use parking_lot::Mutex;

use super::laggards::Laggards;
use crate::args::Send;
use crate::console::say;
use crate::format::{Decoded, Decoder};
use crate::lines::{Line, LineBuffer};

/// How long a ring stays full before that counts as a stall, or without a link as a failure.
const FULL_FOR: Duration = Duration::from_millis(500);

/// What a producer is a part of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// `oncewire send`, which ends when it cannot go on.
    Command,
    /// `oncewire run`, which waits for an operator instead.
    Node,
}

/// What the appending thread shows the one that minds the terminal.
#[derive(Default)]
pub struct Progress {
    appended: AtomicU64,
    pub waiting_for: Mutex<String>,
}

impl Progress {
    pub fn appended(&self) -> u64 {
        self.appended.load(Ordering::Relaxed)
    }
}

/// What became of a line.
pub enum Outcome {
    Appended(Seq),
    /// It stands for no op.
    Blank,
    /// The ring has no room for it now.
    Full,
    /// It can never be appended, for this reason, which begins with its number.
    Refused(String),
}

pub struct Appender {
    pub producer: Producer,
    pub args: Send,
    pub role: Role,
    pub decoder: Decoder,
    pub progress: Arc<Progress>,
    laggards: Laggards,
    full_since: Option<Instant>,
    stall: Option<String>,
}

impl Appender {
    pub fn new(
        producer: Producer,
        args: Send,
        role: Role,
        progress: Arc<Progress>,
    ) -> anyhow::Result<Self> {
        progress.appended.store(producer.appended().0, Ordering::Relaxed);
        let (decoder, laggards) = (Decoder::new(&args)?, Laggards::default());
        Ok(Self {
            producer,
            args,
            role,
            decoder,
            progress,
            laggards,
            full_since: None,
            stall: None,
        })
    }

    /// The longest line that may be worth reading to its end.
    pub fn max_line(&self) -> usize {
        self.decoder.max_line(self.producer.max_payload())
    }

    /// Tries the first line of `lines`, waiting up to `time` for room, and moves past it unless the
    /// ring is full or the line is refused. Returns `None` if there is no whole line.
    pub fn append_next(
        &mut self,
        lines: &mut LineBuffer,
        time: Duration,
    ) -> anyhow::Result<Option<Outcome>> {
        let number = lines.count() + 1;
        let outcome = match lines.peek() {
            None => return Ok(None),
            Some(Line::TooLong) => Outcome::Refused(self.too_long(number)),
            Some(Line::Whole(line)) => match self.decoder.decode(line, number == 1) {
                Ok(Some(op)) => self.append(&op, number, time)?,
                Ok(None) => Outcome::Blank,
                Err(reason) => Outcome::Refused(format!("line {number} is not valid: {reason}")),
            },
        };
        if matches!(outcome, Outcome::Appended(_) | Outcome::Blank) {
            lines.advance();
        }
        Ok(Some(outcome))
    }

    fn append(&mut self, op: &Decoded<'_>, number: u64, time: Duration) -> anyhow::Result<Outcome> {
        if op.payload.len() > self.max_payload() {
            return Ok(Outcome::Refused(self.too_long(number)));
        }
        let headers = Vec::from_iter(op.headers.iter().map(|(name, value)| (&**name, &**value)));
        let key = op.key.as_deref().into_iter();
        self.producer.set_timeout(Some(time));
        let appended = if self.has_job_terms() {
            key.fold(NewJob::new(&op.payload).headers(&headers), NewJob::key)
                .priority(self.args.priority.unwrap_or(0))
                .delay(self.args.delay.unwrap_or_default())
                .append_to(&mut self.producer)
                .map(|id| id.seq)
        } else {
            self.producer.append(key.fold(Draft::new(&op.payload).headers(&headers), Draft::key))
        };
        match appended {
            Ok(seq) => {
                self.progress.appended.store(seq.0, Ordering::Relaxed);
                if self.full_since.take().is_some() {
                    self.progress.waiting_for.lock().clear();
                    self.producer.set_input_stall(self.stall.as_deref());
                }
                Ok(Outcome::Appended(seq))
            }
            Err(AppendError::Full) if time.is_zero() => Ok(Outcome::Full),
            Err(AppendError::Full) => self.note_full(number).map(|()| Outcome::Full),
            Err(error @ AppendError::TooLarge { .. }) => {
                Ok(Outcome::Refused(format!("line {number}: {error}")))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn has_job_terms(&self) -> bool {
        self.args.priority.is_some() || self.args.delay.is_some()
    }

    /// The limit that no larger ring would lift.
    fn hard_limit(&self) -> usize {
        if self.has_job_terms() || !self.args.queue.is_empty() {
            jobs::MAX_PAYLOAD
        } else {
            MAX_RECORD
        }
    }

    fn max_payload(&self) -> usize {
        self.producer.max_payload().min(self.hard_limit())
    }

    fn too_long(&self, number: u64) -> String {
        let limit = self.max_payload();
        let or = if limit < self.hard_limit() {
            ", or use a new ring with a larger --ring-size"
        } else {
            ""
        };
        format!("line {number} is over the limit of {limit} bytes for one op: split it{or}")
    }

    /// Shows who keeps the ring full, and fails if waiting cannot help.
    fn note_full(&mut self, number: u64) -> anyhow::Result<()> {
        let is_lasting = self.full_since.get_or_insert_with(Instant::now).elapsed() >= FULL_FOR;
        self.note_laggards()?;
        if !is_lasting {
            return Ok(());
        }
        // Until the ring is synced, a local queue may yet make room.
        if self.role == Role::Command
            && self.args.linking.addresses.is_empty()
            && self.producer.wait(self.producer.appended(), Until::Synced, Duration::ZERO).is_ok()
        {
            bail!(NoLink { number });
        }
        let reason = format!("its ring is full, and its input is {}", self.laggards.describe());
        self.producer.set_input_stall(Some(&reason));
        Ok(())
    }

    /// Shows who is waited for. A command fails if that is a consumer that has halted.
    pub fn note_laggards(&mut self) -> anyhow::Result<()> {
        self.laggards.update(&self.producer, &self.args.standby);
        *self.progress.waiting_for.lock() = format!("; {}", self.laggards.describe());
        if self.role == Role::Command { self.laggards.refuse_halted() } else { Ok(()) }
    }

    /// Says, once, why the input is not being read, and has the node's status show it until `None` is set.
    pub fn set_stall(&mut self, reason: Option<String>) {
        if self.stall != reason {
            reason.iter().for_each(|reason| self.say(reason));
            self.producer.set_input_stall(reason.as_deref());
            self.stall = reason;
        }
    }

    /// Reports something about this producer's input.
    pub fn say(&self, text: impl std::fmt::Display) {
        say(format_args!("producer {:?}: {text}", self.args.producer));
    }
}

/// The ring is full at this line, and nothing can drain it.
#[derive(Debug)]
pub struct NoLink {
    pub number: u64,
}

impl std::fmt::Display for NoLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the ring is full at line {}, and there is no link to drain it", self.number)
    }
}

impl std::error::Error for NoLink {}
