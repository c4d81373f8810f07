//! The consumers for which a ring retains ops.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::sync::atomic::AtomicU64;

use crate::wire::{
    Epoch, Halt, Name, Position, Progress, Retention, Roster, RosterEntry, Seq, Stall, fields,
};

/// The most consumers that one ring registers.
pub(crate) const MAX_CONSUMERS: usize = 2048;

/// A consumer for which a producer keeps ops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Registered {
    /// The consumer's name.
    pub name: String,
    /// How far it had got at its last report.
    pub progress: Progress,
    /// How long ops are kept for it.
    pub retention: Retention,
    /// Whether a full ring has stopped keeping them.
    pub is_evicted: bool,
    /// Whether it is what keeps the oldest retained op from being freed.
    pub pins_ring: bool,
    /// Whether it may hold unsynced ops, and so is asked for them after a power loss.
    pub holds_tail: bool,
    /// Whether it is subscribed now.
    pub is_linked: bool,
    /// Why its commits are not going on, in its own words.
    pub stall: Option<Stall>,
    /// Why it has stopped for good.
    pub halt: Option<Halt>,
}

/// What a holder knows of one consumer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Registration {
    pub progress: Progress,
    pub retention: Retention,
    /// The ring's owner has chosen the retention, which overrides the consumer's own choice.
    pub is_declared: bool,
    /// No ops are kept for it until it subscribes again.
    pub is_evicted: bool,
    /// It may hold unsynced ops of this epoch, until the synced mark is here.
    pub holds: Option<Position>,
    /// A standby has it from its origin's roster.
    pub is_inherited: bool,
    /// Whether it has a subscription now.
    pub is_linked: bool,
    /// How its last link ended.
    pub parting: Option<Stall>,
    /// The last op sent, while it takes its ops from here.
    pub sent: Weak<AtomicU64>,
    pub stall: Option<Stall>,
    pub halt: Option<Halt>,
    /// A source's ops are not at hand, so their age is looked up now and then.
    pub lag_sample: Option<LagSample>,
}

/// When the op after a consumer's committed one was appended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LagSample {
    pub committed: Seq,
    pub next_appended_us: u64,
    pub taken_us: u64,
}

impl Registration {
    /// Whether ops are kept for it.
    pub fn pins(&self) -> bool {
        self.retention != Retention::Observer && !self.is_evicted
    }

    /// Whether it is what keeps the ring from being freed beyond `freed`.
    pub fn pins_at(&self, freed: Position) -> bool {
        self.pins() && self.progress.durable == freed
    }
}

/// The part of a registration that outlives the process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct StoredRegistration {
    name: Name,
    pub durable: Position,
    retention: Retention,
    is_declared: bool,
    is_evicted: bool,
    is_inherited: bool,
    holds_in: Option<Epoch>,
}
fields!(StoredRegistration {
    name,
    durable,
    retention,
    is_declared,
    is_evicted,
    is_inherited,
    holds_in
});

/// A ring has no room for another registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegistryFull;

#[derive(Default)]
pub(crate) struct Registry {
    pub consumers: BTreeMap<Name, Registration>,
    /// Rises with each change that must be stored before it is acted on.
    pub revision: u64,
    /// Rises whenever a durable position may have moved, so that a standby can be sent the change.
    pub moves: u64,
}

impl Registry {
    pub(super) fn from_stored(stored: &[StoredRegistration]) -> Self {
        let consumers = stored.iter().map(|stored| {
            let known = Registration {
                progress: Progress::at(stored.durable),
                retention: stored.retention,
                is_declared: stored.is_declared,
                is_evicted: stored.is_evicted,
                is_inherited: stored.is_inherited,
                holds: stored.holds_in.map(|epoch| Position { epoch, ..Position::END }),
                ..Registration::default()
            };
            (stored.name.clone(), known)
        });
        Self { consumers: consumers.collect(), ..Self::default() }
    }

    /// An observer that nobody declared is not stored: it is registered only while it is subscribed.
    pub(super) fn to_stored(&self) -> impl Iterator<Item = StoredRegistration> {
        let lasting = self
            .consumers
            .iter()
            .filter(|(_, known)| known.is_declared || known.retention != Retention::Observer);
        lasting.map(|(name, known)| StoredRegistration {
            name: name.clone(),
            durable: known.progress.durable,
            retention: known.retention,
            is_declared: known.is_declared,
            is_evicted: known.is_evicted,
            is_inherited: known.is_inherited,
            holds_in: known.holds.map(|until| until.epoch),
        })
    }

    /// Finds a consumer, or registers it as having nothing.
    pub fn enter(&mut self, consumer: &Name) -> Result<&mut Registration, RegistryFull> {
        if !self.consumers.contains_key(consumer) {
            if self.consumers.len() >= MAX_CONSUMERS {
                return Err(RegistryFull);
            }
            self.revision += 1;
        }
        Ok(self.consumers.entry(consumer.clone()).or_default())
    }

    /// Notes a subscription, on the terms that the consumer asks for unless others were declared.
    pub fn subscribe(
        &mut self,
        consumer: &Name,
        progress: Progress,
        asked: Retention,
    ) -> Result<(), RegistryFull> {
        let known = self.enter(consumer)?;
        let retention = if known.is_declared { known.retention } else { asked };
        let has_changed = known.is_evicted || known.retention != retention;
        *known = Registration {
            progress,
            retention,
            is_declared: known.is_declared,
            is_inherited: known.is_inherited,
            holds: known.holds,
            is_linked: true,
            ..Registration::default()
        };
        self.revision += u64::from(has_changed);
        self.moves += 1;
        Ok(())
    }

    /// `sent` is the furthest that unsynced ops have gone to anybody.
    pub fn unsubscribe(&mut self, consumer: &Name, sent: Position) {
        match self.consumers.get_mut(consumer) {
            Some(Registration { retention: Retention::Observer, is_declared: false, .. }) => {
                drop(self.consumers.remove(consumer))
            }
            Some(known) => {
                known.is_linked = false;
                known.holds = known.holds.map(|until| until.min(sent));
            }
            None => {}
        }
    }

    pub fn remove(&mut self, consumer: &str) -> bool {
        let removed = self.consumers.remove(consumer).is_some();
        self.revision += u64::from(removed);
        removed
    }

    /// Notes that nobody can be holding unsynced ops beyond `sent`.
    pub(super) fn cap_holds(&mut self, sent: Position) {
        self.consumers
            .values_mut()
            .flat_map(|known| &mut known.holds)
            .for_each(|until| *until = sent.min(*until));
    }

    pub(super) fn end_holds(&mut self, synced: Position) {
        for known in self.consumers.values_mut() {
            known.holds.take_if(|until| *until <= synced);
        }
    }

    /// What consumers had beyond `head` is not on the history from here on.
    pub(super) fn truncate(&mut self, head: Position) {
        for known in self.consumers.values_mut() {
            known.progress = Progress::at(known.progress.durable.within(head));
        }
    }

    /// The registrations that `standby` is to keep ops for.
    pub fn roster(&self, standby: &Name) -> Roster {
        let entries =
            self.consumers.iter().filter(|(name, known)| *name != standby && known.pins());
        entries
            .map(|(name, known)| {
                (
                    name.clone(),
                    RosterEntry { durable: known.progress.durable, retention: known.retention },
                )
            })
            .collect()
    }

    /// Takes over an origin's roster. A consumer that is subscribed here speaks for itself.
    pub fn inherit(&mut self, roster: &Roster) {
        let before = self.consumers.len();
        self.consumers.retain(|name, known| {
            let has_lapsed = known.is_inherited && !roster.contains_key(name);
            known.is_inherited &= !has_lapsed;
            known.is_linked || !has_lapsed
        });
        self.revision += u64::from(self.consumers.len() < before);
        for (name, entry) in roster {
            let is_new = !self.consumers.contains_key(name);
            let Ok(known) = self.enter(name) else { continue };
            known.is_inherited |= is_new;
            if !known.is_linked {
                known.progress = Progress::at(entry.durable);
                known.retention = if known.is_declared { known.retention } else { entry.retention };
            }
        }
    }

    /// `last` is the ring's last op.
    pub fn describe(&self, last: Seq) -> Vec<Registered> {
        let freed = self.freed();
        let describe = |(name, known): (&Name, &Registration)| Registered {
            name: name.to_string(),
            progress: known.progress,
            retention: known.retention,
            is_evicted: known.is_evicted,
            pins_ring: known.pins_at(freed) && freed.seq < last,
            holds_tail: known.holds.is_some(),
            is_linked: known.is_linked,
            stall: known.stall.clone(),
            halt: known.halt.clone(),
        };
        self.consumers.iter().map(describe).collect()
    }

    pub fn report(&mut self, consumer: &Name, progress: Progress, stall: Option<Stall>) {
        if let Some(known) = self.consumers.get_mut(consumer) {
            self.moves += u64::from(known.progress.durable != progress.durable);
            known.progress = progress;
            known.stall = stall;
        }
    }

    /// Registers those of these consumers that are not, as far as there is room.
    pub fn expect(&mut self, consumers: impl Iterator<Item = Name>, retention: Retention) {
        for consumer in consumers {
            if !self.consumers.contains_key(&consumer)
                && let Ok(known) = self.enter(&consumer)
            {
                known.retention = retention;
            }
        }
    }

    /// Notes that a consumer may be sent unsynced ops of `epoch`, so that a recovery knows whom to ask.
    /// Returns `false` for one that ops are not kept for.
    pub(super) fn begin_hold(&mut self, consumer: &Name, epoch: Epoch) -> bool {
        let Some(known) = self.consumers.get_mut(consumer).filter(|known| known.pins()) else {
            return false;
        };
        let old = known.holds.replace(Position { epoch, ..Position::END });
        self.revision += u64::from(old.is_none_or(|old| old.epoch != epoch));
        true
    }

    /// The consumers that keep the oldest retained op from being freed.
    pub fn laggards(&self) -> Vec<String> {
        let freed = self.freed();
        let laggards = self.consumers.iter().filter(|(_, known)| known.pins_at(freed));
        laggards.map(|(name, _)| name.to_string()).collect()
    }

    /// What every consumer that pins the ring has durably. Until one has come, that is nothing.
    pub fn freed(&self) -> Position {
        self.freed_from(Position::START)
    }

    /// The same, as if the consumers below `floor` had been evicted.
    pub(super) fn freed_from(&self, floor: Position) -> Position {
        let counted =
            self.consumers.values().filter(|known| known.retention != Retention::Observer);
        let is_let_go = |known: &Registration| known.is_evicted || known.progress.durable < floor;
        counted
            .map(|known| if is_let_go(known) { Position::END } else { known.progress.durable })
            .min()
            .unwrap_or_default()
    }
}
