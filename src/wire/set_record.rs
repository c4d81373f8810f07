//! The record that an arbiter keeps of a replica set: who leads, and whose word counts.

use std::collections::BTreeSet;

use super::{Epoch, Name, Seq, fields, seal, unknown_version, unseal};

/// The most members that a set has, those that are leaving included.
pub(crate) const MAX_MEMBERS: usize = 9;
/// The longest address of a member.
pub(crate) const MAX_ADDRESS: usize = 255;
/// The most terms whose starts are kept.
const MAX_TERMS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetRecord {
    /// Random, to tell this set from any other of its name.
    pub id: u64,
    /// Rises with each change. It is 0 until the arbiter has the record.
    pub version: u64,
    /// How many of those changes the members have made. An operator's cannot make an old record look new.
    pub decisions: u64,
    pub term: u32,
    /// The member that has taken the term.
    pub leader: Option<Name>,
    /// Whether that member has begun to release ops.
    pub is_active: bool,
    pub last_active: Option<Name>,
    /// That of the last active leader, which alone changes it.
    pub quorum: Quorum,
    pub members: Vec<Member>,
    /// How many standbys are to have each op. Without it, those that make a majority with the leader.
    pub fixed_acks: Option<u8>,
    /// Whether a member has an op only once that is synced.
    pub counts_synced: bool,
    /// The member to which an operator wants the leader to hand over.
    pub successor: Option<Name>,
    /// An operator has allowed the next takeover to go on with whatever history is left.
    pub accepts_loss: bool,
    /// The latest terms that have had an active leader, each with the last op from before it.
    pub terms: Vec<(u32, Seq)>,
}
fields!(SetRecord {
    id,
    version,
    decisions,
    term,
    leader,
    is_active,
    last_active,
    quorum,
    members,
    fixed_acks,
    counts_synced,
    successor,
    accepts_loss,
    terms
});

/// An op is released once the leader and `acks` of the standbys have it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quorum {
    pub standbys: BTreeSet<Name>,
    pub acks: u8,
}
fields!(Quorum { standbys, acks });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub name: Name,
    pub address: String,
    /// It is to be removed. The leader does that once the set no longer relies on it.
    pub is_leaving: bool,
    /// Names the latest opening of its ring, so that an older copy of that ring can be told apart.
    pub opening: Epoch,
}
fields!(Member { name, address, is_leaving, opening });

impl Member {
    pub fn new(name: Name, address: String) -> Self {
        Self { name, address, is_leaving: false, opening: Epoch::default() }
    }
}

/// What has become of an op that a leader appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It is released, and every consumer gets it.
    Kept,
    /// A later leader has gone on without it, and no consumer ever gets it.
    Dropped,
    /// This member does not know yet.
    Undecided,
    /// More than 256 leaders have come since, so the set no longer knows.
    Forgotten,
}

impl SetRecord {
    const VERSION: u8 = 1;
    /// No valid record is longer.
    pub const MAX_LEN: usize = 1024 + MAX_MEMBERS * (2 * 256 + MAX_ADDRESS + 16) + MAX_TERMS * 12;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![Self::VERSION];
        seal(self, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        match bytes {
            [Self::VERSION, sealed @ ..] => {
                unseal(&mut { sealed }).ok().filter(Self::is_valid).ok_or("is damaged".into())
            }
            &[version, ..] => Err(unknown_version(version, Self::VERSION)),
            [] => Err("is empty".into()),
        }
    }

    /// Whether it is within the limits, and its counters are far from overflow.
    pub fn is_valid(&self) -> bool {
        self.members.len() <= MAX_MEMBERS
            && self.members.iter().all(|member| member.address.len() <= MAX_ADDRESS)
            && self.quorum.standbys.iter().all(|name| self.member(name).is_some())
            && usize::from(self.quorum.acks) <= self.quorum.standbys.len()
            && self.terms.len() <= MAX_TERMS
            && (1..1 << 63).contains(&self.version)
            && self.decisions <= self.version
            && self.term < u32::MAX
    }

    /// A copy under the next version, for a member to change and propose.
    pub fn next(&self) -> Self {
        Self { version: self.version + 1, decisions: self.decisions + 1, ..self.clone() }
    }

    /// Whether an arbiter that once held `earlier` could hold this now, without having been restored.
    ///
    /// A set in which no term has been taken has no history, so another may take its place.
    pub fn follows(&self, earlier: &Self) -> bool {
        let is_later = (self.decisions, self.version) > (earlier.decisions, earlier.version);
        let keeps_term = self.term > earlier.term
            || (self.term, &self.leader) == (earlier.term, &earlier.leader);
        let is_successor =
            if self.id == earlier.id { is_later && keeps_term } else { earlier.term == 0 };
        earlier.version == 0 || self == earlier || is_successor
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| &*member.name == name)
    }

    pub fn member_mut(&mut self, name: &str) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| &*member.name == name)
    }

    /// Whether this is a member that is not leaving.
    pub fn is_staying(&self, name: &str) -> bool {
        self.member(name).is_some_and(|member| !member.is_leaving)
    }

    pub fn is_led_by(&self, name: &Name) -> bool {
        self.leader.as_ref() == Some(name)
    }

    pub fn active_leader(&self) -> Option<&Name> {
        self.leader.as_ref().filter(|_| self.is_active)
    }

    /// The number of acknowledgements that the set is to move to.
    pub fn wanted_acks(&self) -> u8 {
        let staying = self.members.iter().filter(|member| !member.is_leaving).count();
        self.fixed_acks.unwrap_or((staying / 2) as u8)
    }

    /// Makes its leader active, with op `after` as the last from earlier terms.
    pub fn activate(&mut self, after: Seq) {
        self.is_active = true;
        self.last_active = self.leader.clone();
        self.accepts_loss = false;
        self.terms.push((self.term, after));
        self.terms.drain(..self.terms.len().saturating_sub(MAX_TERMS));
    }

    /// The fate of op `seq` of `term`, unless no later term has become active.
    pub fn fate(&self, term: u32, seq: Seq) -> Option<Fate> {
        let later = self.terms.iter().filter(|(later, _)| *later > term);
        let last_kept = later.map(|&(_, after)| after).min()?;
        Some(if seq > last_kept {
            Fate::Dropped
        } else if self.terms.len() == MAX_TERMS && term < self.terms[0].0 {
            Fate::Forgotten
        } else {
            Fate::Kept
        })
    }
}
