//! Checks at every step that a takeover could find all that is released.
//!
//! The checker sees a loss only once several faults have come in just the right order. This finds the
//! state that would allow one.

use std::collections::BTreeMap;

use super::application::Application;
use super::arbiter::Store;
use crate::Position;

#[derive(Default)]
pub struct Copies {
    /// The furthest that each node's ring has ever reached. One that has lost that is the protocol's concern.
    heads: BTreeMap<usize, Position>,
    released: Position,
}

impl Copies {
    pub fn check(&mut self, applications: &[Option<Application>], arbiter: &Store) {
        for (node, application) in applications.iter().enumerate() {
            let Some(log) = application.as_ref().map(|it| it.replica.log()) else { continue };
            let head = self.heads.entry(node).or_default();
            *head = log.head().max(*head);
            self.released = log.released().max(self.released);
        }
        let Some(quorum) = arbiter.quorum().filter(|_| self.released != Position::START) else {
            return;
        };
        let heads =
            quorum.standbys.iter().filter_map(|name| self.heads.get(&name[1..].parse().unwrap()));
        let holders = heads.filter(|&&head| head >= self.released).count();
        assert!(
            holders >= quorum.acks.into(),
            "{} is released, but only {holders} of {quorum:?} have had it",
            self.released
        );
    }
}
