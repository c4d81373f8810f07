//! Whether a consumer's position lies on a producer's history.

use crate::wire::{Cause, History, Position};

/// Accepts a position from which the holder's ops follow without a hole or a repeat.
pub(crate) fn judge(history: &History, position: Position) -> Result<(), Cause> {
    let History { birth, base, ref openings, head } = *history;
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
