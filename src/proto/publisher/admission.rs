//! Whether a subscription is served, and from where; or why not.

use crate::log::{LogReader, MAX_CONSUMERS, Reach, Role, Stopped, Unservable};
use crate::wire::{
    Cause, Ending, Epoch, Halt, History, Opening, Position, Progress, RefusalKind, Seq, Start,
    Subscribe, Terms,
};

/// What a consumer has asked for, and how far the holder believes it.
pub(super) struct Request {
    terms: Terms,
    /// As of its last report.
    progress: Progress,
    /// The last op that an operator says both have, should the position be off the history.
    common: Option<Seq>,
    /// For a consumer that stores no positions, what this holder knew it to have durably.
    remembered: Position,
    peer: PeerTrust,
}

/// Whether the peer is believed about ops that this holder lacks.
pub(crate) enum PeerTrust {
    /// It is this very node, so it is believed, but would lose unsynced ops together with the holder.
    Local,
    MayHandBack,
    /// With the reason.
    Denied(String),
}

/// How an admitted consumer is served.
pub(super) enum Admitted {
    /// From the reader's cursor.
    Records,
    /// Its ops are gone, so it gets a snapshot first.
    Snapshot,
}

impl Request {
    pub fn new(subscribe: Subscribe, peer: PeerTrust, reader: &LogReader) -> Self {
        let Subscribe { mut terms, report, common, resumes_from_holder, .. } = subscribe;
        let known = resumes_from_holder.then(|| reader.registered_position());
        let remembered = known.flatten().unwrap_or_default();
        if remembered != Position::START {
            terms.start = Start::Seq(remembered.seq.plus(1));
        }
        Self { terms, progress: report.progress, common, remembered, peer }
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn position(&self) -> Position {
        self.progress.received
    }

    pub fn set_progress(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// The progress to register. A consumer that has nothing durable yet leaves what is remembered of it.
    pub fn progress_to_register(&self) -> Progress {
        let progress = self.progress;
        let durable = match progress.received {
            _ if progress.durable != Position::START => progress.durable,
            Position::START => self.remembered,
            received => self.remembered.min(received),
        };
        Progress { durable, committed: progress.committed.max(durable), ..progress }
    }

    pub fn may_take_snapshot(&self, reader: &LogReader) -> bool {
        self.terms.takes_snapshots && reader.log().offers_snapshots()
    }

    /// Whether a stale member would choose where the consumer begins. The others may have freed the ops
    /// after that place long ago.
    fn would_start_stale(&self, reader: &LogReader) -> bool {
        self.position() == Position::START
            && !matches!(self.terms.start, Start::First | Start::Seq(_))
            && reader.log().may_be_stale()
    }

    /// A consumer on that member's own node waits for it, where any other is sent elsewhere.
    pub fn awaits_own_member(&self, reader: &LogReader) -> bool {
        matches!(self.peer, PeerTrust::Local) && self.would_start_stale(reader)
    }

    /// Registers a consumer that takes its ops from here.
    pub fn admit(&self, reader: &mut LogReader) -> Result<Admitted, Ending> {
        if self.would_start_stale(reader) {
            let reason = "a member that has not caught up with a leader cannot say where to begin";
            return Err(Ending::refused(RefusalKind::NotReady, reason));
        }
        let Terms { start, retention, .. } = self.terms;
        let (progress, is_new) =
            (self.progress_to_register(), reader.registered_position().is_none());
        let admitted = match self.check_position(reader)? {
            Ok(()) => reader.register(progress, start, retention).map(|()| Admitted::Records),
            Err(Unservable::Halt(Cause::Gap { .. })) if self.may_take_snapshot(reader) => {
                reader.register_idle(progress, retention).map(|()| Admitted::Snapshot)
            }
            Err(unservable) => Err(unservable),
        };
        let admitted = admitted.map_err(|unservable| self.ending(reader, unservable))?;
        if is_new {
            self.expect_siblings(reader);
        }
        reader.show_sent(self.position().seq);
        // Only another process that is sent the records unchanged could hand them back.
        if matches!(self.peer, PeerTrust::MayHandBack) && self.terms.filter.passes_all() {
            reader.allow_unsynced();
        }
        Ok(admitted)
    }

    /// Registers a consumer that takes its ops elsewhere, and returns the epoch in which its position was
    /// found. One that is below the base is not registered, as no op here would help it.
    ///
    /// Nor is one that waits for a leader to say where it begins. It would pin this member's whole ring,
    /// and the takeover may need room there.
    pub fn admit_spare(&self, reader: &mut LogReader) -> Result<Option<Epoch>, Ending> {
        if self.would_start_stale(reader) {
            return Ok(None);
        }
        let is_new = reader.registered_position().is_none();
        let registered = match self.check_position(reader)? {
            Ok(()) | Err(Unservable::Behind) => {
                let progress = reader.as_if_started(self.progress_to_register(), self.terms.start);
                reader.register_idle(progress, self.terms.retention)
            }
            Err(Unservable::Halt(Cause::Gap { .. })) => return Ok(None),
            Err(unservable) => Err(unservable),
        };
        registered.map_err(|unservable| self.ending(reader, unservable))?;
        if is_new {
            self.expect_siblings(reader);
        }
        Ok(Some(self.position().epoch))
    }

    fn expect_siblings(&self, reader: &mut LogReader) {
        if self.terms.siblings > 0 {
            let consumer = reader.consumer().clone();
            reader.expect_others(self.terms.siblings_of(&consumer), self.terms.retention);
        }
    }

    /// The outer error ends any kind of subscription. The inner one is left to the caller.
    fn check_position(&self, reader: &LogReader) -> Result<Result<(), Unservable>, Ending> {
        let (log, position) = (reader.log(), self.position());
        if let Some(Stopped::Superseded(halt)) = log.stopped() {
            return Err(Ending::refused(RefusalKind::Superseded, halt.to_string()));
        }
        let history = log.history();
        if log.is_of_earlier_set(position) {
            return Err(self.forked(reader, Cause::Recreated { position }, &history));
        }
        Ok(match history.check(position) {
            // A relay that is behind a consumer is just that. An origin has been superseded.
            Err(Cause::Superseded { .. }) if matches!(log.role(), Role::Copy | Role::Member) => {
                Err(Unservable::Behind)
            }
            Err(Cause::Gap { .. })
                if position == Position::START && self.terms.start != Start::First =>
            {
                Ok(())
            }
            Err(cause) if cause.forked_at().is_some() => {
                return Err(self.forked(reader, cause, &history));
            }
            verdict => verdict.map_err(Unservable::Halt),
        })
    }

    /// Says where a consumer that is off the history could join it.
    fn forked(&self, reader: &LogReader, cause: Cause, history: &History) -> Ending {
        let log = reader.log();
        let forked = |cause, onward| Ending::Forked {
            halt: Halt::new(log.producer().clone(), cause),
            onward,
        };
        // With no way onward from the op that an operator has named, the consumer halts again.
        let onward = match (self.common, &cause) {
            (Some(named), &Cause::Fork { common, .. }) if named > common => None,
            (Some(named), _) => match reader.junction(named) {
                Err(Unservable::Halt(gap)) => return forked(gap, None),
                found => found.ok().map(|parent| Opening { epoch: parent.epoch, parent }),
            },
            (None, Cause::Recreated { .. }) => {
                Some(Opening { epoch: history.birth, parent: Position::START })
            }
            (None, _) => history
                .openings
                .iter()
                .copied()
                .find(|opening| opening.epoch > self.position().epoch),
        };
        let last_synced = log.last_released(Reach::SYNCED);
        match (onward.filter(|onward| onward.start() > last_synced), &cause) {
            (None, _) => forked(cause, onward),
            // It serves only to cut a relay's copy back, for which its parent will do.
            (Some(Opening { parent, .. }), Cause::UnknownEpoch { .. }) => {
                forked(cause, Some(Opening { epoch: parent.epoch, parent }))
            }
            (Some(Opening { parent, .. }), _) => {
                // A full ring has no room for its epoch record until this consumer lets go of some.
                log.update(reader.consumer(), |known| {
                    known.progress = Progress::at(self.progress.durable.within(parent));
                });
                let reason = "it has forked, and its new epoch is not synced yet";
                Ending::refused(RefusalKind::NotReady, reason)
            }
        }
    }

    /// What to tell the consumer. If it is ahead of this origin, and is believed, the origin is stopped.
    pub fn ending(&self, reader: &LogReader, unservable: Unservable) -> Ending {
        let cause = match unservable {
            Unservable::Behind => return Ending::Behind,
            Unservable::RegistryFull => {
                let reason = format!("its ring has {MAX_CONSUMERS} consumers: forget some");
                return Ending::refused(RefusalKind::Limit, reason);
            }
            Unservable::Halt(cause) => cause,
        };
        let halt = Halt::new(reader.log().producer().clone(), cause);
        match (halt.cause(), &self.peer) {
            (Cause::Superseded { .. }, PeerTrust::Denied(reason)) => Ending::refused(
                RefusalKind::Denied,
                format!("the consumer is ahead of it, and {reason}"),
            ),
            // The consumer does not halt: it waits for the newer origin.
            (Cause::Superseded { .. }, _) => {
                let ending = Ending::refused(RefusalKind::Superseded, halt.to_string());
                reader.log().stop(Stopped::Superseded(halt));
                ending
            }
            _ => Ending::Halted { halt },
        }
    }
}
