//! Checks at every step that nobody begins a term's history while an earlier leader could still release ops.

use std::collections::BTreeMap;

use super::application::Application;
use super::arbiter::Store;
use crate::wire::Name;

#[derive(Default)]
pub struct Fences {
    /// The highest term that each node has ever promised.
    promises: BTreeMap<usize, u32>,
    /// The highest term of which any ring has had a record.
    begun: u32,
}

impl Fences {
    pub fn check(&mut self, applications: &[Option<Application>], arbiter: &Store) {
        let before = self.begun;
        for (node, application) in applications.iter().enumerate() {
            let Some(log) = application.as_ref().map(|it| it.replica.log()) else { continue };
            let promise = self.promises.entry(node).or_default();
            *promise = log.log().lock().member().stored.record.term.max(*promise);
            self.begun = log.head().epoch.term.max(self.begun);
        }
        let term = self.begun;
        let claim = arbiter.claim(term).filter(|claim| term > before && !claim.accepts_loss);
        let Some((claim, old_leader)) = claim.and_then(|it| Some((it, it.last_active.as_ref()?)))
        else {
            return;
        };
        let is_unfenced =
            |name: &Name| self.promises.get(&name[1..].parse().unwrap()) < Some(&term);
        let unfenced = Vec::from_iter(claim.quorum.standbys.iter().filter(|it| is_unfenced(it)));
        assert!(
            !is_unfenced(old_leader) || unfenced.len() < claim.quorum.acks.into(),
            "term {term} has begun, but {old_leader} could still release ops with {unfenced:?}"
        );
    }
}
