//! A producer's history, and whether a consumer's position lies on it.

use super::{Cause, Epoch, Opening, Position, Seq};

/// What a holder knows of the path that a producer's positions took.
#[derive(Clone, Debug)]
pub(crate) struct History {
    /// The store's first epoch. Anything older belongs to another store.
    pub birth: Epoch,
    /// The lowest position that can still be served from.
    pub base: Position,
    /// The openings above the base, oldest first.
    pub openings: Vec<Opening>,
    pub head: Position,
}

impl History {
    /// The position just after op `seq`, in the last epoch that has reached it.
    pub fn at(&self, seq: Seq) -> Position {
        epoch_at(self.base, &self.openings, seq)
    }

    /// Accepts a consumer's position if the holder's ops follow it without a hole or a repeat.
    pub fn check(&self, position: Position) -> Result<(), Cause> {
        let Self { birth, base, ref openings, head } = *self;
        if position != Position::START && position.epoch < birth {
            return Err(Cause::Recreated { position });
        }
        if position < base {
            return Err(Cause::Gap { position, base });
        }
        if position > head {
            return Err(Cause::Superseded { position, head });
        }
        let first = match openings.iter().find(|opening| opening.epoch == position.epoch) {
            Some(opening) => opening.start(),
            None if position.epoch == base.epoch => base,
            None => return Err(Cause::UnknownEpoch { position }),
        };
        let successor = openings.iter().find(|opening| opening.parent.epoch == position.epoch);
        let last = successor.map_or(head, |opening| opening.parent);
        if (first..=last).contains(&position) {
            Ok(())
        } else {
            Err(Cause::Fork { position, common: last.seq.min(position.seq) })
        }
    }
}

/// As [`History::at`], but never below the base.
pub(crate) fn epoch_at(base: Position, openings: &[Opening], seq: Seq) -> Position {
    let opening = openings.iter().rfind(|opening| opening.parent.seq <= seq);
    Position { epoch: opening.map_or(base.epoch, |opening| opening.epoch), seq }.max(base)
}
