//! One subscription at its holder: whether it is served, and what it is sent next.

use std::mem;
use std::ops::Deref;
use std::sync::Arc;

use super::snapshot::Snapshot;
use crate::node::event_loop::links::Links;
use crate::node::host::Host;
use crate::node::network::LinkKey;
use crate::protocol::{Feed, LinkError, MAX_BATCH, resume, sift};
use crate::ring::{Cursor, Lease, Log, MAX_CONSUMERS, Refusal, Stopped};
use crate::wire::record::{intact_prefix, put_skip};
use crate::wire::{
    Asked, Cause, Ending, Epoch, Halt, Name, Position, Progress, Report, Start, Subscribe, Terms,
};

/// The records of a batch: a part of a ring, or bytes made for this subscription.
pub(in crate::node::event_loop) enum Body {
    Lent(Lease),
    Made(Vec<u8>),
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent(lease) => lease,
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
    terms: Terms,
    stage: Stage,
    cursor: Cursor,
    /// The revision of the registry that must be on disk before anything is sent.
    awaited_revision: u64,
}

enum Stage {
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
}

impl Subscriber {
    pub fn new(log: Arc<Log>, subscribe: &Subscribe, feed: Feed, asked: Asked) -> Self {
        let (consumer, terms) = (subscribe.consumer.clone(), subscribe.terms.clone());
        let stage = if subscribe.is_spare { Stage::Spare(None) } else { Stage::Opening };
        Self {
            log,
            consumer,
            feed,
            asked,
            has_turn: false,
            terms,
            stage,
            cursor: Cursor::default(),
            awaited_revision: 0,
        }
    }

    /// Judges the consumer's position, and registers it.
    pub fn admit(&mut self, progress: Progress) -> Result<(), Ending> {
        let (log, position, Terms { start, retention, .. }) =
            (&self.log, progress.received, &self.terms);
        let is_spare = matches!(self.stage, Stage::Spare(_));
        let verdict =
            match (&{ log.lock().stopped.clone() }, resume::judge(&log.history(), position)) {
                (Some(Stopped::Superseded(halt)), _) => Err(Refusal::Halt(halt.cause().clone())),
                (_, Err(Cause::Superseded { .. })) if log.is_copy => Err(Refusal::Behind),
                (_, Err(Cause::Gap { .. }))
                    if position == Position::START && *start != Start::First =>
                {
                    Ok(())
                }
                (_, verdict) => verdict.map_err(Refusal::Halt),
            };
        let registered = match verdict {
            Ok(()) | Err(Refusal::Behind) if is_spare => {
                self.stage = Stage::Spare(Some(position.epoch));
                log.enrol(&self.consumer, log.as_if_started(progress, *start), *retention)
                    .map(|revision| (self.cursor, revision))
            }
            Err(Refusal::Halt(Cause::Gap { .. })) if is_spare => return Ok(()),
            Err(Refusal::Halt(Cause::Gap { .. })) if self.may_take_snapshot() => {
                self.stage = Stage::Snapshot(Snapshot::default());
                log.enrol(&self.consumer, progress, *retention)
                    .map(|revision| (self.cursor, revision))
            }
            verdict => {
                verdict.and_then(|()| log.register(&self.consumer, progress, *start, *retention))
            }
        };
        (self.cursor, self.awaited_revision) =
            registered.map_err(|refusal| self.ending(refusal))?;
        Ok(())
    }

    fn ending(&self, refusal: Refusal) -> Ending {
        match refusal {
            Refusal::Behind => Ending::Behind,
            Refusal::RegistryFull => Ending::Refused {
                reason: format!("its ring has {MAX_CONSUMERS} consumers: forget some"),
            },
            Refusal::Halt(cause) => {
                let halt = Halt::new(self.log.producer.clone(), cause);
                if let Cause::Superseded { .. } = halt.cause() {
                    self.log.stop(Stopped::Superseded(halt.clone()));
                }
                Ending::Halted { halt }
            }
        }
    }

    fn may_take_snapshot(&self) -> bool {
        self.terms.takes_snapshots && self.log.snapshots.is_some()
    }

    /// Returns why the subscription must end, if it must.
    pub fn handle_report(&mut self, report: Report) -> Result<Option<Ending>, LinkError> {
        let Stage::Spare(judged) = self.stage else {
            self.feed.handle_report(&report)?;
            self.log.report(&self.consumer, report);
            return Ok(None);
        };
        self.feed.follow(&report);
        self.feed.handle_report(&report)?;
        if judged != Some(report.progress.received.epoch) {
            return Ok(self.admit(report.progress).err());
        }
        let progress = self.log.as_if_started(report.progress, self.terms.start);
        self.log.report(&self.consumer, Report { progress, ..report });
        Ok(None)
    }

    /// Whether it is a spare, and could be sent ops that its consumer lacks.
    pub fn is_ahead(&self) -> bool {
        let position = self.feed.position();
        let is_past_start = |last: Position| !matches!(self.terms.start, Start::Seq(first) if position == Position::START && last.seq.0 < first.0.saturating_sub(1));
        match self.stage {
            Stage::Spare(None) => self.may_take_snapshot(),
            Stage::Spare(Some(_)) => Some(self.log.last_released())
                .is_some_and(|last| last > position && is_past_start(last)),
            _ => false,
        }
    }

    pub fn may_send(&self) -> bool {
        self.feed.may_send()
            && match &self.stage {
                Stage::Spare(_) => false,
                Stage::Opening => self.log.has_stored(self.awaited_revision),
                Stage::Snapshot(snapshot) => {
                    snapshot.is_due(&self.log) && self.log.has_stored(self.awaited_revision)
                }
                Stage::Streaming { .. } => self.log.has_more(self.cursor),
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
        let (clock, from, to) =
            (self.log.clock_at(self.cursor)?, self.feed.position(), self.cursor.position);
        self.stage = Stage::Streaming { is_trusted: false };
        if from == to && clock.is_empty() {
            return self.stream();
        }
        put_skip(&mut records, &clock, from, to);
        Ok(Some((Body::Made(records), to)))
    }

    fn stream(&mut self) -> Result<Option<(Body, Position)>, Cause> {
        let Some(mut span) = self.log.span(&mut self.cursor, MAX_BATCH)? else { return Ok(None) };
        let filter = Some(&self.terms.filter).filter(|filter| !filter.passes_all());
        if let Stage::Streaming { is_trusted: is_trusted @ false } = &mut self.stage {
            let (len, position, _) = intact_prefix(&span.records, span.from);
            if len == 0 {
                return Err(Cause::Damage { first: span.from.seq.plus(1) });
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
