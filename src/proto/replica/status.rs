//! A replica set as one of its members sees it.

use crate::error::{Remedy, SetProblem};
use crate::wire::{Name, SetRecord};

/// A replica set as one of its members sees it. It is renewed at least four times a second.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The producer that the set holds.
    pub producer: String,
    /// The latest term that this member knows of.
    pub term: u32,
    /// The leader of that term, once it is active, and while this member is it or follows it.
    pub leader: Option<String>,
    /// How many standbys must have an op before it is released.
    pub acks: u8,
    /// The last op in this member's ring.
    pub appended: u64,
    /// The last op that it knows to be released.
    pub released: u64,
    /// Every member, this one included.
    pub members: Vec<MemberStatus>,
    /// Whether the set would go on by itself if it lost any one member now.
    pub survives_loss: bool,
    /// What is wrong, each with its way out.
    pub problems: Vec<SetProblem>,
}

/// One member of a replica set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct MemberStatus {
    /// The name of its node.
    pub name: String,
    /// Where the others dial it.
    pub address: String,
    /// Whether its acknowledgements count.
    pub is_standby: bool,
    /// Whether it is being removed.
    pub is_leaving: bool,
    /// Whether this member hears from it, or is it.
    pub is_linked: bool,
    /// How many of the leader's ops it lacks. Only the leader knows, and only of those that it feeds.
    pub lag_ops: Option<u64>,
}

impl ReplicaStatus {
    /// What a record alone says.
    pub(crate) fn of(producer: &Name, record: &SetRecord) -> Self {
        let members = record.members.iter().map(|member| MemberStatus {
            name: member.name.to_string(),
            address: member.address.clone(),
            is_standby: record.last_active.is_some()
                && record.quorum.standbys.contains(&member.name),
            is_leaving: member.is_leaving,
            is_linked: false,
            lag_ops: None,
        });
        let has_spare = record.quorum.standbys.len() > record.quorum.acks.into();
        Self {
            producer: producer.to_string(),
            term: record.term,
            leader: record.active_leader().map(Name::to_string),
            acks: record.quorum.acks,
            members: members.collect(),
            survives_loss: record.is_active && record.quorum.acks > 0 && has_spare,
            ..Self::default()
        }
    }
}

/// Why a member cannot take part under this record, if it cannot.
pub(super) fn misfit(record: &SetRecord, name: &Name, counts_synced: bool) -> Option<SetProblem> {
    if record.member(name).is_none() {
        let members = Vec::from_iter(record.members.iter().map(|member| &member.name));
        let detail = format!(
            "node {name:?} is not among its members {members:?}: stop it if it has been removed, or else correct its name or add it (Set::add_member)"
        );
        return Some(SetProblem::with_remedy(detail, Remedy::AddMember));
    }
    (record.counts_synced != counts_synced).then(|| {
        let [set, own] = if record.counts_synced { ["only synced copies", "unsynced ones"] } else { ["unsynced copies", "only synced ones"] };
        SetProblem::new(format!("the set counts {set}, but this member was told to count {own}: set it up as the others are"))
    })
}
