//! Which links offer which producers.

use std::collections::{BTreeMap, BTreeSet};

use slotmap::SecondaryMap;
use smallvec::SmallVec;

use crate::proto::peer::ConnectionId;
use crate::wire::{Name, Offer};

#[derive(Default)]
pub(super) struct OfferTable {
    by_producer: BTreeMap<Name, SmallVec<[(ConnectionId, Offer); 1]>>,
    by_link: SecondaryMap<ConnectionId, BTreeSet<Name>>,
}

impl OfferTable {
    pub fn producers(&self) -> impl Iterator<Item = &Name> {
        self.by_producer.keys()
    }

    pub fn holders(&self, producer: &str) -> &[(ConnectionId, Offer)] {
        self.by_producer.get(producer).map_or(&[], |holders| holders)
    }

    pub fn get(&self, producer: &str, link: ConnectionId) -> Option<Offer> {
        self.holders(producer).iter().find(|(id, _)| *id == link).map(|&(_, offer)| offer)
    }

    /// Returns how many producers the link offers now.
    pub fn insert(&mut self, link: ConnectionId, producer: &Name, offer: Offer) -> usize {
        let Some(offered) = self.by_link.entry(link) else { return 0 };
        let offered = offered.or_default();
        let holders = self.by_producer.entry(producer.clone()).or_default();
        if !offered.insert(producer.clone()) {
            holders.retain(|(id, _)| *id != link);
        }
        holders.push((link, offer));
        offered.len()
    }

    pub fn remove(&mut self, link: ConnectionId, producer: &Name) {
        self.by_link.get_mut(link).map(|offered| offered.remove(producer));
        if let Some(holders) = self.by_producer.get_mut(producer) {
            holders.retain(|(id, _)| *id != link);
            if holders.is_empty() {
                self.by_producer.remove(producer);
            }
        }
    }

    /// Returns the producers that the link offered.
    pub fn remove_link(&mut self, link: ConnectionId) -> BTreeSet<Name> {
        let offered = self.by_link.remove(link).unwrap_or_default();
        offered.iter().for_each(|producer| self.remove(link, producer));
        offered
    }
}
