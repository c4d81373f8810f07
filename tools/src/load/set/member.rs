//! One member's process: it takes orders, and verifies every released op.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use oncewire::replica::Replica;
use oncewire::{Checkpoint, Fault, Group, Node, Ring, Sink};
use oncewire_sqlite::SqliteArbiter;
use parking_lot::Mutex;

use super::appender::{Appender, Shared};
use super::control;
use super::orders::{Answer, Order, PRODUCER, Progress, Setup};
use crate::database::failed;
use crate::load::payload::{Payloads, wall_ns};
use crate::load::station::Station;
use crate::load::tally::Checker;
use crate::signals;

const HANDOVER_WAIT: Duration = Duration::from_secs(10);

/// It ends when its stdin does.
pub fn be_member(setup: &str) -> anyhow::Result<()> {
    let setup: Setup = serde_json::from_str(setup).context("only `load` runs this")?;
    let (plan, payloads) = (setup.plan, Arc::new(Payloads::new(setup.plan.size)));
    let shared = Arc::new(Shared {
        plan,
        checker: Mutex::new(Checker::new(payloads.clone(), 1, plan.step())),
        payloads,
        progress: Mutex::new(Progress::default()),
        replica: OnceLock::new(),
        start_ns: OnceLock::new(),
        gone: OnceLock::new(),
    });
    let builder = plan.set_up(Node::builder(&setup.name));
    let builder = builder.listen(setup.socket().as_deref().unwrap_or("127.0.0.1:0"));
    let builder = setup.timeout.into_iter().fold(builder, |it, time| it.timeout(time));
    let appender = shared.clone();
    let station = Station::start(builder, plan.inline, move |post| Appender::run(&appender, post))?;
    let mut stations = vec![station];
    let outcome = obey(&setup, &shared, &mut stations[0]);
    // That ends any wait of the appender's. The results are out, so a failure no longer matters.
    let _ = shared.replica.get().cloned().map(Replica::close);
    Station::dismiss(&mut stations);
    outcome
}

fn obey(setup: &Setup, shared: &Arc<Shared>, station: &mut Station) -> anyhow::Result<()> {
    for line in io::stdin().lines() {
        station.check()?;
        let replica = shared.replica.get();
        match serde_json::from_str(&line?)? {
            Order::Answer => {}
            Order::Echo(address) => {
                control::follow(&setup.plan, &address).context("the control failed")?
            }
            Order::Join(members) => {
                _ = shared.replica.set(join(setup, members, &station.node, shared)?)
            }
            Order::Start(time) => _ = shared.start_ns.set(time),
            Order::HandOver => {
                replica.context("it has not joined")?.hand_over(None, HANDOVER_WAIT)?
            }
            Order::Forget(member) => {
                shared.gone.get_or_init(|| member);
                shared.forget_gone(&station.node);
            }
            Order::Stop => signals::stop(),
        }
        station.wake();
        let leads_all = replica.map(Replica::status).is_some_and(|status| {
            let standbys = status.members.iter().filter(|member| member.is_standby).count();
            status.leader.as_ref() == Some(&setup.name) && standbys + 1 == status.members.len()
        });
        let address = setup.socket().unwrap_or_else(|| station.node.local_addrs()[0].to_string());
        let progress = *shared.progress.lock();
        let answer =
            Answer { address, leads_all, progress, tally: shared.checker.lock().tally.clone() };
        writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(())
}

fn join(
    setup: &Setup,
    members: Vec<(String, String)>,
    node: &Node,
    shared: &Arc<Shared>,
) -> anyhow::Result<Replica> {
    let Setup { plan, name, dir, ring_size, .. } = setup;
    let mut ring = if plan.on_disk {
        Ring::open(dir.join(name), *ring_size)?
    } else {
        Ring::memory(*ring_size)?
    };
    members.iter().try_for_each(|(member, _)| ring.expect_consumer(&format!("judge@{member}")))?;
    let arbiter = SqliteArbiter::open(dir.join("arbiter.db")).map_err(failed)?;
    let builder = node.replica(PRODUCER, ring).members(members).arbiter(arbiter);
    let replica = if setup.counts_synced { builder.synced() } else { builder }.join()?;
    let judge =
        Judge { shared: shared.clone(), checkpoint: Checkpoint::default(), last_op_at: None };
    let consumer = node.consumer("judge").from(PRODUCER);
    if plan.inline { consumer.inline() } else { consumer }.run(judge)?;
    Ok(replica)
}

struct Judge {
    shared: Arc<Shared>,
    checkpoint: Checkpoint,
    last_op_at: Option<Instant>,
}

impl Sink for Judge {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let (mut checker, now) = (self.shared.checker.lock(), Instant::now());
        let before = checker.tally.ops;
        group.batches().for_each(|batch| checker.check_batch(batch));
        let mut progress = self.shared.progress.lock();
        if checker.tally.ops > before
            && let Some(last) = self.last_op_at.replace(now)
        {
            progress.longest_pause = progress.longest_pause.max(now - last);
        }
        if checker.is_over() {
            progress.ended_ns.get_or_insert_with(wall_ns);
        }
        self.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
