//! Wakes a thread, but only if it is parked.
//!
//! A ringer publishes its work and then reads the flag; the sleeper sets the flag and then looks
//! for work. With a full fence between the two steps on each side, at least one of them sees the
//! other, so no wake-up is lost and a busy thread costs its ringers no system call.
//!
//! That fence would be half the cost of a small append. So a [`FrequentRinger`] that has long found
//! nobody parked *mutes* the bell, and stops ringing. The next sleeper unmutes it, and then forces a fence
//! on the ringer. Either the ringer's work is visible by then, or the ringer finds the bell unmuted.

use crossbeam_utils::CachePadded;

use crate::base::sync::{
    Arc, AtomicBool, AtomicU64, Mutex, Ordering, fence, has_heavy_fence, heavy_fence, light_fence,
};

/// The values of [`Flags::muting`].
const UNMUTED: u64 = 0;
const MUTED: u64 = 1;
const UNMUTING: u64 = 2;

pub(crate) struct Doorbell {
    flags: CachePadded<Flags>,
    /// Held from [`UNMUTING`] to [`UNMUTED`], since two threads may arm one bell.
    unmuting: Mutex<()>,
    wake: Box<dyn Fn() + Send + Sync>,
}

struct Flags {
    parked: AtomicBool,
    muting: AtomicU64,
}

impl Doorbell {
    /// `wake` must end the sleeper's next sleep if it comes before that sleep.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let flags = Flags { parked: AtomicBool::new(false), muting: AtomicU64::new(UNMUTED) };
        Self { flags: CachePadded::new(flags), unmuting: Mutex::new(()), wake: Box::new(wake) }
    }

    /// Call after publishing work. Returns whether anybody was parked.
    #[inline]
    pub fn ring(&self) -> bool {
        fence(Ordering::SeqCst);
        let parked = &self.flags.parked;
        let was_parked = parked.load(Ordering::Relaxed) && parked.swap(false, Ordering::Relaxed);
        if was_parked {
            (self.wake)();
        }
        was_parked
    }

    /// Has the next ring wake the sleeper, who must look for work once more after this.
    pub fn arm(&self) {
        self.flags.parked.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if self.flags.muting.load(Ordering::Acquire) != UNMUTED {
            self.unmute();
        }
    }

    #[cold]
    fn unmute(&self) {
        let _unmuting = self.unmuting.lock();
        self.flags.muting.store(UNMUTING, Ordering::Relaxed);
        heavy_fence();
        self.flags.muting.store(UNMUTED, Ordering::Release);
    }

    /// Calls `look_then_sleep`, which must look for work once more, and sleep only if it finds none.
    pub fn park<T>(&self, look_then_sleep: impl FnOnce() -> T) -> T {
        self.arm();
        let result = look_then_sleep();
        self.disarm();
        result
    }

    /// Spares ringers the wake-up, now that the sleeper is awake.
    pub fn disarm(&self) {
        self.flags.parked.store(false, Ordering::Relaxed);
    }
}

/// Rings a bell for a thread that may do so millions of times a second.
pub(crate) struct FrequentRinger {
    bell: Arc<Doorbell>,
    /// The rings in a row that have found nobody parked, and how many of those mute the bell.
    unheard: u64,
    mute_after: u64,
}

impl FrequentRinger {
    pub fn new(bell: Arc<Doorbell>, mute_after: u64) -> Self {
        let mute_after = if has_heavy_fence() { mute_after } else { u64::MAX };
        Self { bell, unheard: 0, mute_after }
    }

    /// Call after publishing work.
    #[inline(always)]
    pub fn ring(&mut self) {
        light_fence();
        if self.bell.flags.muting.load(Ordering::Relaxed) != MUTED {
            self.ring_aloud();
        }
    }

    /// It mutes before it rings, so that a sleeper who has not seen the muting is woken.
    fn ring_aloud(&mut self) {
        if self.unheard >= self.mute_after {
            let muting = &self.bell.flags.muting;
            let _ = muting.compare_exchange(UNMUTED, MUTED, Ordering::Relaxed, Ordering::Relaxed);
            self.unheard = 0;
        }
        self.unheard = if self.bell.ring() { 0 } else { self.unheard + 1 };
    }
}
