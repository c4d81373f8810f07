//! Keeps a standby told of its origin's registrations, so that they carry over a promotion.

use crate::ring::Log;
use crate::wire::{Heirs, Message, Name};

/// So many of the longest entries fit a control message.
const PER_MESSAGE: usize = 128;

/// What one standby has been told, and the counts of the registry's changes as of then.
#[derive(Default)]
pub(super) struct Roster {
    told: Heirs,
    version: Option<(u64, u64)>,
}

impl Roster {
    pub fn is_untold(&self) -> bool {
        self.version.is_none()
    }

    /// The messages that bring a standby up to date. Any other consumer is sent an empty roster, in
    /// case it is a relay that has been a standby.
    pub fn update(&mut self, log: &Log, consumer: &Name, stream: u32) -> Vec<Message> {
        let state = log.lock();
        let version = Some((state.registry.revision, state.registry.moves));
        if version == self.version {
            return Vec::new();
        }
        let roster =
            if log.is_standby(consumer) { state.registry.roster(consumer) } else { Heirs::new() };
        drop(state);
        let gone = self
            .told
            .keys()
            .filter(|name| !roster.contains_key(*name))
            .map(|name| (name.clone(), None));
        let changed = roster.iter().filter(|&(name, heir)| self.told.get(name) != Some(heir));
        let changes =
            Vec::from_iter(gone.chain(changed.map(|(name, &heir)| (name.clone(), Some(heir)))));
        // The first is sent even if it is empty, as it replaces the roster of an earlier subscription.
        let count = changes.len().div_ceil(PER_MESSAGE).max(self.version.is_none().into());
        (self.told, self.version) = (roster, version);
        let mut parts = changes.chunks(PER_MESSAGE);
        (1..=count)
            .map(|number| Message::Roster {
                stream,
                changes: parts.next().unwrap_or_default().to_vec(),
                is_last: number == count,
            })
            .collect()
    }
}
