//! A group's membership record: who is in the group, and who owns each partition.
//!
//! The adapters store it in the column `oncewire_groups.roll`.

use crate::Fault;
use crate::dispatch::codec::{decode, encode};
use crate::wire::{fields, unknown_version};

const VERSION: u8 = 1;

/// Chosen at random each time that a member starts.
pub(super) type MemberId = u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct GroupMembers {
    /// In the order in which they joined.
    pub members: Vec<MemberEntry>,
    /// The owner of each partition, indexed by partition number.
    pub owners: Vec<Option<MemberId>>,
}

fields!(GroupMembers { members, owners });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MemberEntry {
    pub id: MemberId,
    /// A counter that the member increments while it is alive. It is not a timestamp: every other
    /// member measures on its own clock how long it stays unchanged, so clocks need not agree.
    pub heartbeats: u64,
    pub lease_us: u64,
}

fields!(MemberEntry { id, heartbeats, lease_us });

impl GroupMembers {
    /// Decodes a stored record, and checks its number of partitions. No bytes mean a new group.
    pub fn parse(bytes: &[u8], partitions: u16) -> Result<Self, Fault> {
        let group = match bytes {
            [] => Self { members: Vec::new(), owners: vec![None; partitions.into()] },
            [VERSION, rest @ ..] => decode(rest).ok_or("its roll is damaged: restore the store")?.0,
            &[version, ..] => {
                return Err(format!("its roll {}", unknown_version(version, VERSION)).into());
            }
        };
        match group.owners.len() {
            stored if stored == usize::from(partitions) => Ok(group),
            stored => Err(format!(
                "it has {stored} partitions, not {partitions}: use that number, or a new group"
            )
            .into()),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&(VERSION, self.clone()), &[])
    }

    /// Removes a member, and leaves its partitions unowned.
    pub fn remove(&mut self, id: MemberId) {
        self.members.retain(|member| member.id != id);
        for owner in &mut self.owners {
            if *owner == Some(id) {
                *owner = None;
            }
        }
    }

    /// How many partitions a member should own. If they do not divide evenly, the members that
    /// joined first get one more.
    pub fn fair_share(&self, id: MemberId) -> usize {
        let Some(index) = self.members.iter().position(|member| member.id == id) else { return 0 };
        let partitions = self.owners.len();
        let members = self.members.len();
        partitions / members + usize::from(index < partitions % members)
    }

    /// The partitions of one member, or with `None` those that have no owner.
    pub fn owned_by(&self, owner: Option<MemberId>) -> Vec<u16> {
        (0..)
            .zip(&self.owners)
            .filter(|&(_, &other)| other == owner)
            .map(|(partition, _)| partition)
            .collect()
    }
}
