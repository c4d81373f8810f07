//! What the other members have said of themselves, on each link.

use std::collections::{BTreeMap, BTreeSet};

use super::election::Answers;
use crate::proto::connection::Connections;
use crate::proto::peer::ConnectionId;
use crate::wire::{MemberState, Message, Name, REPLICA_FEATURE, ReplicaMessage, SetRecord, Stance};

/// Two members dial each other, so there may be two links between them.
#[derive(Default)]
pub(super) struct Peers {
    heard: BTreeMap<ConnectionId, Heard>,
    /// Those that have a member's name, and the record of another set that holds the same producer.
    strangers: BTreeMap<ConnectionId, Heard>,
    /// This member's own state, and the links that have been told it.
    told: Option<(MemberState, BTreeSet<ConnectionId>)>,
    /// The members that have been heard from since this one started.
    ever_heard: BTreeSet<Name>,
}

pub(super) struct Heard {
    pub member: Name,
    /// The id in its record.
    pub set: u64,
    pub term: u32,
    pub stance: Stance,
    pub writers: u64,
}

/// What is known of the member that has taken a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LeaderSign {
    /// It feeds whoever asks on this link.
    Leading(ConnectionId),
    Gathering,
    /// It has given up the term, or its links have ended.
    Gone,
    /// It has not said anything in that term yet.
    Unheard,
}

impl Peers {
    pub fn handle_state(&mut self, link: ConnectionId, heard: Heard, own_set: u64) {
        let (own_table, other_table) = if heard.set == own_set {
            self.ever_heard.insert(heard.member.clone());
            (&mut self.heard, &mut self.strangers)
        } else {
            (&mut self.strangers, &mut self.heard)
        };
        other_table.remove(&link);
        // It may have ignored our state, if it had not joined then.
        if own_table.insert(link, heard).is_none() {
            self.told.iter_mut().for_each(|(_, links)| _ = links.remove(&link));
        }
    }

    pub fn remove(&mut self, link: ConnectionId) {
        self.heard.remove(&link);
        self.strangers.remove(&link);
    }

    /// Forgets those that are no longer members.
    pub fn retain_members(&mut self, record: &SetRecord) {
        self.heard.retain(|_, heard| record.member(&heard.member).is_some());
        self.strangers.retain(|_, heard| record.member(&heard.member).is_some());
        self.ever_heard.retain(|member| record.member(member).is_some());
    }

    pub fn links(&self) -> impl Iterator<Item = ConnectionId> {
        self.heard.keys().chain(self.strangers.keys()).copied()
    }

    /// The members that belong to another set of this name, in which a term has been taken.
    pub fn rivals(&self) -> BTreeSet<&Name> {
        self.strangers.values().filter(|heard| heard.term > 0).map(|heard| &heard.member).collect()
    }

    pub fn member_on(&self, link: ConnectionId) -> Option<&Name> {
        self.heard.get(&link).map(|heard| &heard.member)
    }

    /// The members that would take in other writers than these.
    pub fn with_other_writers(&self, digest: u64) -> BTreeSet<&Name> {
        self.heard
            .values()
            .filter(|heard| heard.writers != digest)
            .map(|heard| &heard.member)
            .collect()
    }

    pub fn is_linked(&self, member: &Name) -> bool {
        self.heard.values().any(|heard| heard.member == *member)
    }

    /// Tells this member's state to each of the others that has not been told it.
    pub fn announce(&mut self, producer: &Name, state: MemberState, connections: &mut Connections) {
        self.told.take_if(|(old, _)| *old != state);
        let (state, told) = self.told.get_or_insert((state, BTreeSet::new()));
        told.retain(|&link| connections.get(link).is_some());
        for member in &state.record.members {
            for link in connections.linked_with(&member.name) {
                let hello = connections
                    .get(link)
                    .filter(|it| !it.origin.is_local())
                    .and_then(|it| it.peer());
                if hello.is_some_and(|hello| hello.features & REPLICA_FEATURE != 0)
                    && told.insert(link)
                {
                    let message = ReplicaMessage::State { state: Box::new(state.clone()) };
                    connections.send(link, &Message::replica(producer, message));
                }
            }
        }
    }

    fn in_term(&self, term: u32) -> impl Iterator<Item = (ConnectionId, &Heard)> {
        self.heard.iter().map(|(&link, heard)| (link, heard)).filter(move |(_, it)| it.term == term)
    }

    pub fn sign_of(&self, leader: &Name, term: u32) -> LeaderSign {
        let has_gone = self.ever_heard.contains(leader) && !self.is_linked(leader);
        let mut sign = if has_gone { LeaderSign::Gone } else { LeaderSign::Unheard };
        // A term's leader goes through these stances in order, so the furthest on any link is the latest.
        for (link, heard) in self.in_term(term).filter(|(_, heard)| heard.member == *leader) {
            sign = match (&heard.stance, sign) {
                (Stance::Gathering | Stance::Leading, LeaderSign::Leading(_)) => sign,
                (Stance::Gathering, _) => LeaderSign::Gathering,
                (Stance::Leading, _) => LeaderSign::Leading(link),
                (Stance::Busy | Stance::Idle { .. } | Stance::Following, _) => {
                    return LeaderSign::Gone;
                }
            };
        }
        sign
    }

    /// The answers of the members that are idle in a term.
    pub fn answers(&self, term: u32) -> Answers {
        let idle = self.in_term(term).filter_map(|(_, heard)| match &heard.stance {
            Stance::Idle { answer } => Some((heard.member.clone(), answer.clone())),
            _ => None,
        });
        idle.collect()
    }

    pub fn link_to_idle(&self, member: &Name, term: u32) -> Option<ConnectionId> {
        let is_it =
            |heard: &Heard| heard.member == *member && matches!(heard.stance, Stance::Idle { .. });
        self.in_term(term).find(|(_, heard)| is_it(heard)).map(|(link, _)| link)
    }
}
