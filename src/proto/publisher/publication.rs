//! One subscription at its holder: what it is sent next.

use std::sync::Arc;

use super::admission::{Admitted, PeerTrust, Request};
use super::filtering::FilteredBatch;
use super::slot_index::{self, SlotIndex};
use super::window::SendWindow;
use crate::error::LinkError;
use crate::log::{Cursor, Fetch, Log, LogReader, Role, SnapshotReader, Unservable};
use crate::proto::connection::{Connection, Payload};
use crate::proto::roster::RosterSender;
use crate::wire::record::{self, Kind, put_skip};
use crate::wire::{
    Asked, Cause, Clock, Ending, Epoch, Field, MAX_BATCH, Message, Name, Position, RefusalKind,
    Report, Seq, Start, Subscribe, wall_us,
};

/// While more records are waiting, a filtered batch is sent only once it is this long, or stands for
/// this much of the log. Short batches would cost their consumer a wake-up for a few ops.
const FILTERED_BATCH_LEN: usize = 96 << 10;
const FILTERED_LOG_LEN: u64 = 8 << 20;

pub(super) struct Publication {
    reader: LogReader,
    request: Request,
    stage: Stage,
    window: SendWindow,
    /// The synced mark that the consumer has been told of.
    told_synced: Option<Position>,
    roster: RosterSender,
}

enum Stage {
    /// The consumer takes its ops elsewhere. It is registered once a position of its has been found
    /// on the history, and that epoch is kept: a report from another has to be checked again.
    Spare(Option<Epoch>),
    /// It is admitted once the records at its position have been loaded from the disk.
    Seeking,
    Snapshot(SnapshotReader),
    /// The whole clock is next, after these records, with a jump to the cursor if that is further on.
    Opening(Vec<u8>),
    /// The first batch after a resume is checked. A consumer that meets a bad record drops the link and
    /// resumes at it, and that is how damage in the ring comes to light.
    Resuming,
    /// Records are sent unread.
    Streaming,
    Filtering(Box<FilteredBatch>),
    /// The records come from a source, one batch ahead of what is being sent.
    Fetching(Option<Arc<Fetch>>),
}

/// What all the subscriptions to one log have in common.
#[derive(Default)]
pub(super) struct Shared {
    /// What the producer's waiters want to hear of.
    pub asked: Asked,
    pub synced: Position,
    pub slots: SlotIndex,
}

struct Batch {
    payload: Payload,
    to: Position,
    /// The bytes of the log that it stands for.
    log_len: usize,
}

impl Batch {
    fn owned(records: Vec<u8>, to: Position) -> Self {
        Self { log_len: records.len(), payload: Payload::Owned(records), to }
    }
}

impl Publication {
    pub fn new(log: Arc<Log>, subscribe: Subscribe, peer: PeerTrust) -> Result<Self, LinkError> {
        let mut window = SendWindow::new(&subscribe.report, log.capacity() / 4)?;
        if log.is_standby(&subscribe.consumer) {
            window.watch_commits();
        }
        let stage = if subscribe.is_spare { Stage::Spare(None) } else { Stage::Seeking };
        let reader = LogReader::new(log, subscribe.consumer.clone());
        Ok(Self {
            request: Request::new(subscribe, peer, &reader),
            reader,
            stage,
            window,
            told_synced: None,
            roster: RosterSender::default(),
        })
    }

    pub fn consumer(&self) -> &Name {
        self.reader.consumer()
    }

    pub fn is_spare(&self) -> bool {
        matches!(self.stage, Stage::Spare(_))
    }

    /// Whether it takes its ops from here, through a filter that names slots.
    pub fn reads_slots(&self) -> bool {
        !self.is_spare() && self.request.terms().filter.named_slots().is_some()
    }

    /// Checks the consumer's position and registers it, unless that has to wait for the disk. For a
    /// spare it may be repeated.
    pub fn admit(&mut self) -> Result<(), Ending> {
        if self.is_spare() {
            self.stage = Stage::Spare(self.request.admit_spare(&mut self.reader)?);
        } else if self.is_ready_to_seek() {
            self.stage = match self.request.admit(&mut self.reader)? {
                Admitted::Records => Stage::Opening(Vec::new()),
                Admitted::Snapshot => Stage::Snapshot(SnapshotReader::default()),
            };
        }
        Ok(())
    }

    fn is_ready_to_seek(&mut self) -> bool {
        !self.request.awaits_own_member(&self.reader)
            && self.reader.is_ready_to_seek(self.request.position(), self.request.terms().start)
    }

    /// Returns why the subscription must end, if it must.
    pub fn handle_report(&mut self, report: Report) -> Result<Option<Ending>, LinkError> {
        if self.is_spare() {
            self.window.jump_to(report.progress.received);
        }
        self.window.handle_report(&report)?;
        self.request.set_progress(report.progress);
        let progress = self.request.progress_to_register();
        match self.stage {
            Stage::Spare(checked_epoch) => {
                // In an epoch that has ended here, it may be following a branch that has lost.
                let epoch = progress.received.epoch;
                if checked_epoch != Some(epoch)
                    || epoch < self.reader.log().offer().latest.epoch && epoch != Epoch::default()
                {
                    return Ok(self.admit().err());
                }
                let progress = self.reader.as_if_started(progress, self.request.terms().start);
                self.reader.report(progress, report.stall);
            }
            Stage::Seeking => {}
            _ => self.reader.report(progress, report.stall),
        }
        Ok(None)
    }

    /// Whether it is a spare, and its consumer lacks ops that this holder has or once had.
    pub fn is_ahead(&self) -> bool {
        match self.stage {
            Stage::Spare(None) => true,
            Stage::Spare(Some(_)) => {
                let last = self.reader.log().last_released(self.reader.reach());
                let position = self.window.position();
                let is_short_of_start = position == Position::START
                    && matches!(self.request.terms().start, Start::Seq(first) if last.seq.0 < first.0.saturating_sub(1));
                last > position && !is_short_of_start
            }
            _ => false,
        }
    }

    /// Takes note that the log's state has changed. Returns whether the consumer may have to be told.
    pub fn handle_log_change(&mut self) -> bool {
        self.reader.recheck_unsynced();
        self.reader.reach().past_standbys || self.told_synced.is_some()
    }

    /// Whether a turn would get it further. If not, the log or a report will say when.
    pub fn can_proceed(&mut self) -> bool {
        match &self.stage {
            Stage::Spare(_) => false,
            Stage::Seeking => self.is_ready_to_seek(),
            _ if !self.window.has_credit() => false,
            Stage::Snapshot(snapshot) => {
                snapshot.is_ready(self.reader.log()) && self.reader.is_registration_stored()
            }
            Stage::Opening(_) => self.reader.may_begin(),
            Stage::Filtering(batch) if batch.log_len() > 0 => true,
            Stage::Fetching(Some(fetch)) => fetch.is_answered(),
            Stage::Resuming | Stage::Streaming | Stage::Filtering(_) | Stage::Fetching(None) => {
                self.reader.has_more()
            }
        }
    }

    /// Sends at most one batch, with the messages that go with it. Returns the bytes that it has read or sent.
    pub fn take_turn(
        &mut self,
        stream: u32,
        shared: &mut Shared,
        connection: &mut Connection,
    ) -> Result<usize, Ending> {
        let mut cost = 0;
        let batch = if self.can_proceed() { self.next_batch(shared, &mut cost)? } else { None };
        self.send_preamble(stream, shared.synced, connection);
        if let Some(Batch { payload, to, log_len }) = batch {
            let from = self.window.position();
            cost = cost.max(payload.len());
            self.window.note_sent(payload.len(), log_len, to);
            self.reader.note_sent(to.seq);
            connection.encoder.batch(stream, from, to, payload);
        }
        if let Some(asked) = self.window.poll_ask(shared.asked) {
            connection.encoder.control(&Message::Ask { stream, asked });
        }
        Ok(cost)
    }

    /// Sends what the consumer must know before the next batch.
    fn send_preamble(&mut self, stream: u32, synced: Position, connection: &mut Connection) {
        let (log, reach) = (self.reader.log(), self.reader.reach());
        // Even a consumer that is far behind may hold unsynced batches, if its sink has gone back.
        if (self.told_synced.is_some() || reach.past_sync)
            && self.told_synced.replace(synced) != Some(synced)
        {
            connection.encoder.control(&Message::Synced { stream, mark: synced });
        }
        if reach.past_standbys || log.role() != Role::Copy && !self.roster.has_sent() {
            let standby = Some(self.reader.consumer()).filter(|consumer| log.is_standby(consumer));
            for message in self.roster.update(log, standby, stream) {
                connection.encoder.control(&message);
            }
        }
    }

    fn next_batch(
        &mut self,
        shared: &mut Shared,
        cost: &mut usize,
    ) -> Result<Option<Batch>, Ending> {
        let batch = match &mut self.stage {
            Stage::Spare(_) => Ok(None),
            Stage::Seeking => return self.admit().map(|()| None),
            Stage::Snapshot(_) => return self.next_piece(),
            Stage::Opening(_) => self.open(),
            Stage::Resuming | Stage::Streaming => self.stream(),
            Stage::Filtering(_) => self.filter(&mut shared.slots, cost),
            Stage::Fetching(_) => self.take_fetched(cost),
        };
        match batch {
            Err(Cause::Gap { .. }) if self.request.may_take_snapshot(&self.reader) => {
                self.stage = Stage::Snapshot(SnapshotReader::default());
                Ok(None)
            }
            batch => {
                batch.map_err(|cause| self.request.ending(&self.reader, Unservable::Halt(cause)))
            }
        }
    }

    /// The last piece is kept back, as it shares a batch with the jump to where the snapshot stands.
    fn next_piece(&mut self) -> Result<Option<Batch>, Ending> {
        let Stage::Snapshot(snapshot) = &mut self.stage else { return Ok(None) };
        let position = self.window.position();
        let piece = snapshot.poll_piece(self.reader.log(), position).map_err(|failure| {
            Ending::refused(RefusalKind::SnapshotFailed, format!("its snapshot failed: {failure}"))
        })?;
        let Some(piece) = piece else { return Ok(None) };
        let mut record = Vec::new();
        record::put(&mut record, Kind::Piece, &Clock::default(), position, 0, |body| {
            piece.offset.put(body);
            body.extend_from_slice(&piece.bytes);
        });
        let Some(end) = piece.end else { return Ok(Some(Batch::owned(record, position))) };
        self.reader.advance(end);
        self.stage = Stage::Opening(record);
        Ok(None)
    }

    /// Sends the whole clock, as the records from here on say only what has changed.
    fn open(&mut self) -> Result<Option<Batch>, Cause> {
        let (from, to) = (self.window.position(), self.reader.cursor().position);
        let terms = self.request.terms();
        let (clock, next_stage) = match self.reader.log().role() {
            // A source puts the whole clock in every batch, and it alone can find a time.
            Role::Source => match terms.start {
                Start::Time(time) if to == Position::START => (
                    Clock::default(),
                    Stage::Fetching(Some(self.reader.fetch(Some(wall_us(time))))),
                ),
                _ => (Clock::default(), Stage::Fetching(None)),
            },
            Role::Origin | Role::Copy | Role::Member => match self.reader.poll_clock()? {
                None => return Ok(None),
                Some(clock) if terms.filter.passes_all() => (clock, Stage::Resuming),
                Some(clock) => (
                    clock,
                    Stage::Filtering(Box::new(FilteredBatch::new(terms.filter.clone(), to))),
                ),
            },
        };
        let Stage::Opening(mut records) = std::mem::replace(&mut self.stage, next_stage) else {
            return Ok(None);
        };
        Ok((from != to || !clock.is_empty()).then(|| {
            put_skip(&mut records, &clock, from, to);
            Batch::owned(records, to)
        }))
    }

    /// A copy that was empty when the consumer subscribed may since have begun after op 1.
    fn check_first_op(&self) -> Result<(), Cause> {
        if self.window.position() == Position::START
            && matches!(self.request.terms().start, Start::First | Start::Seq(Seq(..=1)))
            && let base = self.reader.log().history().base
            && base.seq > Seq(0)
            && self.reader.log().role() == Role::Copy
        {
            return Err(Cause::Gap { position: Position::START, base });
        }
        Ok(())
    }

    fn stream(&mut self) -> Result<Option<Batch>, Cause> {
        let Some(mut span) = self.reader.read(MAX_BATCH)? else { return Ok(None) };
        if let Stage::Resuming = self.stage {
            self.check_first_op()?;
            let end = span.to;
            span = slot_index::check(span)?;
            if span.to == end {
                self.stage = Stage::Streaming;
            }
        }
        self.reader.advance(span.to);
        let (log_len, to) = (span.records.len(), span.to.position);
        Ok(Some(Batch { payload: Payload::Leased(span.records), to, log_len }))
    }

    fn filter(&mut self, slots: &mut SlotIndex, cost: &mut usize) -> Result<Option<Batch>, Cause> {
        let Stage::Filtering(batch) = &mut self.stage else { return Ok(None) };
        let max_log_len = FILTERED_LOG_LEN.min(self.reader.log().capacity() / 8) as usize;
        let may_grow = match slots.filter_next(&mut self.reader, batch) {
            Ok(read) => {
                *cost += read;
                batch.len() < FILTERED_BATCH_LEN
                    && batch.log_len() < max_log_len
                    && self.reader.has_more()
            }
            // What came before is sent, and the next turn meets the same cause.
            Err(_) if batch.log_len() > 0 => false,
            Err(cause) => return Err(cause),
        };
        if may_grow || batch.log_len() == 0 {
            return Ok(None);
        }
        let to = self.reader.cursor().position;
        let (records, log_len) = batch.finish(to);
        self.check_first_op()?;
        Ok(Some(Batch { payload: Payload::Owned(records), to, log_len }))
    }

    fn take_fetched(&mut self, cost: &mut usize) -> Result<Option<Batch>, Cause> {
        let from = self.reader.cursor().position;
        let fetched = match &self.stage {
            Stage::Fetching(Some(fetch)) => fetch.take_answer().transpose()?,
            _ => None,
        };
        if let Some(&(_, position)) = fetched.as_ref() {
            self.reader.advance(Cursor { offset: 0, position });
        }
        self.stage = Stage::Fetching(self.reader.has_more().then(|| self.reader.fetch(None)));
        let Some((mut records, to)) = fetched else { return Ok(None) };
        *cost += records.len();
        let filter = &self.request.terms().filter;
        if !filter.passes_all() {
            let mut batch = FilteredBatch::new(filter.clone(), from);
            batch.push_all(&records, from);
            (records, _) = batch.finish(to);
        }
        Ok(Some(Batch::owned(records, to)))
    }
}
