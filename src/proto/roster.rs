//! Keeps a standby told of its origin's registrations, so that they carry over a promotion.

use crate::error::LinkError;
use crate::log::{Log, MAX_CONSUMERS};
use crate::wire::{Message, Name, Roster, RosterEntry};

/// So many of the longest entries fit a control message.
const PER_MESSAGE: usize = 128;

/// What one subscription has been sent of the roster.
#[derive(Default)]
pub(crate) struct RosterSender {
    sent: Roster,
    /// The registry's two counts of changes as of then.
    version: Option<(u64, u64)>,
}

impl RosterSender {
    pub fn has_sent(&self) -> bool {
        self.version.is_some()
    }

    /// The messages that bring a standby up to date. Any other consumer is sent an empty roster, in
    /// case it is a relay that has been a standby.
    pub fn update(&mut self, log: &Log, standby: Option<&Name>, stream: u32) -> Vec<Message> {
        let changed = log.read_registry(|registry| {
            let version = (registry.revision, registry.moves);
            let roster = || standby.map_or_else(Roster::new, |standby| registry.roster(standby));
            (self.version != Some(version)).then(|| (version, roster()))
        });
        let Some((version, roster)) = changed else { return Vec::new() };
        let gone = self.sent.keys().filter(|name| !roster.contains_key(*name));
        let new = roster.iter().filter(|&(name, entry)| self.sent.get(name) != Some(entry));
        let changes = Vec::from_iter(
            (gone.map(|name| (name.clone(), None)))
                .chain(new.map(|(name, &entry)| (name.clone(), Some(entry)))),
        );
        // The first is sent even if it is empty, as it replaces the roster of an earlier subscription.
        let count = changes.len().div_ceil(PER_MESSAGE).max((!self.has_sent()).into());
        self.sent = roster;
        self.version = Some(version);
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

/// Applies at the standby the changes that one message has brought.
pub(super) fn apply_changes(
    roster: &mut Roster,
    changes: Vec<(Name, Option<RosterEntry>)>,
) -> Result<(), LinkError> {
    for (consumer, entry) in changes {
        match entry {
            Some(entry) => roster.insert(consumer, entry),
            None => roster.remove(&consumer),
        };
    }
    if roster.len() > MAX_CONSUMERS {
        return Err(LinkError::Violation("its roster has too many consumers"));
    }
    Ok(())
}
