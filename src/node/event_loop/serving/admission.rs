//! Whether a subscription is served, and from where; or why not.

use super::snapshot::Snapshot;
use super::subscriber::{Stage, Subscriber};
use crate::protocol::resume;
use crate::ring::{MAX_CONSUMERS, Reach, Refusal, Stopped};
use crate::wire::{Cause, Ending, Halt, History, Opening, Position, Progress, Start, Terms};

impl Subscriber {
    /// Judges the consumer's position, and registers it.
    pub fn admit(&mut self) -> Result<(), Ending> {
        let (log, progress, Terms { start, retention, .. }) =
            (&self.log, self.with_remembered(self.progress), &self.terms);
        if let Some(Stopped::Superseded(halt)) = &log.lock().stopped {
            return Err(Ending::Refused { reason: halt.to_string() });
        }
        let (history, position, is_spare) = (log.history(), progress.received, self.is_spare());
        let verdict = match resume::judge(&history, position) {
            Err(Cause::Superseded { .. }) if log.is_copy => Err(Refusal::Behind),
            Err(Cause::Gap { .. }) if position == Position::START && *start != Start::First => {
                Ok(())
            }
            Err(cause) if cause.forked_at().is_some() => return Err(self.forked(cause, &history)),
            verdict => verdict.map_err(Refusal::Halt),
        };
        let is_new = !log.lock().registry.consumers.contains_key(&self.consumer);
        let enrol = |progress| {
            log.enrol(&self.consumer, progress, *retention).map(|revision| (self.cursor, revision))
        };
        let registered = match verdict {
            Ok(()) | Err(Refusal::Behind) if is_spare => {
                self.stage = Stage::Spare(Some(position.epoch));
                enrol(log.as_if_started(progress, *start))
            }
            Err(Refusal::Halt(Cause::Gap { .. })) if is_spare => {
                self.stage = Stage::Spare(None);
                return Ok(());
            }
            Err(Refusal::Halt(Cause::Gap { .. })) if self.may_take_snapshot() => {
                self.stage = Stage::Snapshot(Snapshot::default());
                enrol(progress)
            }
            verdict => {
                verdict.and_then(|()| log.register(&self.consumer, progress, *start, *retention))
            }
        };
        (self.cursor, self.awaited_revision) =
            registered.map_err(|refusal| self.ending(refusal))?;
        if is_new {
            self.awaited_revision = log.expect(self.terms.siblings_of(&self.consumer), *retention);
        }
        if !is_spare {
            log.update(&self.consumer, |known| known.sent = std::sync::Arc::downgrade(&self.sent));
        }
        if self.is_direct
            && !is_spare
            && let Some(revision) = log.entrust(&self.consumer)
        {
            (self.reach.is_early, self.awaited_revision) = (true, revision);
        }
        Ok(())
    }

    pub fn is_spare(&self) -> bool {
        matches!(self.stage, Stage::Spare(_))
    }

    /// Says where a consumer that is off the history could join it.
    fn forked(&self, cause: Cause, history: &History) -> Ending {
        let verdict = |cause, onward| Ending::Forked {
            halt: Halt::new(self.log.producer.clone(), cause),
            onward,
        };
        // With no way onward from the op that an operator has named, the consumer halts again.
        let onward = match (self.common, &cause) {
            (Some(named), &Cause::Fork { common, .. }) if named > common => None,
            (Some(named), _) => match self.log.junction(named) {
                Err(Refusal::Halt(gap)) => return verdict(gap, None),
                found => found.ok().map(|parent| Opening { epoch: parent.epoch, parent }),
            },
            (None, Cause::Recreated { .. }) => {
                Some(Opening { epoch: history.birth, parent: Position::START })
            }
            (None, _) => history
                .openings
                .iter()
                .copied()
                .find(|opening| opening.epoch > self.progress.received.epoch),
        };
        let last = self.log.last_released(Reach { is_early: false, is_standby: true });
        match (onward.filter(|onward| onward.start() > last), &cause) {
            (None, _) => verdict(cause, onward),
            // It serves only to cut a relay's copy back, for which its parent will do.
            (Some(Opening { parent, .. }), Cause::UnknownEpoch { .. }) => {
                verdict(cause, Some(Opening { epoch: parent.epoch, parent }))
            }
            (Some(Opening { parent, .. }), _) => {
                // A full ring has no room for its epoch record until this consumer lets go of some.
                self.log.update(&self.consumer, |known| {
                    known.progress = Progress::at(self.progress.durable.within(parent))
                });
                Ending::Refused {
                    reason: "it has forked, and its new epoch is not synced yet".into(),
                }
            }
        }
    }

    pub(super) fn ending(&self, refusal: Refusal) -> Ending {
        match refusal {
            Refusal::Behind => Ending::Behind,
            Refusal::RegistryFull => Ending::Refused {
                reason: format!("its ring has {MAX_CONSUMERS} consumers: forget some"),
            },
            Refusal::Halt(cause) => {
                let halt = Halt::new(self.log.producer.clone(), cause);
                let Cause::Superseded { .. } = halt.cause() else { return Ending::Halted { halt } };
                if let Err(reason) = &self.trust {
                    return Ending::Refused {
                        reason: format!("the consumer is ahead of it, and {reason}"),
                    };
                }
                // It is this holder that stops. The consumer waits for the newer one.
                let reason = halt.to_string();
                self.log.stop(Stopped::Superseded(halt));
                Ending::Refused { reason }
            }
        }
    }

    pub(super) fn may_take_snapshot(&self) -> bool {
        self.terms.takes_snapshots && self.log.snapshots.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Feed;
    use crate::ring::tests::Rig;
    use crate::wire::{Name, Report, Subscribe};

    /// A consumer that has restarted has committed unsynced ops, and holds none of them.
    #[test]
    fn nothing_follows_on_from_a_position_until_the_synced_mark_has_reached_it() {
        let (mut rig, name) = (Rig::new(Default::default()), Name::new("c").unwrap());
        rig.writer.log.entrust(&name).unwrap();
        rig.sync();
        assert!(rig.append(10));
        let progress = Progress::at(rig.writer.log.history().head);
        assert!(rig.append(10));

        let report = Report { progress, credit: 1, stall: None };
        let feed = Feed::new(&report, u64::MAX).unwrap();
        let subscribe = Subscribe {
            producer: name.clone(),
            consumer: name,
            report,
            terms: Terms::default(),
            is_spare: false,
            common: None,
            resumes_from_holder: false,
        };
        let mut subscriber = Subscriber::new(
            rig.writer.log.clone(),
            subscribe,
            feed,
            Default::default(),
            false,
            Ok(()),
        );
        subscriber.admit().unwrap();
        assert!(subscriber.reach.is_early && !subscriber.may_send());
        rig.sync();
        assert!(subscriber.may_send());
    }
}
