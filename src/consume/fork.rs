//! Which policy applies when a consumer has ops that its producer's history lacks.

use super::agenda::Rules;
use super::policy::OnFork;
use crate::wire::{Cause, Opening, Seq};

/// What an operator has said to do about a fork at which a track has halted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Resolution {
    pub policy: OnFork,
    /// The last op that both histories have.
    pub common: Option<Seq>,
}

/// Only a fork with a known common seq is resolved by the consumer's own policy. A relay can find that
/// seq in its copy, and does so after a promotion, which an operator has already decided on.
pub(super) fn choose_policy(
    rules: &Rules,
    resolution: Option<Resolution>,
    cause: &Cause,
    onward: Opening,
) -> OnFork {
    let is_relay = rules.is_relay();
    match (resolution, cause) {
        (Some(Resolution { policy, .. }), Cause::Fork { .. }) => policy,
        (Some(Resolution { policy, common }), _) if common.is_some() || is_relay => policy,
        (None, Cause::Fork { .. }) => rules.on_fork,
        (None, Cause::UnknownEpoch { position })
            if is_relay && onward.epoch.term > position.epoch.term =>
        {
            rules.on_fork
        }
        (None, Cause::Recreated { .. }) if rules.follows_new_histories => {
            if is_relay || rules.on_fork == OnFork::RollBack {
                OnFork::RollBack
            } else {
                OnFork::Continue
            }
        }
        _ => OnFork::Halt,
    }
}

impl Resolution {
    /// Says why it cannot resolve this fork, in a consumer whose last op is `last`.
    pub fn check(self, rules: &Rules, cause: &Cause, last: Seq) -> Result<(), String> {
        Err(match (self.policy, self.common, cause) {
            (OnFork::Halt, ..) => "it has halted already: choose to roll back or to continue".into(),
            (OnFork::Continue, ..) if rules.is_relay() => {
                "a relay's copy holds one history, so it can only roll back".into()
            }
            (_, Some(named), &Cause::Fork { common, .. }) if named > common => format!(
                "only the ops up to {common} are in common: name that seq, a lower one, or none"
            ),
            (_, Some(named), _) if named > last => format!(
                "the consumer has only the ops up to {last}, so op {named} cannot be in common: name a lower seq"
            ),
            (_, None, Cause::UnknownEpoch { .. } | Cause::Recreated { .. }) if !rules.is_relay() => {
                "the producer cannot tell which ops are in common: name the last of them, or 0 for none".into()
            }
            _ => return Ok(()),
        })
    }
}
