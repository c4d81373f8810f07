//! The sending end of a stream of records between two members.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::error::LinkError;
use crate::log::{FeedEnded, FeedReader, Log};
use crate::proto::batch::charge;
use crate::proto::connection::{Connection, Payload};
use crate::proto::roster::RosterSender;
use crate::wire::{Ack, Mark, Message, Name, Position, ReplicaMessage};

/// The most buffers, in bytes, that batches which are not acknowledged take at the other end.
pub(super) const WINDOW: usize = 8 << 20;

pub(super) struct Feed {
    pub member: Name,
    pub stream: u32,
    reader: FeedReader,
    /// The end and the charge of each batch that is not acknowledged, and the sum of those charges.
    in_flight: VecDeque<(Position, usize)>,
    charged: usize,
    told: Mark,
    roster: RosterSender,
    ack: Ack,
    /// The head as it was at this time. A standby is in sync while it reaches each such head in time.
    checkpoint: (Position, Instant),
    is_in_sync: bool,
}

impl Feed {
    /// `told` is the mark that has been sent to begin it.
    pub fn new(member: Name, stream: u32, reader: FeedReader, told: Mark, now: Instant) -> Self {
        Self {
            member,
            stream,
            reader,
            in_flight: VecDeque::new(),
            charged: 0,
            told,
            roster: RosterSender::default(),
            ack: Ack::default(),
            checkpoint: (told.goal, now),
            is_in_sync: false,
        }
    }

    pub fn ack(&self) -> &Ack {
        &self.ack
    }

    pub fn is_in_sync(&self) -> bool {
        self.is_in_sync
    }

    /// Whether [`Self::check_lag`] might now find it in sync.
    pub fn is_catching_up(&self) -> bool {
        !self.is_in_sync && self.ack.held >= Some(self.checkpoint.0)
    }

    pub fn check_lag(&mut self, head: Position, timeout: Duration, now: Instant) {
        let (goal, since) = self.checkpoint;
        let is_in_time = now < since + timeout;
        if self.ack.held >= Some(goal) {
            self.is_in_sync = is_in_time || self.ack.held >= Some(head);
            self.checkpoint = (head, now);
        } else {
            self.is_in_sync &= is_in_time && self.ack.held.is_some();
        }
    }

    pub fn handle_ack(&mut self, ack: Ack) -> Result<(), LinkError> {
        if ![ack.held.unwrap_or_default(), ack.copied, self.reader.position()].is_sorted()
            || ack.round > self.told.round
        {
            return Err(LinkError::Violation("it acknowledged what it was not sent"));
        }
        while let Some((_, charge)) = self.in_flight.pop_front_if(|(end, _)| *end <= ack.copied) {
            self.charged -= charge;
        }
        self.ack = ack;
        Ok(())
    }

    /// Whether a turn would send records. If not, an append or an acknowledgement will say when.
    pub fn can_proceed(&mut self) -> bool {
        self.charged < WINDOW && self.reader.has_more()
    }

    /// Sends at most one batch, after the mark. Returns its length.
    pub fn take_turn(
        &mut self,
        log: &Log,
        mark: Mark,
        connection: &mut Connection,
    ) -> Result<usize, FeedEnded> {
        let span = if self.can_proceed() { self.reader.read()? } else { None };
        let Some(span) = span else { return Ok(0) };
        let (len, to) = (span.records.len(), span.to.position);
        self.poll_mark(log, mark).into_iter().for_each(|mark| connection.encoder.control(&mark));
        self.in_flight.push_back((to, charge(len)));
        self.charged += charge(len);
        let payload = Payload::Leased(span.records);
        connection.encoder.replicated_batch(self.stream, span.from.position, to, payload);
        Ok(len)
    }

    /// The message that tells `mark`, unless that has been told.
    pub fn poll_mark(&mut self, log: &Log, mark: Mark) -> Option<Message> {
        let mark = Mark { goal: self.told.goal, ..mark };
        let message = ReplicaMessage::Mark { stream: self.stream, mark };
        (std::mem::replace(&mut self.told, mark) != mark)
            .then(|| Message::replica(log.producer(), message))
    }

    /// The messages that have the other member keep ops for this one's consumers.
    pub fn poll_roster(&mut self, log: &Log) -> Vec<Message> {
        self.roster.update(log, Some(&self.member), self.stream)
    }
}
