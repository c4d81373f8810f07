//! The mapped log that holds a producer's ops, with its syncer and its recovery.
//!
//! Records lie in wire form between the *tail*, which is the oldest, and the *head*. Offsets only rise,
//! records never wrap, and the head is never stored. `docs/architecture.md` argues why that survives a crash.
//!
//! A [`Ring`] is a log that is not running. Starting it gives a [`LogWriter`] for the application, a
//! [`Syncer`] for the pool, and a shared [`Log`] from which each subscription makes a [`LogReader`].

mod bookmark;
mod clock_index;
mod copier;
mod cursor;
mod cut;
mod dir;
mod disk;
mod error;
mod feed;
mod header;
mod index;
mod indexer;
mod inspect;
mod map;
mod marks;
mod member;
mod member_state;
mod membership;
mod mend;
mod read_ahead;
mod reader;
mod recall;
mod recovery;
mod registry;
mod release;
mod resize;
mod retention;
mod retired;
mod ring;
mod sent_mark;
mod settings;
mod shared;
mod snapshot;
mod sourced;
mod start;
mod state;
mod store;
mod syncer;
#[cfg(test)]
pub(crate) mod tests;
mod view;
mod writer;

pub use bookmark::Bookmark;
pub(crate) use copier::Copier;
pub(crate) use cursor::Cursor;
pub use error::{AppendError, NotLeader, RingError, Stopped};
pub(crate) use feed::{FeedEnded, FeedReader, FeedStart};
pub(crate) use index::Span;
pub use inspect::Inspection;
pub(crate) use map::Lease;
pub(crate) use member::{CutProgress, MemberLog, name_on_member};
pub(crate) use membership::Standing;
pub(crate) use reader::LogReader;
pub(crate) use recall::Recall;
pub use registry::Registered;
pub(crate) use registry::{LagSample, MAX_CONSUMERS, Registration};
pub(crate) use release::Reach;
pub use release::Release;
pub(crate) use retired::{MAX_RETIRED, RetiredProducers, RetiredSet};
pub use ring::Ring;
pub(crate) use ring::check_capacity;
pub(crate) use settings::{Role, Snapshots, boxed_snapshots};
pub(crate) use shared::{Log, LogChanges};
pub(crate) use snapshot::SnapshotReader;
pub(crate) use sourced::SourcedLog;
pub(crate) use start::Environment;
pub(crate) use state::{Fetch, Fetched, LogState};
pub(crate) use syncer::{Syncer, SyncerHandle};
pub(crate) use view::Unservable;
pub(crate) use writer::{LogWriter, fill_group};
