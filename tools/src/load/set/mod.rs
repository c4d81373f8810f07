//! `oncewire load --replicas`: one test of a replica set, with a process for each member.
//!
//! Whichever member leads appends the load, and every member verifies what is released.

mod appender;
mod control;
mod member;
mod orders;
mod process;

use std::io;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::process::Signal;

pub use self::member::be_member;
use self::orders::{Order, Setup};
use self::process::Process;
use super::disk;
use super::payload::wall_ns;
use super::plan::{self, Plan};
use super::report::{Control, Measured, Report, SetFigures};
use super::tally::Tally;
use crate::args::{Load, SetLoad, Usage};
use crate::console::Console;
use crate::signals::{self, TICK};

/// How long the members may take to agree on a leader, and to release the last ops, besides a timeout.
const PATIENCE: Duration = Duration::from_secs(60);

/// A record must be smaller than an eighth of a member's ring.
pub fn least_ring_size(plan: &Plan) -> u64 {
    16 * plan.append_len() + 4096
}

pub fn test(args: &Load, plan: Plan, count: u8) -> anyhow::Result<Report> {
    let SetLoad { synced, kill_leader, freeze_leader, hand_over, timeout, .. } = args.set;
    let is_disrupted = kill_leader || freeze_leader || hand_over;
    if is_disrupted && count < 3 {
        bail!(Usage("only a set of three or more outlives its leader: give --replicas 3".into()));
    }
    let (console, scratch) = (
        Console::new(false),
        plan::scratch(&args.ring.clone().unwrap_or_else(std::env::temp_dir))?,
    );
    let setups = (1..=count).map(|number| Setup {
        plan,
        name: format!("member-{number}"),
        dir: scratch.path().into(),
        ring_size: args.ring_size.unwrap_or(plan.ring_size(1).max(2 * least_ring_size(&plan))),
        counts_synced: synced,
        timeout,
    });
    let mut members =
        Members(setups.map(|setup| Process::start(&setup)).collect::<Result<_, _>>()?);
    members.order(&Order::Answer)?;

    let mut report = Report { peer: Some("processes on this host".into()), ..Report::new(plan) };
    if plan.control && plan.ping {
        console.progress(|| "measuring the control".into());
        let measured = members.control(&plan)?;
        report.controls.extend(measured.map(|measured| Control { idle: plan.idle, measured }));
        let sync_time =
            synced.then(|| disk::sync_time(scratch.path(), plan.control_duration() / 2));
        report.sync_time = sync_time.transpose().context("the disk control failed")?;
    }
    console.progress(|| "waiting for a leader".into());
    let addresses = members.0.iter().map(|it| (it.name.clone(), it.answer.address.clone()));
    members.order(&Order::Join(addresses.collect()))?;
    members.poll("a leader", PATIENCE, |members| members.leader().is_some())?;

    console.progress(|| "appending".into());
    let (start, start_ns) = (Instant::now(), wall_ns());
    members.order(&Order::Start(start_ns))?;
    let mut before = None;
    if is_disrupted && !signals::stops_within(plan.duration / 2) {
        before = Some(members.disrupt(&args.set)?);
    }
    if signals::stops_within(plan.duration.saturating_sub(start.elapsed())) {
        members.order(&Order::Stop)?;
    }
    let limit = PATIENCE + timeout.unwrap_or_default();
    members.poll("the last ops", limit, |members| {
        members.running().all(|it| it.answer.progress.ended_ns.is_some())
    })?;

    let progress = || members.running().map(|member| member.answer.progress);
    let ended_ns = progress().filter_map(|it| it.ended_ns).max().unwrap_or(start_ns);
    let mut tally = members.tally();
    if let Some(released) = before {
        let inherited = progress().filter_map(|it| it.inherited).max();
        tally.faults.lost += released.saturating_sub(inherited.unwrap_or(0));
    }
    let failover = before.and(progress().map(|it| it.longest_pause).max());
    Ok(Report {
        oncewire: Measured {
            tally,
            elapsed: Duration::from_nanos(ended_ns.saturating_sub(start_ns)),
        },
        set: Some(SetFigures { members: count, counts_synced: synced, failover }),
        was_stopped: signals::should_stop(),
        ..report
    })
}

struct Members(Vec<Process>);

impl Members {
    fn running(&self) -> impl Iterator<Item = &Process> {
        self.0.iter().filter(|member| member.is_running)
    }

    fn leader(&self) -> Option<usize> {
        self.0.iter().position(|member| member.answer.leads_all)
    }

    fn order(&mut self, order: &Order) -> anyhow::Result<()> {
        let mut running = Vec::from_iter(self.0.iter_mut().filter(|member| member.is_running));
        running.iter_mut().for_each(|member| member.send(order));
        running.into_iter().try_for_each(Process::receive)
    }

    fn poll(
        &mut self,
        what: &str,
        limit: Duration,
        is_done: impl Fn(&Self) -> bool,
    ) -> anyhow::Result<()> {
        let start = Instant::now();
        loop {
            self.order(&Order::Answer)?;
            if is_done(self) {
                return Ok(());
            }
            ensure!(start.elapsed() < limit, "the test has waited {limit:?} for {what}");
            std::thread::sleep(TICK / 2);
        }
    }

    /// This process stands in for the first member.
    fn control(&mut self, plan: &Plan) -> anyhow::Result<Option<Measured>> {
        let (listener, followers) = (TcpListener::bind("127.0.0.1:0")?, &mut self.0[1..]);
        if followers.is_empty() {
            return Ok(None);
        }
        let order = Order::Echo(listener.local_addr()?.to_string());
        followers.iter_mut().for_each(|follower| follower.send(&order));
        // That limits the wait for a caller.
        socket2::SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
        let streams = listener.incoming().take(followers.len()).collect::<io::Result<_>>();
        let measured = streams
            .and_then(|streams| control::lead(plan, streams))
            .context("the control failed")?;
        followers.iter_mut().try_for_each(Process::receive).map(|()| Some(measured))
    }

    /// Takes the leader away. Returns the last op that it is known to have released.
    fn disrupt(&mut self, args: &SetLoad) -> anyhow::Result<u64> {
        self.poll("every member to be a standby", PATIENCE, |members| members.leader().is_some())?;
        let leader = self.leader().map(|at| &mut self.0[at]).expect("it has just been found");
        let (name, released) = (leader.name.clone(), leader.answer.progress.released);
        if args.hand_over {
            leader.send(&Order::HandOver);
            leader.receive()?;
        } else {
            leader.halt(if args.kill_leader { Signal::KILL } else { Signal::STOP })?;
            self.order(&Order::Forget(name))?;
        }
        Ok(released)
    }

    /// Each op counts once, though every member has verified it.
    fn tally(&self) -> Tally {
        let counted = &self.running().next().expect("only the leader is halted").answer.tally;
        let mut sum =
            Tally { ops: counted.ops, timeline: counted.timeline.clone(), ..Tally::default() };
        for member in &self.0 {
            sum.add(&Tally { ops: 0, timeline: Vec::new(), ..member.answer.tally.clone() });
        }
        sum
    }
}
