//! What a member does while it leads: it goes on with the load, and times each release.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oncewire::replica::{Leader, Replica};
use oncewire::{AppendError, Draft, Node, Seq, Until, WaitError};
use parking_lot::Mutex;

use super::orders::{PRODUCER, Progress};
use crate::load::pace::{BYTES_PER_POLL, BYTES_PER_TIMING, Next, Pace};
use crate::load::payload::{END, Payloads, wall_ns};
use crate::load::plan::Plan;
use crate::load::station::Post;
use crate::load::tally::Checker;
use crate::signals::TICK;

/// What the threads of one member share.
pub struct Shared {
    pub plan: Plan,
    pub payloads: Arc<Payloads>,
    pub checker: Mutex<Checker>,
    pub progress: Mutex<Progress>,
    pub replica: OnceLock<Replica>,
    pub start_ns: OnceLock<u64>,
    /// The member that has gone for good.
    pub gone: OnceLock<String>,
}

impl Shared {
    /// Keeps no more ops for that member's consumer.
    pub fn forget_gone(&self, node: &Node) {
        self.gone.get().inspect(|member| _ = node.forget(PRODUCER, &format!("judge@{member}")));
    }
}

pub struct Appender<'a> {
    shared: &'a Shared,
    post: &'a mut Post,
    leader: Leader,
    /// How many payloads the set has been given.
    index: u64,
    /// The payloads of the last append, and the index of their first.
    scratch: Vec<u8>,
    filled: Option<u64>,
    /// The timed ops that are not released yet, and when each was due.
    timed: VecDeque<(Seq, u64)>,
}

impl<'a> Appender<'a> {
    /// Leads whenever it may, until the load is over.
    pub fn run(shared: &'a Shared, post: &'a mut Post) -> anyhow::Result<()> {
        let Plan { inline, group, size, .. } = shared.plan;
        while !shared.checker.lock().is_over() {
            let (Some(replica), Some(&start_ns)) = (shared.replica.get(), shared.start_ns.get())
            else {
                post.idle(TICK / 50)?;
                continue;
            };
            let mut leader = match replica.lead(if inline { Duration::ZERO } else { TICK }) {
                Ok(leader) => leader,
                Err(error @ (WaitError::Stopped(_) | WaitError::Halted(_))) => {
                    return Err(error.into());
                }
                Err(_) => {
                    post.idle(if inline { TICK } else { Duration::ZERO })?;
                    continue;
                }
            };
            leader.set_timeout(Some(TICK));
            // The old leader's last words may have registered it again.
            shared.forget_gone(&post.node);
            // The judge has caught up, so it knows where the last leader left off.
            let index = shared.checker.lock().tally.ops;
            shared.progress.lock().inherited = Some(index);
            let (scratch, timed) = (vec![0; (group * size) as usize], VecDeque::new());
            match (Appender { shared, post, leader, index, scratch, filled: None, timed })
                .stream(start_ns)
            {
                Err(error) if is_end_of_term(&error) => {}
                outcome => return outcome,
            }
        }
        Ok(())
    }

    fn stream(mut self, start_ns: u64) -> anyhow::Result<()> {
        let Plan { group, size, rate, ping, duration, .. } = self.shared.plan;
        let append_len = 16 + group * (size + 4);
        let untimed = if ping || rate.is_some() { 0 } else { BYTES_PER_TIMING / append_len };
        let (pace, mut unpolled) =
            (Pace::since(start_ns, duration, rate.map(|rate| rate as f64)), 0);
        loop {
            let due_ns = match pace.next(self.index) {
                Next::Due(due_ns) => due_ns,
                Next::Wait(time) => {
                    self.await_release(time)?;
                    continue;
                }
                Next::Over => break,
            };
            let seq = self.append()?;
            self.timed.push_back((seq, due_ns));
            (0..untimed).try_for_each(|_| self.append().map(drop))?;
            unpolled += (1 + untimed) * append_len;
            if ping {
                self.await_all()?;
            } else if unpolled >= BYTES_PER_POLL {
                unpolled = 0;
                self.await_release(Duration::ZERO)?;
            }
        }
        self.await_all()?;
        let (leader, count) = (&mut self.leader, self.index.to_le_bytes());
        self.post.insist(|| leader.append(Draft::new("").headers(&[(END, &count)]))).map(drop)
    }

    #[inline]
    fn append(&mut self) -> anyhow::Result<Seq> {
        let Self { shared, post, leader, index, scratch, filled, .. } = self;
        let (size, group) = (shared.payloads.size, shared.plan.group as usize);
        shared.payloads.refill(filled.replace(*index), *index, scratch);
        *index += group as u64;
        if group == 1 {
            post.insist(|| leader.append(&*scratch))
        } else {
            post.insist(|| {
                leader.append_group((0..group).map(|nth| &scratch[nth * size..][..size]))
            })
        }
    }

    fn await_all(&mut self) -> anyhow::Result<()> {
        while !self.timed.is_empty() {
            self.await_release(TICK)?;
        }
        Ok(())
    }

    /// Passes up to so much time, until an op is released.
    fn await_release(&mut self, time: Duration) -> anyhow::Result<()> {
        // A driven node gets its work done in `idle`, and any other while the leader waits.
        let is_idle = self.shared.plan.inline || self.timed.is_empty();
        self.post.idle(if is_idle { time } else { Duration::ZERO })?;
        let mut time = if is_idle { Duration::ZERO } else { time };
        while let Some(&(seq, due_ns)) = self.timed.front() {
            match self.leader.wait(seq, Until::Released, std::mem::take(&mut time)) {
                Err(WaitError::TimedOut) => break,
                outcome => outcome?,
            }
            let nanos = wall_ns().saturating_sub(due_ns);
            self.shared.checker.lock().record_latency(nanos);
            self.shared.progress.lock().released = seq.0;
            self.timed.pop_front();
        }
        Ok(())
    }
}

fn is_end_of_term(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(AppendError::NotLeader(_)))
        || matches!(error.downcast_ref(), Some(WaitError::NotLeader(_) | WaitError::Dropped(_)))
}
