//! Byte layouts, with their encoding and checking. Nothing here does I/O.
//!
//! Every integer is little-endian. `docs/formats.md` gives the layouts byte by byte.

mod clock;
mod draft;
mod field;
mod filter;
mod frame;
#[cfg(test)]
pub(crate) mod golden;
mod halt;
mod message;
mod name;
mod op;
mod position;
pub(crate) mod record;
mod stall;
mod terms;
#[cfg(test)]
pub(crate) mod tests;

pub use clock::Dependencies;
pub(crate) use clock::{Clock, MAX_CLOCK};
pub use draft::Draft;
pub(crate) use draft::{Oversize, encode_group, group_len};
pub(crate) use field::{Field, Malformed, fields, is_default, seal, tagged, take_added, unseal};
pub use filter::Filter;
pub(crate) use frame::{BatchHeader, FrameHeader, FrameKind, MAGIC};
pub use halt::{Cause, Halt};
pub(crate) use message::{
    Asked, Ending, Heartbeat, Heir, Heirs, Hello, Message, Offer, Report, Subscribe,
};
pub use name::{InvalidName, check_name};
pub(crate) use name::{Name, shell_word};
pub(crate) use op::put_thinned_group;
pub use op::{Headers, Op, Ops};
pub use position::{Epoch, Position, Progress, Seq};
pub(crate) use position::{History, Opening, epoch_at};
pub use stall::{Stall, StallCause};
pub use terms::{Retention, Start};
pub(crate) use terms::{Terms, micros, wall_us};

/// How every stored format is refused when a later release has written it.
pub(crate) fn unknown_version(found: impl Into<u32>, known: impl Into<u32>) -> String {
    let (found, known) = (found.into(), known.into());
    format!("has format version {found}, and this oncewire reads version {known}: upgrade it")
}

/// The most bytes that one append can store: an op's payload, or a whole atomic group.
pub const MAX_RECORD: usize = 32 << 20;
