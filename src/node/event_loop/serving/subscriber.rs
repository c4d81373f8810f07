//! One subscription at its holder: what it is sent next.

use std::mem;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::roster::Roster;
use super::snapshot::Snapshot;
use crate::node::event_loop::links::Links;
use crate::node::host::Host;
use crate::node::network::LinkKey;
use crate::protocol::{Chunk, Encoder, Feed, LinkError, MAX_BATCH, sift};
use crate::ring::{Cursor, Fetch, Lease, Log, Reach, Refusal};
use crate::wire::record::{intact_prefix, put_skip};
use crate::wire::{
    Asked, Cause, Clock, Ending, Epoch, Message, Name, Position, Progress, Report, Seq, Start,
    Subscribe, Terms, wall_us,
};

/// The records of a batch: a part of a ring, or bytes made for this subscription.
pub(in crate::node::event_loop) enum Body {
    Lent(Lease),
    /// A batch that was received, on its way back.
    Held(Chunk),
    Made(Vec<u8>),
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent(lease) => lease,
            Self::Held(chunk) => chunk,
            Self::Made(bytes) => bytes,
        }
    }
}

pub(super) struct Subscriber {
    pub log: Arc<Log>,
    pub consumer: Name,
    pub feed: Feed,
    pub asked: Asked,
    pub has_turn: bool,
    /// The last op sent, for the node's status.
    pub sent: Arc<AtomicU64>,
    /// Why the peer is not believed about ops that this holder lacks.
    pub(super) trust: Result<(), String>,
    pub(super) terms: Terms,
    pub(super) stage: Stage,
    pub(super) cursor: Cursor,
    /// The revision of the registry that must be on disk before anything is sent.
    pub(super) awaited_revision: u64,
    pub(super) common: Option<Seq>,
    /// As of its last report, if it is a spare.
    pub(super) progress: Progress,
    /// For a consumer that stores no positions, what this holder knew it to have durably.
    remembered: Position,
    /// Whether it is in another process, and is sent records unchanged, so that it could hand them back.
    pub(super) is_direct: bool,
    pub(super) reach: Reach,
    /// The synced mark that it has been told of.
    mark: Option<Position>,
    roster: Roster,
}

pub(super) enum Stage {
    /// The consumer takes its ops elsewhere. It is registered once a position of its has been found
    /// on the history, and that epoch is kept: a report from another has to be judged again.
    Spare(Option<Epoch>),
    /// The full clock is next, with a jump to the cursor if that is further on.
    Opening,
    Snapshot(Snapshot),
    /// Records are sent unread, except the first after a resume. A consumer that meets a bad record
    /// drops the link and resumes at it, and that is how damage in the ring comes to light.
    Streaming {
        is_trusted: bool,
    },
    /// The records come from a source, one batch ahead of what is being sent.
    Fetching(Option<Arc<Fetch>>),
}

impl Subscriber {
    pub fn new(
        log: Arc<Log>,
        subscribe: Subscribe,
        mut feed: Feed,
        asked: Asked,
        is_local: bool,
        trust: Result<(), String>,
    ) -> Self {
        let Subscribe { consumer, mut terms, report, is_spare, common, .. } = subscribe;
        let known =
            log.lock().registry.consumers.get(&consumer).map(|known| known.progress.durable);
        let remembered = known.filter(|_| subscribe.resumes_from_holder).unwrap_or_default();
        if remembered != Position::START {
            terms.start = Start::Seq(remembered.seq.plus(1));
        }
        let reach = Reach { is_early: false, is_standby: log.is_standby(&consumer) };
        if reach.is_standby {
            feed.watch_commits();
        }
        Self {
            log,
            consumer,
            feed,
            asked,
            has_turn: false,
            is_direct: !is_local && terms.filter.passes_all() && trust.is_ok(),
            trust,
            sent: Arc::new(report.progress.received.seq.0.into()),
            terms,
            stage: if is_spare { Stage::Spare(None) } else { Stage::Opening },
            cursor: Cursor::default(),
            awaited_revision: 0,
            common,
            progress: report.progress,
            remembered,
            reach,
            mark: None,
            roster: Roster::default(),
        }
    }

    /// The progress to register. A consumer that has nothing durable yet leaves what is remembered of it.
    pub(super) fn with_remembered(&self, progress: Progress) -> Progress {
        let durable = match progress.received {
            _ if progress.durable != Position::START => progress.durable,
            Position::START => self.remembered,
            received => self.remembered.min(received),
        };
        Progress { durable, committed: progress.committed.max(durable), ..progress }
    }

    /// Returns why the subscription must end, if it must.
    pub fn handle_report(&mut self, report: Report) -> Result<Option<Ending>, LinkError> {
        let Stage::Spare(judged) = self.stage else {
            self.feed.handle_report(&report)?;
            let progress = self.with_remembered(report.progress);
            self.log.report(&self.consumer, Report { progress, ..report });
            return Ok(None);
        };
        self.feed.follow(&report);
        self.feed.handle_report(&report)?;
        self.progress = report.progress;
        // In an epoch that has ended here, it may be following a branch that has lost.
        let epoch = report.progress.received.epoch;
        if judged != Some(epoch)
            || epoch < self.log.offer().latest.epoch && epoch != Epoch::default()
        {
            return Ok(self.admit().err());
        }
        let progress =
            self.log.as_if_started(self.with_remembered(report.progress), self.terms.start);
        self.log.report(&self.consumer, Report { progress, ..report });
        Ok(None)
    }

    /// Whether it is a spare, and its consumer lacks ops that this holder has or once had.
    pub fn is_ahead(&self) -> bool {
        let position = self.feed.position();
        let is_past_start = |last: Position| !matches!(self.terms.start, Start::Seq(first) if position == Position::START && last.seq.0 < first.0.saturating_sub(1));
        match self.stage {
            Stage::Spare(None) => true,
            Stage::Spare(Some(_)) => Some(self.log.last_released(self.reach))
                .is_some_and(|last| last > position && is_past_start(last)),
            _ => false,
        }
    }

    pub fn may_send(&self) -> bool {
        self.feed.may_send()
            && match &self.stage {
                Stage::Spare(_) => false,
                // What it has from before is not in its tail, so nothing unsynced may follow on from that.
                Stage::Opening => {
                    self.log.has_stored(self.awaited_revision)
                        && (!self.reach.is_early
                            || self.cursor.offset <= self.log.lock().synced.offset)
                }
                Stage::Snapshot(snapshot) => {
                    snapshot.is_due(&self.log) && self.log.has_stored(self.awaited_revision)
                }
                Stage::Streaming { .. } => self.log.has_more(self.cursor, self.reach),
                Stage::Fetching(Some(fetch)) => fetch.answer.lock().is_some(),
                Stage::Fetching(None) => self.source_has_more(),
            }
    }

    /// Takes note of a change in the ring. Returns whether there may be something to tell.
    pub fn hear_news(&mut self) -> bool {
        self.reach.is_early = self.reach.is_early && self.log.is_entrusted(&self.consumer);
        self.reach.is_standby || self.mark.is_some()
    }

    /// Sends what must be known before the batch that has just been taken.
    pub fn tell(&mut self, stream: u32, encoder: &mut Encoder<Body>) {
        // Even a consumer that is far behind may hold a tail, if its sink has turned back.
        if self.mark.is_some() || self.reach.is_early {
            let mark = self.log.lock().synced.position;
            if self.mark.replace(mark) != Some(mark) {
                encoder.control(&Message::Synced { stream, mark });
            }
        }
        if self.reach.is_standby || !self.log.is_copy && self.roster.is_untold() {
            self.roster
                .update(&self.log, &self.consumer, stream)
                .iter()
                .for_each(|message| encoder.control(message));
        }
    }

    pub fn give_turn(&mut self, (key, stream): (LinkKey, u32), links: &mut Links) {
        if !mem::replace(&mut self.has_turn, true) {
            links[key].turns.push_back(stream);
            links.want_write(key);
        }
    }

    /// The records to send next, and the position after them.
    pub fn next_batch(&mut self, host: &dyn Host) -> Result<Option<(Body, Position)>, Ending> {
        if !self.may_send() {
            return Ok(None);
        }
        let batch = match &mut self.stage {
            Stage::Spare(_) => Ok(None),
            Stage::Opening => self.open(Vec::new()),
            Stage::Streaming { .. } => self.stream(),
            Stage::Fetching(_) => self.take_fetched(),
            Stage::Snapshot(snapshot) => {
                match snapshot.next_piece(&self.log, self.feed.position(), host) {
                    Err(reason) => {
                        return Err(Ending::Refused {
                            reason: format!("its snapshot failed: {reason}"),
                        });
                    }
                    Ok(None) => Ok(None),
                    Ok(Some((piece, None))) => Ok(Some((Body::Made(piece), self.feed.position()))),
                    Ok(Some((piece, Some(cursor)))) => {
                        self.cursor = cursor;
                        self.open(piece)
                    }
                }
            }
        };
        match batch {
            Err(Cause::Gap { .. }) if self.may_take_snapshot() => {
                self.stage = Stage::Snapshot(Snapshot::default());
                Ok(None)
            }
            batch => batch.map_err(|cause| self.ending(Refusal::Halt(cause))),
        }
    }

    /// Adds the full clock to `records`, as the ops from here on say only what has changed.
    fn open(&mut self, mut records: Vec<u8>) -> Result<Option<(Body, Position)>, Cause> {
        if self.log.is_sourced {
            return Ok(self.open_source(records));
        }
        let (clock, from, to) =
            (self.log.clock_at(self.cursor)?, self.feed.position(), self.cursor.position);
        self.stage = Stage::Streaming { is_trusted: false };
        if from == to && clock.is_empty() {
            return self.stream();
        }
        put_skip(&mut records, &clock, from, to);
        Ok(Some((Body::Made(records), to)))
    }

    /// A source puts the full clock in every batch, so only a jump is needed first.
    fn open_source(&mut self, mut records: Vec<u8>) -> Option<(Body, Position)> {
        let (from, to) = (self.feed.position(), self.cursor.position);
        self.stage = Stage::Fetching(match self.terms.start {
            Start::Time(time) if to == Position::START => {
                Some(self.log.fetch(to, Some(wall_us(time))))
            }
            _ => None,
        });
        (from != to).then(|| {
            put_skip(&mut records, &Clock::default(), from, to);
            (Body::Made(records), to)
        })
    }

    fn source_has_more(&self) -> bool {
        self.cursor.position < self.log.lock().synced.position
    }

    fn take_fetched(&mut self) -> Result<Option<(Body, Position)>, Cause> {
        let from = self.cursor.position;
        let fetched = match &self.stage {
            Stage::Fetching(Some(fetch)) => fetch.answer.lock().take().transpose()?,
            _ => None,
        };
        fetched.iter().for_each(|&(_, to)| self.cursor.position = to);
        self.stage = Stage::Fetching(
            self.source_has_more().then(|| self.log.fetch(self.cursor.position, None)),
        );
        let filter = &self.terms.filter;
        Ok(fetched.map(|(records, to)| {
            (
                Body::Made(if filter.passes_all() {
                    records
                } else {
                    sift(filter, &records, from)
                }),
                to,
            )
        }))
    }

    fn stream(&mut self) -> Result<Option<(Body, Position)>, Cause> {
        let Some(mut span) = self.log.span(&mut self.cursor, self.reach, MAX_BATCH)? else {
            return Ok(None);
        };
        // A copy that was empty when the consumer subscribed may since have begun after op 1.
        if span.from == Position::START
            && matches!(self.terms.start, Start::First | Start::Seq(Seq(..=1)))
            && let base = self.log.history().base
            && base.seq > Seq(0)
        {
            return Err(Cause::Gap { position: span.from, base });
        }
        let filter = Some(&self.terms.filter).filter(|filter| !filter.passes_all());
        if let Stage::Streaming { is_trusted: is_trusted @ false } = &mut self.stage {
            let (len, position, _) = intact_prefix(&span.records, span.from);
            if len == 0 {
                return Err(Cause::damage_at(span.from.seq.plus(1)));
            }
            // Nobody else would ever check a record that a filter leaves out.
            *is_trusted = len == span.records.len() && filter.is_none();
            span.records.truncate(len);
            span.to = Cursor { offset: self.cursor.offset + len as u64, position };
        }
        self.cursor = span.to;
        let body = match filter {
            Some(filter) => Body::Made(sift(filter, &span.records, span.from)),
            None => Body::Lent(span.records),
        };
        Ok(Some((body, span.to.position)))
    }
}
