//! Flow control at the holder: what a subscription may send, and which reports it asks for.

use crate::error::LinkError;
use crate::proto::batch::charge;
use crate::wire::{Asked, Position, Report, Seq};

pub(super) struct SendWindow {
    /// Any positive credit admits one batch, so this can fall below zero.
    credit: i64,
    sent: Position,
    /// What the consumer has been asked for, and what it is to be asked for.
    asked: Asked,
    wanted: Asked,
    /// The consumer is asked to sync after each so many bytes of the log, so that space is freed in time.
    ask_every: u64,
    bytes_since_ask: u64,
}

impl SendWindow {
    /// Starts at the received position of the subscription's first report.
    pub fn new(report: &Report, ask_every: u64) -> Result<Self, LinkError> {
        let mut window = Self {
            credit: 0,
            sent: report.progress.received,
            asked: Asked::default(),
            wanted: Asked::default(),
            ask_every,
            bytes_since_ask: 0,
        };
        window.handle_report(report).map(|()| window)
    }

    /// Has every commit reported at once, as other consumers wait for a standby's.
    pub fn watch_commits(&mut self) {
        self.wanted.committed = Seq(u64::MAX);
    }

    pub fn handle_report(&mut self, report: &Report) -> Result<(), LinkError> {
        let progress = report.progress;
        if ![progress.durable, progress.committed, progress.received, self.sent].is_sorted() {
            return Err(LinkError::Violation("it reported ops that it was not sent"));
        }
        self.credit = self.credit.saturating_add(report.credit.into());
        Ok(())
    }

    /// For a consumer that takes its ops elsewhere, and so may report any.
    pub fn jump_to(&mut self, position: Position) {
        self.sent = position;
    }

    /// Where the consumer will stand once it has all that it was sent.
    pub fn position(&self) -> Position {
        self.sent
    }

    pub fn has_credit(&self) -> bool {
        self.credit > 0
    }

    /// Notes a batch of `len` bytes, which stands for `log_len` bytes of the log.
    pub fn note_sent(&mut self, len: usize, log_len: usize, to: Position) {
        self.credit -= charge(len) as i64;
        self.sent = to;
        self.bytes_since_ask += log_len as u64;
        if self.bytes_since_ask >= self.ask_every {
            self.wanted.durable = to.seq;
            self.bytes_since_ask = 0;
        }
    }

    /// What to ask now, given what the producer's waiters want.
    ///
    /// An ask follows the op that it names, so a long catch-up is not synced batch by batch.
    pub fn poll_ask(&mut self, waiters: Asked) -> Option<Asked> {
        let asked = self.asked.merge(self.wanted).merge(waiters.within(self.sent.seq));
        (std::mem::replace(&mut self.asked, asked) != asked).then_some(asked)
    }
}
