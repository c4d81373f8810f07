//! What an application does with a member: it appends and reads while it leads, and learns each op's fate.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::checker::{Checker, payload};
use crate::replica::{Fate, Leader, Replica};
use crate::sim::cluster::Coverage;
use crate::{AppendError, Seq, Until, WaitError};

type Confirmation = Pin<Box<dyn Future<Output = Result<Seq, WaitError>>>>;

pub struct Application {
    pub replica: Replica,
    leader: Option<Leader>,
    /// The ops of that leader that it has not heard the fate of.
    waiting: Vec<Appended>,
    /// A read that is under way, with the last op that anybody had been told of when it began.
    read: Option<(u64, Confirmation)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Appended {
    term: u32,
    seq: Seq,
    id: u64,
}

impl Appended {
    /// Asks a member what has become of it. Returns whether that knows.
    pub fn check_fate(
        self,
        replica: &Replica,
        checker: &mut Checker,
        coverage: &mut Coverage,
    ) -> bool {
        match replica.fate(self.term, self.seq) {
            Fate::Kept => checker.note_kept(self.seq.0, self.id),
            Fate::Dropped => {
                checker.note_dropped(self.seq.0, self.id);
                coverage.count("dropped op");
            }
            Fate::Undecided | Fate::Forgotten => return false,
        }
        true
    }
}

impl Application {
    pub fn new(replica: Replica) -> Self {
        Self { replica, leader: None, waiting: Vec::new(), read: None }
    }

    /// Returns the ops that it has appended.
    pub fn append(&mut self, count: usize, checker: &mut Checker) -> Vec<Appended> {
        if self.leader.is_none() {
            self.leader = self.replica.lead(Duration::ZERO).ok();
            self.waiting.clear();
        }
        let Some(leader) = &mut self.leader else { return Vec::new() };
        let ids = Vec::from_iter((0..count).map(|_| checker.new_id()));
        let payloads = Vec::from_iter(ids.iter().map(|&id| payload(id)));
        let outcome = match &payloads[..] {
            [one] => leader.append(one),
            several => leader.append_group(several),
        };
        match outcome {
            Ok(last) => {
                let (term, seqs) = (leader.term(), last.0 + 1 - count as u64..);
                let ops = Vec::from_iter(ids.into_iter().zip(seqs).map(|(id, seq)| Appended {
                    term,
                    seq: Seq(seq),
                    id,
                }));
                self.waiting.extend(&ops);
                return ops;
            }
            Err(AppendError::NotLeader(_) | AppendError::Stopped(_)) => self.leader = None,
            Err(AppendError::WouldBlock) => {}
            Err(error) => panic!("{error}"),
        }
        Vec::new()
    }

    pub fn describe(&self) -> String {
        let (log, problems) = (self.replica.log(), self.replica.status().problems);
        let (head, released, standing) = (log.head(), log.released(), log.standing());
        let consumers = log.log().read_registry(|registry| registry.describe(head.seq));
        let consumers =
            Vec::from_iter(consumers.iter().map(|it| (&it.name, it.progress.durable.seq.0)));
        format!("{head}, released {released}, {standing:?}, {consumers:?}, {problems:?}")
    }

    pub fn begin_read(&mut self, checker: &Checker) {
        if let (None, Ok(leader)) = (&self.read, self.replica.lead(Duration::ZERO)) {
            self.read =
                Some((checker.last_told(), Box::pin(async move { leader.confirm_async().await })));
        }
    }

    /// Tells the checker whatever it has heard since.
    pub fn listen(&mut self, checker: &mut Checker, coverage: &mut Coverage) {
        if let Some(leader) = &self.leader {
            self.waiting.retain(|op| {
                match leader.wait(op.seq, Until::Released, Duration::ZERO) {
                    Ok(()) => checker.note_kept(op.seq.0, op.id),
                    Err(WaitError::Dropped(_)) => checker.note_dropped(op.seq.0, op.id),
                    Err(_) => return true,
                }
                false
            });
        }
        if let Some((told, read)) = &mut self.read
            && let Poll::Ready(outcome) =
                read.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            assert!(
                outcome.as_ref().map_or(true, |seq| seq.0 >= *told),
                "a read has missed op {told}"
            );
            coverage.count(if outcome.is_ok() { "read" } else { "refused read" });
            self.read = None;
        }
    }
}
