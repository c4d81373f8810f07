//! The task behind a queue: it applies the outcomes that workers report, and leases jobs to them.
//!
//! Each step is one synced transaction. Its messages are sent only after the commit, so a worker
//! never learns of a lease or a confirmation that a crash could undo.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redb::Durability;

use super::message::{MAX_JOBS_PER_REPORT, Report, Span, ToWorker};
use super::queue_shared::QueueShared;
use super::transaction::Transaction;
use crate::base::time::{Now, earlier};
use crate::channel::Channel;
use crate::dispatch::codec::{decode, encode};
use crate::dispatch::sessions::{Session, SessionId, SessionTable};
use crate::status::queue::QueueProbe;
use crate::task::{Next, Task};
use crate::wire::micros;
use crate::{Fault, Node};

/// One step stops reading reports once it has read this many bytes.
const MAX_RECEIVED_BYTES_PER_STEP: usize = 4 << 20;
/// One step stops leasing jobs to a worker once it has this many bytes for it.
const MAX_DELIVERED_BYTES_PER_STEP: usize = 1 << 20;
/// Added to each message's size for those two limits, so that they also bound the number of messages.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
/// A worker's reports are ignored while this many bytes wait to be sent to it. Confirming them would
/// grow its send buffer without limit.
const IGNORE_WORKER_AT_BYTES: usize = 16 << 20;
/// The maximum number of jobs that are leased at one time.
const MAX_LEASES: u64 = 1 << 20;

type WorkerTable = SessionTable<WorkerSession>;

pub(super) struct Dispatcher {
    shared: Arc<QueueShared>,
    workers: WorkerTable,
    /// Reports are kept until a transaction that applies them has committed.
    pending_reports: Vec<(SessionId, Report)>,
    /// Whether a transaction with `pending_reports` has failed. It may have reached the disk anyway,
    /// so the confirmations of the retry are marked as such.
    is_retry: bool,
    /// The last worker that was sent jobs. The round-robin continues after it.
    last_served: SessionId,
    last_expiry_scan: Option<Instant>,
    /// Shows the queue to operators for as long as it runs.
    _probe: Arc<dyn QueueProbe>,
}

/// What the queue knows about one connected worker.
#[derive(Default)]
struct WorkerSession {
    is_hello_sent: bool,
    jobs_sent: u64,
    /// This and the fields below come from the worker's latest [`Report`].
    credit_limit: u64,
    receive_and_delete: bool,
    clock: Option<ClockReading>,
}

#[derive(Clone, Copy)]
struct ClockReading {
    worker_clock_us: u64,
    /// On the queue's side. The worker took the reading at some time before this.
    received_at: Instant,
}

impl WorkerSession {
    /// How many more jobs the worker accepts.
    fn credit(&self) -> u64 {
        self.credit_limit.saturating_sub(self.jobs_sent)
    }

    /// A lower bound on what the worker's clock will read at `time`.
    ///
    /// A slow message or a frozen process only makes the bound lower. So the worker always considers
    /// a lease expired no later than the queue does.
    fn clock_us_at(&self, time: Instant) -> u64 {
        let Some(reading) = self.clock else { return 0 };
        let elapsed = time.saturating_duration_since(reading.received_at);
        reading.worker_clock_us.saturating_add(micros(elapsed))
    }
}

fn can_take_jobs(worker: &Session<WorkerSession>) -> bool {
    worker.state.credit() > 0 && worker.unsent_bytes() == 0
}

/// A message that is held back until its transaction has committed.
struct Outgoing {
    worker_id: SessionId,
    message: Vec<u8>,
    job_count: u32,
}

/// A worker that is being given jobs in the current step.
struct Recipient<'a> {
    id: SessionId,
    worker: &'a WorkerSession,
    credit: u64,
    delivered_bytes: usize,
}

impl Dispatcher {
    pub fn new(shared: Arc<QueueShared>, channel: Channel, probe: Arc<dyn QueueProbe>) -> Self {
        Self {
            shared,
            workers: WorkerTable::new(channel),
            pending_reports: Vec::new(),
            is_retry: false,
            last_served: 0,
            last_expiry_scan: None,
            _probe: probe,
        }
    }

    /// Reads new reports into `pending_reports`, unless those have to be retried first.
    fn receive_reports(&mut self) {
        let mut received_bytes = 0;
        while !self.is_retry
            && received_bytes < MAX_RECEIVED_BYTES_PER_STEP
            && let Some((worker_id, message)) = self.workers.receive()
        {
            received_bytes += message.len() + MESSAGE_OVERHEAD_BYTES;
            if let Some((report, _)) = decode::<Report>(&message)
                && is_within_limit(&report)
                && let Some(session) = self.workers.sessions.get_mut(&worker_id)
                && session.unsent_bytes() < IGNORE_WORKER_AT_BYTES
            {
                let worker = &mut session.state;
                worker.credit_limit = report.credit_limit;
                worker.receive_and_delete = report.receive_and_delete;
                worker.clock = Some(ClockReading {
                    worker_clock_us: report.clock_us,
                    received_at: Now::read().instant,
                });
                self.pending_reports.push((worker_id, report));
            }
        }
        // Messages may be left in the channel, so ask for another step.
        if received_bytes >= MAX_RECEIVED_BYTES_PER_STEP || self.is_retry {
            self.shared.waker.wake_by_ref();
        }
        self.workers.refresh();
    }

    fn greet_new_workers(&mut self, store_id: u64) {
        for worker in self.workers.sessions.values_mut() {
            if !worker.state.is_hello_sent {
                worker.state.is_hello_sent = true;
                worker.send(encode(&ToWorker::Hello { store_id }, &[]));
            }
        }
    }

    /// When to look for expired leases next. A scan visits every lease, so scans are spaced by a
    /// sixteenth of the lease, or by a second if that is less.
    fn next_expiry_scan(&self, earliest_expiry: Option<Instant>) -> Option<Instant> {
        let expiry = earliest_expiry?;
        let interval = (self.shared.settings.lease / 16).min(Duration::from_secs(1));
        Some(self.last_expiry_scan.map_or(expiry, |last_scan| expiry.max(last_scan + interval)))
    }

    /// Applies the outcomes in each pending report, and prepares its confirmation.
    fn apply_reports(
        &self,
        tx: &mut Transaction<'_>,
        outgoing: &mut Vec<Outgoing>,
    ) -> Result<(), Fault> {
        let settings = &self.shared.settings;
        for &(worker_id, ref report) in &self.pending_reports {
            let mut refused = Vec::new();
            for (position, (span, outcome)) in (0..).zip(&report.outcomes) {
                let indexes = tx.apply_outcome(*span, outcome, settings)?;
                refused.extend(indexes.into_iter().map(|index| (position, index)));
            }
            let worker = self.workers.sessions.get(&worker_id);
            let expires_us =
                worker.map_or(0, |worker| worker.state.clock_us_at(tx.now() + settings.lease));
            let confirm = ToWorker::Confirm { refused, expires_us, is_retry: self.is_retry };
            outgoing.push(Outgoing { worker_id, message: encode(&confirm, &[]), job_count: 0 });
        }
        Ok(())
    }

    /// Leases due jobs to the workers that have credit, round-robin.
    fn lease_jobs(
        &self,
        tx: &mut Transaction<'_>,
        outgoing: &mut Vec<Outgoing>,
    ) -> Result<(), Fault> {
        let lease = self.shared.settings.lease;
        let sessions = &self.workers.sessions;
        let mut recipients: Vec<_> = sessions
            .range(self.last_served + 1..)
            .chain(sessions.range(..=self.last_served))
            .filter(|(_, session)| can_take_jobs(session))
            .map(|(&id, session)| Recipient {
                id,
                worker: &session.state,
                credit: session.state.credit(),
                delivered_bytes: 0,
            })
            .collect();
        // Caps each turn, so that a worker with a large prefetch does not take all of a short backlog.
        let fair_share = tx.tally().waiting.div_ceil(recipients.len().max(1) as u64).max(1);

        while !recipients.is_empty() {
            for recipient in &mut recipients {
                let free_leases = MAX_LEASES.saturating_sub(tx.tally().leased);
                let max_count = fair_share.min(recipient.credit).min(free_leases) as u32;
                let expires_us = recipient.worker.clock_us_at(tx.now() + lease);
                let worker_lease = (!recipient.worker.receive_and_delete).then_some(lease);
                let deliver = |span: Span, header, entries: &[u8]| {
                    recipient.credit -= u64::from(span.count);
                    recipient.delivered_bytes += entries.len() + MESSAGE_OVERHEAD_BYTES;
                    let jobs = ToWorker::Jobs { span, header, expires_us, lease_us: micros(lease) };
                    outgoing.push(Outgoing {
                        worker_id: recipient.id,
                        message: encode(&jobs, entries),
                        job_count: span.count,
                    });
                };
                if max_count == 0 || !tx.dequeue(max_count, worker_lease, deliver)? {
                    return Ok(());
                }
            }
            recipients.retain(|recipient| {
                recipient.credit > 0 && recipient.delivered_bytes < MAX_DELIVERED_BYTES_PER_STEP
            });
        }
        Ok(())
    }

    fn send_all(&mut self, outgoing: Vec<Outgoing>) {
        for Outgoing { worker_id, message, job_count } in outgoing {
            let Some(worker) = self.workers.sessions.get_mut(&worker_id) else { continue };
            worker.send(message);
            worker.state.jobs_sent += u64::from(job_count);
            if job_count > 0 {
                self.last_served = worker_id;
            }
        }
    }
}

/// Checks [`MAX_JOBS_PER_REPORT`]. An empty span counts as one job, to bound the number of outcomes.
fn is_within_limit(report: &Report) -> bool {
    let jobs: u64 = report.outcomes.iter().map(|(span, _)| u64::from(span.count.max(1))).sum();
    jobs <= MAX_JOBS_PER_REPORT.into()
}

impl Task for Dispatcher {
    fn step(&mut self, _: &Node, _: Instant) -> Result<Next, Fault> {
        let shared = self.shared.clone();
        let mut store = shared.store.lock();
        if store.is_closed() {
            return Ok(Next::Over);
        }
        self.receive_reports();
        let open = store.ensure_open()?;
        let now = Now::read().instant;
        self.greet_new_workers(open.state.id);

        let expiry_scan_at = self.next_expiry_scan(open.leases.earliest_expiry);
        let can_lease = open.state.tally.leased < MAX_LEASES
            && self.workers.sessions.values().any(can_take_jobs);
        let next_work_at = earlier(expiry_scan_at, open.earliest_due().filter(|_| can_lease));
        if self.pending_reports.is_empty() && next_work_at.is_none_or(|at| now < at) {
            return Ok(next_work_at.into());
        }

        let is_scan_due = expiry_scan_at.is_some_and(|at| now >= at);
        let mut outgoing = Vec::new();
        let committed = store.write(Durability::Immediate, |tx| {
            // Outcomes go before expiry. One that arrives just after its lease ran out can still be
            // accepted, because no other worker has been given the job yet.
            self.apply_reports(tx, &mut outgoing)?;
            if is_scan_due {
                tx.expire_leases(&shared.settings)?;
            }
            self.lease_jobs(tx, &mut outgoing)
        });
        self.is_retry = committed.is_err() && !self.pending_reports.is_empty();
        committed?;

        self.pending_reports.clear();
        if is_scan_due {
            self.last_expiry_scan = Some(now);
        }
        self.send_all(outgoing);
        // This also wakes this task, and that next step works out how long it can sleep.
        shared.after_commit(store);
        Ok(Next::Woken)
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.shared.stop_consumer();
    }
}
