//! When records may leave a ring, and for whom.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::sent_mark::SentMark;
use crate::wire::{Opening, Position, Seq};

/// When a producer's ops leave its ring. Under none of these does an append wait.
///
/// `docs/durability.md` says what survives which failure, and which to choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release<'a> {
    /// Once a sync covers them, so that a power loss never forks the history.
    #[default]
    Synced,
    /// At once. Consumers hold on to them until they are synced, and hand them back after a power
    /// loss. Filtered consumers, observers and those on the producer's own node wait for the sync.
    Eager,
    /// At once to these relays, the standbys, and as under `Eager` to the rest once all the
    /// standbys have them. With no standby it is just `Eager`.
    Replicated(&'a [&'a str]),
}

/// What a log's records wait for before they may be sent, leaving aside its standbys.
pub(super) enum SyncRule {
    /// A ring in memory has nothing to wait for.
    None,
    Always,
    /// Subscriptions that could hand the records back need not wait.
    Eager(EagerRelease),
    /// A member's records wait for its set's word, and for nothing else.
    Member {
        has_disk: bool,
        counts_synced: bool,
    },
}

/// How far unsynced ops have gone, which a recovery and a clean stop both need to know.
pub(super) struct EagerRelease {
    opening: Opening,
    sent_seq: AtomicU64,
    sent_mark: Option<SentMark>,
    /// Nothing leaves early until this opening's epoch record is synced.
    is_epoch_synced: AtomicBool,
}

impl EagerRelease {
    pub fn new(opening: Opening, sent_mark: Option<SentMark>) -> Self {
        Self { opening, sent_seq: AtomicU64::new(0), sent_mark, is_epoch_synced: false.into() }
    }
}

/// Which waits one subscription is excused from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reach {
    pub past_sync: bool,
    /// A standby cannot wait for itself.
    pub past_standbys: bool,
}

impl Reach {
    /// Everything that is synced.
    pub const SYNCED: Self = Self { past_sync: false, past_standbys: true };
}

/// The marks that say how far records may be sent. Readers check them without a lock.
pub(super) struct ReleaseGate {
    rule: SyncRule,
    synced: AtomicU64,
    /// The offset that all standbys have reached, or the highest there is if there are none. For a
    /// member, the offset that its set has released.
    replicated: AtomicU64,
    is_stopped: AtomicBool,
}

impl ReleaseGate {
    pub fn new(rule: SyncRule, synced: u64) -> Self {
        Self { rule, synced: synced.into(), replicated: u64::MAX.into(), is_stopped: false.into() }
    }

    pub fn has_sync(&self) -> bool {
        !matches!(self.rule, SyncRule::None | SyncRule::Member { has_disk: false, .. })
    }

    pub fn counts_synced(&self) -> bool {
        matches!(self.rule, SyncRule::Member { counts_synced: true, .. })
    }

    /// Whether an append may have to be sent before it is synced.
    pub fn sends_unsynced(&self) -> bool {
        matches!(self.rule, SyncRule::Eager(_) | SyncRule::Member { .. })
    }

    /// The offset that the tail may not pass. A member may have to cut off anything beyond it.
    pub fn tail_limit(&self) -> u64 {
        match self.rule {
            SyncRule::Member { .. } => self.replicated.load(Ordering::Acquire),
            _ => u64::MAX,
        }
    }

    pub fn is_eager(&self) -> bool {
        self.eager().is_some()
    }

    fn eager(&self) -> Option<&EagerRelease> {
        if let SyncRule::Eager(eager) = &self.rule { Some(eager) } else { None }
    }

    /// The offset up to which records may be sent. `head` is called only if it matters.
    #[inline]
    pub fn released(&self, reach: Reach, head: impl FnOnce() -> u64) -> u64 {
        let own = match &self.rule {
            SyncRule::None => head(),
            SyncRule::Member { .. } => return self.replicated.load(Ordering::Acquire),
            SyncRule::Eager(eager)
                if reach.past_sync
                    && eager.is_epoch_synced.load(Ordering::Acquire)
                    && !self.is_stopped() =>
            {
                head()
            }
            SyncRule::Always | SyncRule::Eager(_) => self.synced(),
        };
        if reach.past_standbys { own } else { own.min(self.replicated.load(Ordering::Acquire)) }
    }

    pub fn synced(&self) -> u64 {
        self.synced.load(Ordering::Acquire)
    }

    pub fn set_synced(&self, offset: u64, position: Position) {
        self.synced.store(offset, Ordering::Release);
        if let Some(eager) = self.eager() {
            eager.is_epoch_synced.store(position >= eager.opening.start(), Ordering::Release);
        }
    }

    pub fn set_replicated(&self, offset: u64) {
        self.replicated.store(offset, Ordering::Release);
    }

    /// Notes that ops up to `seq` are about to leave unsynced. Returns whether they still may.
    ///
    /// This writes the mark and then reads the flag, and [`Self::stop`] does the opposite. So either
    /// the stop counts these ops as sent, or they stay here. Only the loop calls it.
    pub fn note_sending(&self, seq: Seq) -> bool {
        if let Some(eager) = self.eager()
            && eager.sent_seq.fetch_max(seq.0, Ordering::SeqCst) < seq.0
            && let Some(mark) = &eager.sent_mark
        {
            mark.store(seq);
        }
        !self.is_stopped.load(Ordering::SeqCst)
    }

    /// The furthest that unsynced ops can have gone to anybody.
    pub fn sent(&self) -> Position {
        let Some(eager) = self.eager() else { return Position::START };
        match Seq(eager.sent_seq.load(Ordering::SeqCst)) {
            seq if seq > eager.opening.parent.seq => Position { epoch: eager.opening.epoch, seq },
            _ => eager.opening.parent,
        }
    }

    /// Call once all that was sent is synced, and no more can be sent.
    pub fn remove_sent_mark(&self) {
        if let Some(mark) = self.eager().and_then(|eager| eager.sent_mark.as_ref()) {
            mark.remove();
        }
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    /// Lets no more unsynced ops leave.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
    }
}
