//! The holder's end of a subscription: what it may send, and what it asks to hear.

use super::{LinkError, charge};
use crate::wire::{Asked, Position, Report, Seq};

pub(crate) struct Feed {
    /// Any positive credit admits one batch, so this can fall below zero.
    credit: i64,
    sent: Position,
    /// What the consumer has been asked for, and what it is to be asked for.
    asked: Asked,
    wanted: Asked,
    /// The consumer is asked to sync after each so many bytes, so that space is freed in time.
    ask_every: u64,
    unasked: u64,
}

impl Feed {
    /// Starts at the received position of the subscription's first report.
    pub fn new(report: &Report, ask_every: u64) -> Result<Self, LinkError> {
        let (asked, wanted) = Default::default();
        let sent = report.progress.received;
        let mut feed = Self { credit: 0, sent, asked, wanted, ask_every, unasked: 0 };
        feed.handle_report(report).map(|()| feed)
    }

    /// Has every commit reported at once, as others wait for a standby's.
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
    pub fn follow(&mut self, report: &Report) {
        self.sent = report.progress.received;
    }

    /// Where the consumer will stand once it has all that it was sent.
    pub fn position(&self) -> Position {
        self.sent
    }

    pub fn may_send(&self) -> bool {
        self.credit > 0
    }

    pub fn sent(&mut self, records_len: usize, to: Position) {
        self.credit -= charge(records_len) as i64;
        self.sent = to;
        self.unasked += records_len as u64;
        if self.unasked >= self.ask_every {
            (self.wanted.durable, self.unasked) = (to.seq, 0);
        }
    }

    /// What to ask now, given what the producer's waiters want.
    ///
    /// An ask follows the op that it names, so a long catch-up is not synced batch by batch.
    pub fn poll_ask(&mut self, waiters: Asked) -> Option<Asked> {
        let asked = self.asked.merge(self.wanted).merge(waiters.within(self.sent.seq));
        (asked != self.asked).then(|| {
            self.asked = asked;
            asked
        })
    }
}
