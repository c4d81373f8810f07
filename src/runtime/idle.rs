//! Whether a loop that has no work sleeps, or keeps looking.

use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crate::base::time::Now;

/// What a node's loop does when it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Keep looking for up to 50 µs if that has lately found work, and otherwise sleep at once.
    ///
    /// That is about what a sleep and a waking cost, so a quiet node pays next to nothing for it.
    #[default]
    Adaptive,
    /// Sleep until there is some.
    Block,
    /// Keep looking for this long, then sleep. Other threads may have the core between two looks.
    SpinThenBlock(Duration),
    /// Never sleep or give way. This needs a core to spare, or it makes latency worse.
    Spin,
}

const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);
/// Reading the clocks takes longer than a look at shared memory.
const LOOKS_PER_CLOCK_READING: u32 = 8;
/// A spin that finds work pays for this many that do not, up to a limit.
const REWARD: u32 = 3;
const MAX_CREDIT: u32 = 16;
/// With no credit, one spin in so many sleeps finds out whether things have changed.
const SLEEPS_PER_PROBE: u32 = 63;
/// A thread that gives way to a busy one waits out that one's whole turn, which a sleeper that is
/// woken does not. After so long a wait there is no spinning for so many times as long.
const LONG_YIELD: Duration = Duration::from_micros(500);
const PENALTY: u32 = 200;
const MAX_PENALTY: Duration = Duration::from_secs(2);
/// A long wait after this many short ones is put down to chance, such as a pause of a virtual machine.
const CALM_YIELDS: u32 = 256;

pub(super) struct Idler {
    idle: Idle,
    /// How many more adaptive spins may find nothing.
    credit: u32,
    sleeps: u32,
    short_yields: u32,
    barred_until: Option<Instant>,
}

impl Idler {
    pub fn new(idle: Idle) -> Self {
        Self { idle, credit: 0, sleeps: 0, short_yields: 0, barred_until: None }
    }

    /// Calls `look` until that finds work or the deadline comes, and returns about when that was.
    /// `None` means that it is time to sleep.
    pub fn spin(
        &mut self,
        deadline: Option<Instant>,
        mut look: impl FnMut(Now) -> io::Result<bool>,
    ) -> io::Result<Option<Now>> {
        let looks = match self.idle {
            Idle::Block => return Ok(None),
            Idle::Spin => LOOKS_PER_CLOCK_READING,
            Idle::Adaptive | Idle::SpinThenBlock(_) => 1,
        };
        let mut now = Now::read();
        let (began, mut has_looked) = (now.instant, false);
        while self.decide(began, now.instant) {
            // A look follows each yield, however long that was, as the other thread may have brought work.
            if mem::replace(&mut has_looked, true) {
                if self.idle != Idle::Spin {
                    thread::yield_now();
                }
                let before = mem::replace(&mut now, Now::read());
                self.note_yield(before.instant, now.instant);
            }
            for _ in 0..looks {
                if look(now)? {
                    self.note_work();
                    return Ok(Some(now));
                }
            }
            if deadline.is_some_and(|deadline| now.instant >= deadline) {
                return Ok(Some(now));
            }
        }
        Ok(None)
    }

    fn note_work(&mut self) {
        self.credit = (self.credit + REWARD).min(MAX_CREDIT);
    }

    fn note_yield(&mut self, before: Instant, now: Instant) {
        if now - before < LONG_YIELD {
            self.short_yields = self.short_yields.saturating_add(1);
        } else if mem::take(&mut self.short_yields) < CALM_YIELDS {
            self.barred_until = Some(now + ((now - before) * PENALTY).min(MAX_PENALTY));
        }
    }

    fn decide(&mut self, began: Instant, now: Instant) -> bool {
        match self.idle {
            Idle::Block => false,
            Idle::SpinThenBlock(limit) => now - began < limit,
            Idle::Spin => true,
            Idle::Adaptive if self.barred_until.is_some_and(|until| now < until) => false,
            Idle::Adaptive if self.credit > 0 && now - began < ADAPTIVE_SPIN => true,
            Idle::Adaptive => {
                self.sleeps = (self.sleeps + 1) % SLEEPS_PER_PROBE;
                self.credit = self.credit.saturating_sub(1).max(u32::from(self.sleeps == 0));
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time that an adaptive loop spins, and of the work that it is awake for, if work comes so often.
    fn shares(idler: &mut Idler, now: &mut Instant, gap: Duration) -> [f64; 2] {
        const LOOK: Duration = Duration::from_micros(1);
        let (mut looks, mut awake) = (0, 0);
        for _ in 0..1000 {
            let (began, due) = (*now, *now + gap);
            while *now < due && idler.decide(began, *now) {
                (*now, looks) = (*now + LOOK, looks + 1);
            }
            if *now == due {
                idler.note_work();
                awake += 1;
            }
            *now = due;
        }
        [(LOOK * looks).div_duration_f64(gap * 1000), f64::from(awake) / 1000.0]
    }

    #[test]
    fn an_adaptive_loop_spins_only_while_work_comes_soon() {
        let (mut idler, mut now) = (Idler::new(Idle::Adaptive), Instant::now());
        for _ in 0..2 {
            assert!(shares(&mut idler, &mut now, Duration::from_micros(30))[1] > 0.9);
            assert!(shares(&mut idler, &mut now, Duration::from_micros(100))[0] < 0.02);
        }
    }

    #[test]
    fn an_adaptive_loop_that_keeps_losing_its_core_sleeps_for_a_while() {
        let (mut idler, mut now) = (Idler::new(Idle::Adaptive), Instant::now());
        let gap = Duration::from_micros(30);
        (0..CALM_YIELDS).for_each(|_| idler.note_yield(now, now));
        idler.note_yield(now, now + Duration::from_millis(3));
        assert!(shares(&mut idler, &mut now, gap)[1] > 0.9);
        idler.note_yield(now, now + Duration::from_millis(3));
        assert_eq!(shares(&mut idler, &mut now, gap), [0.0, 0.0]);
        now += MAX_PENALTY;
        assert!(shares(&mut idler, &mut now, gap)[1] > 0.9);
    }
}
