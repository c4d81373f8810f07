//! What a member's handles, its arbiter's job and the loop share.

use std::collections::BTreeSet;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::deadline::Deadline;
use crate::base::notifier::Notifier;
use crate::consume::Consumer;
use crate::context::{Command, Context};
use crate::error::WaitError;
use crate::log::{LogState, MemberLog, NotLeader};
use crate::proto::{ArbiterCall, ArbiterReply, Handover, ReplicaPort, ReplicaStatus, Requests};
use crate::transport::Address;
use crate::wire::{Name, Seq, SetRecord};

pub(super) struct Shared {
    pub node: Name,
    pub log: Arc<MemberLog>,
    pub context: Arc<Context>,
    writers_digest: u64,
    requests: Mutex<Requests>,
    has_requests: AtomicBool,
    /// The number of the latest request for a handover. It is used only while `requests` is locked.
    latest_handover: AtomicU64,
    asked_round: AtomicU64,
    call: Mutex<Option<ArbiterCall>>,
    /// They wake the jobs that call the arbiter and that run the intake.
    pub arbiter_job: Arc<Notifier>,
    pub writers_job: Arc<Notifier>,
    /// The term in which it is the active leader, or 0.
    led_term: AtomicU32,
    /// The consumer that takes in the writers, with its term. It outlasts a handover that fails, as the term does.
    pub intake: Mutex<Option<(u32, Consumer)>>,
    dialled: Mutex<BTreeSet<Address>>,
    status: Mutex<ReplicaStatus>,
}

/// How a member's jobs and its node's status reach it, without keeping its ring open.
pub(super) struct SharedRef(Mutex<Weak<Shared>>);

impl SharedRef {
    pub fn new(shared: &Arc<Shared>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Arc::downgrade(shared))))
    }

    /// Returns `None` if the member has gone.
    pub fn with<T>(&self, visit: impl FnOnce(&Shared) -> T) -> Option<T> {
        let weak = self.0.lock();
        weak.upgrade().map(|shared| visit(&shared))
    }

    /// Once this returns, no visit is under way, and none begins.
    pub fn detach(&self) {
        *self.0.lock() = Weak::new();
    }
}

impl Shared {
    pub fn new(
        node: Name,
        log: Arc<MemberLog>,
        context: Arc<Context>,
        writers_digest: u64,
    ) -> Self {
        Self {
            status: Mutex::new(ReplicaStatus {
                leader: None,
                survives_loss: false,
                ..ReplicaStatus::of(log.log().producer(), &log.stored_record())
            }),
            writers_digest,
            node,
            log,
            context,
            requests: Mutex::default(),
            has_requests: AtomicBool::new(false),
            latest_handover: AtomicU64::new(0),
            asked_round: AtomicU64::new(0),
            call: Mutex::new(None),
            arbiter_job: Notifier::new(),
            writers_job: Notifier::new(),
            led_term: AtomicU32::new(0),
            intake: Mutex::new(None),
            dialled: Mutex::default(),
        }
    }

    pub fn status(&self) -> ReplicaStatus {
        self.status.lock().clone()
    }

    /// The error for a caller who takes this member for the leader.
    pub fn not_leader(&self, state: &LogState) -> NotLeader {
        let leader = state.member().stored.record.leader.as_ref();
        NotLeader { leader: leader.filter(|&leader| *leader != self.node).map(Name::to_string) }
    }

    pub fn led_term(&self) -> Option<u32> {
        Some(self.led_term.load(Ordering::Acquire)).filter(|&term| term > 0)
    }

    fn request<T>(&self, change: impl FnOnce(&mut Requests) -> T) -> T {
        let outcome = change(&mut self.requests.lock());
        self.has_requests.store(true, Ordering::Release);
        self.log.log().notifier().notify();
        outcome
    }

    pub fn take_call(&self) -> Option<ArbiterCall> {
        self.call.lock().take()
    }

    pub fn give_reply(&self, reply: ArbiterReply) {
        self.request(|requests| requests.reply = Some(reply));
    }

    /// Replaces any earlier request for a handover, and returns the number of this one.
    pub fn ask_handover(&self, handover: Handover) -> u64 {
        self.request(|requests| {
            requests.handover = Some(handover);
            self.latest_handover.fetch_add(1, Ordering::Relaxed) + 1
        })
    }

    /// Does nothing if a later request has replaced that one.
    pub fn withdraw_handover(&self, number: u64) {
        self.request(|requests| {
            requests.handover.take_if(|_| self.latest_handover.load(Ordering::Relaxed) == number);
        });
    }

    /// Has the standbys asked to confirm the term, and returns the round in which they will have.
    pub fn ask_round(&self) -> u64 {
        let round = self.asked_round.fetch_add(1, Ordering::AcqRel) + 1;
        self.log.log().notifier().notify();
        round
    }

    /// Waits until `check` has an outcome, or the ring has stopped.
    pub fn wait<T>(
        &self,
        deadline: Deadline,
        check: impl Fn(&LogState) -> Option<Result<T, WaitError>>,
    ) -> Result<T, WaitError> {
        let log = self.log.log();
        let mut state = log.lock();
        loop {
            if let Some(outcome) = check_or_stop(&state, &check) {
                return outcome;
            }
            deadline.wait(&log.changed().threads, &mut state)?;
        }
    }

    /// Returns the term in which it leads, and the last op from before that.
    pub fn await_leadership(&self, deadline: Deadline) -> Result<(u32, Seq), WaitError> {
        let log = self.log.log();
        let mut state = log.lock();
        loop {
            if let Some(outcome) = check_or_stop(&state, |state| state.member().leadership.map(Ok))
            {
                return outcome;
            }
            deadline.wait(&log.leadership_changed().threads, &mut state)?;
        }
    }

    /// As [`Self::wait`], as a future.
    pub async fn until<T>(
        &self,
        check: impl Fn(&LogState) -> Option<Result<T, WaitError>>,
    ) -> Result<T, WaitError> {
        self.log.log().changed().retry(|| self.wait(Deadline::after(Duration::ZERO), &check)).await
    }
}

fn check_or_stop<T>(
    state: &LogState,
    check: impl Fn(&LogState) -> Option<Result<T, WaitError>>,
) -> Option<Result<T, WaitError>> {
    check(state).or_else(|| Some(Err(state.stopped.clone()?.into())))
}

impl ReplicaPort for Shared {
    fn take_requests(&self) -> Option<Requests> {
        if !self.has_requests.load(Ordering::Acquire) {
            return None;
        }
        self.has_requests.swap(false, Ordering::AcqRel);
        let mut requests = self.requests.lock();
        Some(Requests { reply: requests.reply.take(), handover: requests.handover.clone() })
    }

    fn writers_digest(&self) -> u64 {
        self.writers_digest
    }

    fn asked_round(&self) -> u64 {
        self.asked_round.load(Ordering::Acquire)
    }

    fn call_arbiter(&self, call: ArbiterCall) {
        *self.call.lock() = Some(call);
        self.arbiter_job.notify();
    }

    fn dial_members(&self, record: &SetRecord) {
        let others = record.members.iter().filter(|member| member.name != self.node);
        let new =
            BTreeSet::from_iter(others.filter_map(|member| Address::parse(&member.address).ok()));
        let old = mem::replace(&mut *self.dialled.lock(), new.clone());
        let ended = old.difference(&new).cloned().map(Command::Disconnect);
        let begun = new.difference(&old).cloned().map(Command::Connect);
        ended.chain(begun).for_each(|command| _ = self.context.post(command));
    }

    fn set_led_term(&self, term: Option<u32>) {
        let term = term.unwrap_or(0);
        if self.led_term.swap(term, Ordering::AcqRel) != term {
            self.writers_job.notify();
        }
    }

    fn publish(&self, status: ReplicaStatus) {
        *self.status.lock() = status;
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.intake.get_mut().iter().for_each(|(_, intake)| intake.ask_to_close());
        self.arbiter_job.notify();
        self.writers_job.notify();
    }
}
