//! The rules of a takeover, as functions of the members' answers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::error::{Remedy, SetProblem};
use crate::wire::{Answer, Name, SetRecord};

/// By the names of the members that gave them.
pub(super) type Answers = BTreeMap<Name, Answer>;

/// Whether the best of these answers has every op that was released, and the last active leader can
/// release no more.
///
/// Any `k` of the standbys overlap any `|S| - k + 1` of them. So one of those has each released op, and
/// too few are left to acknowledge another.
pub(super) fn is_quorum(record: &SetRecord, answers: &Answers) -> bool {
    let Some(last_active) = &record.last_active else { return true };
    let is_intact = |member: &Name| answers.get(member).is_some_and(|answer| answer.is_intact);
    let (standbys, acks) = (&record.quorum.standbys, usize::from(record.quorum.acks));
    record.accepts_loss
        || is_intact(last_active)
        || standbys.iter().filter(|standby| is_intact(standby)).count() > standbys.len() - acks
}

/// The acknowledgements with which a new leader starts.
pub(super) fn starting_acks(record: &SetRecord) -> u8 {
    record.quorum.acks.min(record.wanted_acks())
}

/// Whether the members that gave these answers could see a takeover through by themselves.
pub(super) fn can_take_over(record: &SetRecord, answers: &Answers) -> bool {
    answers.len() > usize::from(starting_acks(record)) && is_quorum(record, answers)
}

/// The member with the highest head. Its history holds every released op that any of the others has.
pub(super) fn best(answers: &Answers) -> Option<(&Name, &Answer)> {
    answers.iter().max_by_key(|&(member, answer)| (answer.head, Reverse(member)))
}

/// The member that should take the next term. Any other would do, but would have more to fetch.
pub(super) fn favourite(record: &SetRecord, answers: &Answers) -> Option<Name> {
    let mut eligible = answers.clone();
    eligible.retain(|member, _| record.is_staying(member));
    let named = answers.values().filter_map(|answer| answer.successor.as_ref());
    let mut successors = named.filter(|successor| record.is_staying(successor));
    successors.next().or(best(&eligible).map(|(member, _)| member)).cloned()
}

/// Why the members that gave these answers cannot take over, if they cannot.
pub(super) fn explain_wait(record: &SetRecord, answers: &Answers) -> Option<SetProblem> {
    let absent = record.members.iter().map(|member| &member.name);
    let absent = Vec::from_iter(absent.filter(|member| !answers.contains_key(*member)));
    if answers.len() <= usize::from(starting_acks(record)) {
        return Some(SetProblem::new(format!(
            "this member has no leader, and hears from too few others to take over: bring back {absent:?}, and check their links and rules"
        )));
    }
    let in_doubt = answers.iter().filter(|(_, answer)| !answer.is_intact);
    let in_doubt = Vec::from_iter(in_doubt.map(|(member, _)| member));
    (!is_quorum(record, answers)).then(|| {
        let way_out = if absent.is_empty() { "Accept".into() } else { format!("Bring back {absent:?}, or accept") };
        let detail = format!(
            "it has no leader, and released ops may be missing, as {in_doubt:?} may have lost some. {way_out} the \
            best history that is left (Set::accept_loss)"
        );
        SetProblem::with_remedy(detail, Remedy::AcceptLoss)
    })
}
