//! Byte layouts, with their encoding and checking. Nothing here does I/O.
//!
//! Every integer is little-endian. `docs/formats.md` gives the layouts byte by byte.

mod clock;
mod codec;
mod draft;
mod field;
mod filter;
mod frame;
#[cfg(test)]
pub(crate) mod golden;
mod group;
mod halt;
mod history;
mod message;
mod name;
mod op;
mod pattern;
mod position;
pub(crate) mod record;
mod refusal;
mod replica;
mod set_record;
mod stall;
mod terms;
#[cfg(test)]
pub(crate) mod tests;

pub use clock::Dependencies;
pub(crate) use clock::{Clock, MAX_CLOCK};
#[cfg(feature = "json")]
pub use codec::Json;
pub use codec::{Codec, InPlace};
pub use draft::Draft;
pub(crate) use draft::{GroupBody, Oversize, encode_group, group_len};
pub(crate) use field::{
    Field, Malformed, fields, is_default, seal, tagged, take_added, unknown_version, unseal,
};
pub use filter::Filter;
pub(crate) use frame::{BatchHeader, FrameHeader, FrameKind, MAGIC, MAX_BATCH};
pub use group::Headers;
pub(crate) use group::put_thinned_group;
pub use halt::{Cause, Halt};
pub(crate) use history::{History, epoch_at};
pub(crate) use message::{
    Asked, Ending, Heartbeat, Hello, Message, Offer, Report, Roster, RosterEntry, Subscribe,
};
pub(crate) use name::Name;
pub use name::{InvalidName, check_name};
pub use op::{Op, Ops};
pub(crate) use pattern::Patterns;
pub(crate) use position::Opening;
pub use position::{Epoch, Position, Progress, Seq};
pub use record::MAX_RECORD;
pub(crate) use refusal::Refusal;
pub use refusal::RefusalKind;
pub(crate) use replica::{Ack, Answer, Mark, MemberState, REPLICA_FEATURE, ReplicaMessage, Stance};
pub use set_record::Fate;
pub(crate) use set_record::{MAX_ADDRESS, MAX_MEMBERS, Member, Quorum, SetRecord};
pub(crate) use stall::ReportedObstacle;
pub use stall::{Obstacle, Stall, StallCause};
pub use terms::{Retention, Start};
pub(crate) use terms::{Terms, micros, wall_us};
