//! What a worker holds: the jobs that it has been sent, and its word on those that it has had.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::entry::{Head, split};
use super::message::{MAX_REPORTED, Report, Span, ToWorker, Verdict};
use crate::base::time::earlier;
use crate::channel::Channel;
use crate::dispatch::parties::Parties;
use crate::dispatch::{decode, duration, encode};
use crate::task::Next;
use crate::wire::micros;

/// How long outcomes that nobody waits for may gather.
const REPORT_LAG: Duration = Duration::from_millis(2);
/// A queue reckons leases from the last reading of this clock, so that must not drift for long.
const CLOCK_LAG: Duration = Duration::from_secs(5);

pub(super) struct Bench {
    queues: Parties<Session>,
    /// By rank, and then in the order in which they came.
    parcels: BTreeMap<(u8, u64), Parcel>,
    arrivals: u64,
    /// By the id of the queue's store, which outlasts its links.
    accounts: BTreeMap<u64, Account>,
    prefetch: u32,
    deletes: bool,
    /// When the worker's clock read zero.
    born: Instant,
    /// The calls that wait for a job, and whether the last went away without one.
    pub waiters: u32,
    is_wanting: bool,
    /// A worker that lets its jobs go stale is sent no more until it asks again.
    is_asking: bool,
    /// The jobs handed out since the last reports, and those that have not been settled.
    taken: u32,
    running: u64,
    is_urgent: bool,
    has_outcomes: bool,
    report_at: Option<Instant>,
    /// No parcel is stale before this.
    first_stale: Option<Instant>,
    /// Whether anything has come that a thread may be waiting for.
    has_news: bool,
    pub is_draining: bool,
    pub is_closed: bool,
}

#[derive(Default)]
struct Session {
    store: Option<u64>,
    received: u64,
    /// The limit in the last report, and the highest in any.
    limit: u64,
    highest: u64,
    unanswered: VecDeque<Vec<Outcome>>,
    reported_at: Option<Instant>,
}

#[derive(Default)]
struct Account {
    buffered: u32,
    unsent: VecDeque<Outcome>,
}

/// What the jobs of one message share.
pub(super) struct Grant {
    pub store: u64,
    pub chunk: u64,
    pub head: Head,
    /// `None` if they were deleted as they were sent.
    pub until: Option<Instant>,
}

struct Parcel {
    grant: Arc<Grant>,
    places: std::ops::Range<u32>,
    entries: Bytes,
    /// With half of the lease gone, another worker had better have them.
    stale_at: Option<Instant>,
}

struct Outcome {
    span: Span,
    verdict: Verdict,
    is_repeat: bool,
    answer: Arc<OnceLock<Answer>>,
}

pub(super) struct Answer {
    pub refused: Vec<u32>,
    pub is_repeat: bool,
    pub until: Instant,
}

impl Bench {
    pub fn set_prefetch(&mut self, jobs: u32) {
        self.prefetch = jobs;
    }

    pub fn new(channel: Channel, prefetch: u32, deletes: bool, born: Instant) -> Self {
        let (parcels, arrivals, accounts, waiters, is_wanting, is_asking, taken, running) =
            Default::default();
        let (is_urgent, has_outcomes, report_at, first_stale, has_news, is_draining, is_closed) =
            Default::default();
        Self {
            queues: Parties::new(channel),
            parcels,
            arrivals,
            accounts,
            prefetch,
            deletes,
            born,
            waiters,
            is_wanting,
            is_asking,
            taken,
            running,
            is_urgent,
            has_outcomes,
            report_at,
            first_stale,
            has_news,
            is_draining,
            is_closed,
        }
    }

    pub fn queues(&self) -> Vec<String> {
        self.queues.open.values().map(|queue| queue.name().into()).collect()
    }

    /// Has the next step report at once. Returns whether that step has to be asked for.
    pub fn hurry(&mut self) -> bool {
        !mem::replace(&mut self.is_urgent, true)
    }

    pub fn take_news(&mut self) -> bool {
        mem::take(&mut self.has_news) || self.is_draining
    }

    pub fn begin_drain(&mut self) {
        (self.is_draining, self.is_urgent) = (true, true);
        self.release(|_| true);
    }

    /// Whether so many jobs have been taken, or are wanted, that the queues should hear of it.
    pub fn is_short(&self) -> bool {
        self.is_wanting || self.taken >= self.prefetch.div_ceil(2)
    }

    /// The most urgent job, with its place.
    #[inline]
    pub fn take(&mut self, now: Instant) -> Option<(Arc<Grant>, u32, Bytes)> {
        self.release_stale(now);
        (self.is_asking, self.is_wanting) = (true, self.parcels.is_empty());
        let mut first = self.parcels.first_entry()?;
        let parcel = first.get_mut();
        let len = split(&mut &*parcel.entries, 1).0.len();
        let job = (parcel.grant.clone(), parcel.places.next()?, parcel.entries.split_to(len));
        if parcel.places.is_empty() {
            first.remove();
        }
        self.accounts.entry(job.0.store).or_default().buffered -= 1;
        (self.taken, self.running) = (self.taken.saturating_add(1), self.running + 1);
        Some(job)
    }

    /// Notes the worker's word on a job. Returns where the answer will be, and whether a step is needed.
    #[inline]
    pub fn settle(
        &mut self,
        grant: &Grant,
        place: u32,
        verdict: Verdict,
    ) -> (Arc<OnceLock<Answer>>, bool) {
        self.running -= u64::from(verdict != Verdict::Renew);
        if grant.until.is_none() {
            return (
                Arc::new(Answer { refused: Vec::new(), is_repeat: false, until: self.born }.into()),
                self.is_draining,
            );
        }
        let answer =
            self.note(grant.store, Span { chunk: grant.chunk, first: place, count: 1 }, verdict);
        (answer, !mem::replace(&mut self.has_outcomes, true))
    }

    #[inline]
    fn note(&mut self, store: u64, span: Span, verdict: Verdict) -> Arc<OnceLock<Answer>> {
        let unsent = &mut self.accounts.entry(store).or_default().unsent;
        match unsent.back_mut() {
            Some(last)
                if verdict == (Verdict::Complete { result: None })
                    && last.verdict == verdict
                    && !last.is_repeat
                    && (last.span.chunk, last.span.places().end) == (span.chunk, span.first) =>
            {
                last.span.count += span.count
            }
            _ => unsent.push_back(Outcome {
                span,
                verdict,
                is_repeat: false,
                answer: Arc::default(),
            }),
        }
        unsent.back().expect("it has just been added").answer.clone()
    }

    #[inline]
    fn release_stale(&mut self, now: Instant) {
        if self.first_stale.is_some_and(|at| now >= at) {
            if self.release(|stale_at| now >= stale_at) && self.waiters == 0 {
                (self.is_asking, self.is_wanting) = (false, false);
            }
            self.first_stale = self.parcels.values().filter_map(|parcel| parcel.stale_at).min();
        }
    }

    /// Returns whether there were any such jobs.
    fn release(&mut self, is_due: impl Fn(Instant) -> bool) -> bool {
        let due = Vec::from_iter(
            self.parcels.extract_if(.., |_, parcel| parcel.stale_at.is_some_and(&is_due)),
        );
        for (_, Parcel { grant, places, .. }) in &due {
            self.accounts.entry(grant.store).or_default().buffered -= places.len() as u32;
            self.note(grant.store, Span::of(grant.chunk, places.clone()), Verdict::Release);
            self.is_urgent = true;
        }
        !due.is_empty()
    }

    pub fn step(&mut self, now: Instant) -> Next {
        if self.is_closed {
            return Next::Over;
        }
        while let Some((id, message)) = self.queues.receive() {
            self.hear(id, message.into());
            self.has_news = true;
        }
        for (_, gone) in self.queues.refresh() {
            let unsent =
                &mut self.accounts.entry(gone.state.store.unwrap_or(0)).or_default().unsent;
            for outcome in gone.state.unanswered.into_iter().flatten().rev() {
                unsent.push_front(Outcome { is_repeat: true, ..outcome });
                self.is_urgent = true;
            }
        }
        self.release_stale(now);
        // Each of several queues may have answered one call for a job.
        if self.is_draining || self.prefetch == 0 && self.waiters == 0 && !self.is_wanting {
            self.release(|_| true);
        }
        if self.has_outcomes {
            self.report_at.get_or_insert(now + REPORT_LAG);
        }
        if self.is_urgent || earlier(self.report_at, self.clock_at()).is_some_and(|at| now >= at) {
            self.report(now);
        }
        earlier(earlier(self.report_at, self.clock_at()), self.first_stale).into()
    }

    /// When a queue that may send jobs needs a new reading of the clock.
    fn clock_at(&self) -> Option<Instant> {
        self.queues.open.values().filter_map(|queue| queue.state.clock_at()).min()
    }

    fn hear(&mut self, id: u64, message: Bytes) {
        let (Some(queue), Some((told, entries))) =
            (self.queues.open.get_mut(&id), decode(&message))
        else {
            return;
        };
        let (session, time) = (&mut queue.state, |us| self.born + duration(us));
        match (told, session.store) {
            (ToWorker::Hello { store }, None) => {
                (session.store, self.is_urgent) = (Some(store), true)
            }
            (ToWorker::Jobs { span, head, until_us, lease_us }, Some(store)) => {
                let count = split(&mut { entries }, span.count).1;
                session.received += u64::from(count);
                if count > 0
                    && count as usize == span.places().len()
                    && session.received <= session.highest
                {
                    let stale_at =
                        (!self.deletes).then(|| time(until_us.saturating_sub(lease_us / 2)));
                    let key = (head.rank, self.arrivals);
                    let grant = Arc::new(Grant {
                        store,
                        chunk: span.chunk,
                        head,
                        until: stale_at.map(|_| time(until_us)),
                    });
                    self.parcels.insert(
                        key,
                        Parcel {
                            grant,
                            places: span.places(),
                            entries: message.slice_ref(entries),
                            stale_at,
                        },
                    );
                    self.accounts.entry(store).or_default().buffered += count;
                    (self.arrivals, self.first_stale) =
                        (self.arrivals + 1, earlier(self.first_stale, stale_at));
                }
            }
            (ToWorker::Answer { refused, until_us, is_repeat }, _) => {
                let mut refused = refused.into_iter().peekable();
                for (number, outcome) in
                    (0..).zip(session.unanswered.pop_front().unwrap_or_default())
                {
                    let own = std::iter::from_fn(|| refused.next_if(|&(of, _)| of == number))
                        .map(|(_, place)| place);
                    let _ = outcome.answer.set(Answer {
                        refused: own.collect(),
                        is_repeat: is_repeat || outcome.is_repeat,
                        until: time(until_us),
                    });
                }
            }
            _ => {}
        }
    }

    fn report(&mut self, now: Instant) {
        (self.is_urgent, self.has_outcomes, self.report_at, self.taken) = (false, false, None, 0);
        let wanted = if self.is_asking && !self.is_draining {
            self.prefetch + self.waiters.max(self.is_wanting.into())
        } else {
            0
        };
        for queue in self.queues.open.values_mut() {
            let Some(store) = queue.state.store else { continue };
            let Account { buffered, unsent } = self.accounts.entry(store).or_default();
            let limit = queue.state.received + u64::from(wanted.saturating_sub(*buffered));
            while !unsent.is_empty()
                || limit != queue.state.limit
                || queue.state.clock_at().is_some_and(|at| now >= at)
            {
                let outcomes = fitting(unsent);
                let told = outcomes
                    .iter()
                    .map(|outcome| (outcome.span, outcome.verdict.clone()))
                    .collect();
                let clock_us = micros(now.saturating_duration_since(self.born));
                queue.send(encode(
                    &Report { clock_us, limit, deletes: self.deletes, outcomes: told },
                    &[],
                ));
                let session = &mut queue.state;
                (session.limit, session.highest, session.reported_at) =
                    (limit, session.highest.max(limit), Some(now));
                session.unanswered.push_back(outcomes);
            }
        }
        self.accounts.retain(|_, account| account.buffered > 0 || !account.unsent.is_empty());
    }

    /// Whether no job is at hand or on its way, and every queue has answered all that it was told.
    fn is_empty(&self) -> bool {
        let is_done =
            |session: &Session| session.unanswered.is_empty() && session.limit <= session.received;
        self.parcels.is_empty() && self.queues.open.values().all(|queue| is_done(&queue.state))
    }

    /// Deleted jobs cannot be given back, so a drain hands those out first.
    pub fn has_more(&self) -> bool {
        !self.is_draining || self.deletes && !self.is_closed && !self.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.running == 0
            && self.is_empty()
            && self.accounts.values().all(|account| account.unsent.is_empty())
    }

    pub fn close(&mut self, now: Instant) {
        if !mem::replace(&mut self.is_closed, true) {
            self.begin_drain();
            self.report(now);
            self.queues.close();
        }
    }
}

impl Session {
    fn clock_at(&self) -> Option<Instant> {
        self.reported_at
            .filter(|_| self.limit > self.received && self.unanswered.is_empty())
            .map(|at| at + CLOCK_LAG)
    }
}

/// Takes the outcomes that fit one report.
fn fitting(unsent: &mut VecDeque<Outcome>) -> Vec<Outcome> {
    let (mut jobs, mut len) = (0, 0);
    let mut fits = |outcome: &mut Outcome| {
        let is_first = jobs == 0;
        jobs = outcome.span.count.saturating_add(jobs);
        len += 32
            + match &outcome.verdict {
                Verdict::Complete { result: Some(result) } => result.0.len(),
                Verdict::Abandon { reason, .. } | Verdict::Reject { reason } => {
                    reason.len().min(1024)
                }
                _ => 0,
            };
        is_first || jobs <= MAX_REPORTED && len <= Channel::MAX_MESSAGE / 2
    };
    std::iter::from_fn(|| unsent.pop_front_if(&mut fits)).collect()
}
