//! How a ring that is a sink stores its positions in the producers that it takes in.
//!
//! A position is stored in the very record that holds the op's effects, so the two are kept or dropped
//! together. It takes two clock entries, which the log already carries through every crash, takeover
//! and cut. Both name op 0 of a producer that does not exist, and no consumer waits for an op 0.

use crate::base::fault::Fault;
use crate::wire::{Clock, Epoch, Name, Position, Seq};

pub(crate) struct InputPositions {
    /// The names of the entries for an input's epoch and for its seq are these, and then the input's name.
    prefixes: [String; 2],
}

impl InputPositions {
    /// `id` tells this ring's entries from those of any other.
    pub fn new(id: u64) -> Self {
        Self { prefixes: ["e", "s"].map(|part| format!("({id:016x}{part})")) }
    }

    pub fn names(&self, input: &str) -> Result<[Name; 2], Fault> {
        let [epoch, seq] =
            self.prefixes.each_ref().map(|prefix| Name::new(&format!("{prefix}{input}")));
        let too_long = |_| "a producer that a ring takes in has a name of at most 236 bytes: choose a shorter one";
        Ok([epoch.map_err(too_long)?, seq.map_err(too_long)?])
    }

    /// The positions that a ring with this clock has stored.
    pub fn read(&self, clock: &Clock) -> Result<Clock, Fault> {
        let mut positions = Clock::default();
        for (name, entry) in clock.iter() {
            if let Some(input) = name.strip_prefix(&self.prefixes[0]) {
                let seq = Seq(clock.get(&self.names(input)?[1]).epoch.ordinal);
                positions.set(&Name::new(input)?, Position { epoch: entry.epoch, seq });
            }
        }
        Ok(positions)
    }

    /// Adds the entries for `position` to `changed`, as far as `whole` lacks them.
    pub fn raise([epoch, seq]: &[Name; 2], position: Position, whole: &Clock, changed: &mut Clock) {
        let is_new_epoch = whole.get(epoch).epoch != position.epoch;
        if is_new_epoch {
            changed.raise(epoch, Position { seq: Seq(0), ..position });
        }
        // An entry can only rise, but after a fork a seq falls. So it comes after a count of the epochs.
        let term = whole.get(seq).epoch.term + u32::from(is_new_epoch);
        changed
            .raise(seq, Position { epoch: Epoch { term, ordinal: position.seq.0 }, seq: Seq(0) });
    }
}
