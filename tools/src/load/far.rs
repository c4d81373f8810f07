//! `oncewire serve`: the end that consumes and verifies, one test after another.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use oncewire::{
    Checkpoint, Draft, Event, Fault, Group, LinkError, MIB, MemorySink, Node, NodeBuilder, Op,
    Producer, Ring, Sink,
};

use super::control;
use super::exchange::{self, Answer, Call, End, Listeners, Switchboard, far_name, near_name};
use super::payload::{END, Payloads};
use super::plan::{self, Plan};
use super::station::{Post, Station};
use super::tally::Checker;
use crate::args::Serve;
use crate::console::Console;
use crate::security::Security;
use crate::service::Service;
use crate::signals::{self, TICK};

pub fn serve(args: &Serve) -> anyhow::Result<()> {
    args.addresses.require("")?;
    Security::new(&args.addresses)?;

    let mut console = Console::new(false);
    if args.child {
        console.hide_progress();
        std::thread::spawn(|| (io::copy(&mut io::stdin(), &mut io::sink()), signals::stop()));
    }
    let listeners = Listeners::bind(&args.addresses, &console)?;
    let mut service = Service::ready();
    while service.goes_on() {
        console.progress(|| "waiting for `oncewire load`".into());
        let Some((plan, dials)) = meet(&listeners, args, &console) else { continue };
        console.progress(|| "serving a test".into());
        let dir = args.ring.as_deref().filter(|_| plan.on_disk && plan.ping);
        if plan.control {
            serve_control(plan, dials.as_deref(), &listeners);
        }
        // Certificates are read anew for each test.
        match Security::new(&args.addresses)
            .and_then(|security| Test::start(plan, dials, dir, args.sockets(), &security))
            .and_then(|test| test.run(&listeners))
        {
            Err(error) if args.child && !signals::should_stop() => return Err(error),
            Err(error) if !args.child => {
                console.say(format_args!("a test was abandoned: {error:#}"))
            }
            _ => {}
        }
    }
    Ok(())
}

/// Looks once for a near end. Returns its plan, and its address if it is this end that dials.
fn meet(listeners: &Listeners, args: &Serve, console: &Console) -> Option<(Plan, Option<String>)> {
    let own = &args.addresses;
    let check = |plan: Plan| match plan.tls == own.cert.is_some() {
        true if plan.transport != own.transport() && !args.child => {
            Err("the two ends name different kinds of link: give both unix:, or both shm:".into())
        }
        true => plan.check(),
        false => Err("only one end has TLS: give both --cert, or neither".into()),
    };
    for address in &own.connect {
        if let Ok((stream, Answer::Accepted(plan))) = exchange::call(address, Call::Offer)
            && exchange::confirm(&stream).is_ok()
        {
            return check(plan)
                .inspect_err(|reason| {
                    console.say(reason);
                    std::thread::sleep(20 * TICK);
                })
                .ok()
                .map(|()| (plan, Some(address.clone())));
        }
    }
    let (stream, call) = listeners.next_call(TICK)?;
    let answer = match call {
        Call::Propose(plan) => {
            check(plan).map_or_else(Answer::Refused, |()| Answer::Accepted(plan))
        }
        _ => Answer::Refused("it has no such test".into()),
    };
    exchange::write_message(&stream, &answer).ok()?;
    if let Answer::Accepted(plan) = answer { Some((plan, None)) } else { None }
}

/// It comes before the nodes are started, as those may spin. A failure shows at the near end, which tells of it.
fn serve_control(plan: Plan, dials: Option<&str>, listeners: &Listeners) {
    let (wanted, start) = (Call::Control { token: plan.token }, Instant::now());
    while start.elapsed() < exchange::MAX_OUTAGE && !signals::should_stop() {
        if let Some(Ok((stream, Answer::Accepted(_)))) =
            dials.map(|address| exchange::call(address, wanted))
        {
            return drop(control::run_far(&plan, stream));
        }
        let Some((stream, call)) = listeners.next_call(TICK) else { continue };
        let is_ours = call == wanted || call == Call::Propose(plan);
        let answer = if is_ours { Answer::Accepted(plan) } else { Answer::Busy };
        match (exchange::write_message(&stream, &answer), call) {
            (Ok(()), _) if call == wanted => return drop(control::run_far(&plan, stream)),
            // The near end has given up on the control.
            (_, Call::Link { token, .. }) if token == plan.token => return,
            _ => {}
        }
    }
}

struct Test {
    board: Switchboard,
    /// How many stations have their consumers running.
    ready: Arc<AtomicU64>,
    _scratch: Option<tempfile::TempDir>,
}

impl Test {
    fn start(
        plan: Plan,
        dials: Option<String>,
        dir: Option<&Path>,
        sockets: Option<&Path>,
        security: &Security,
    ) -> anyhow::Result<Self> {
        let scratch = dir.map(plan::scratch).transpose()?;
        let (payloads, ready) = (Arc::new(Payloads::new(plan.size)), Arc::new(AtomicU64::new(0)));
        let mut board = Switchboard::new(plan, End::Far, dials);
        for consumer in 0..plan.consumers {
            let (checker, ready) =
                (Checker::new(payloads.clone(), plan.producers, plan.step()), ready.clone());
            let dir = scratch.as_ref().map(|scratch| scratch.path().to_owned());
            let name = far_name(consumer);
            let address = sockets.and_then(|path| plan.transport.address_beside(path, &name));
            board.stations.push(Station::start(
                address.into_iter().fold(plan.node(&name, security), NodeBuilder::listen),
                plan.inline,
                move |post| {
                    consume(plan, consumer, checker, dir, post)?;
                    ready.fetch_add(1, Ordering::Relaxed);
                    Ok(())
                },
            )?);
        }
        board.excuse();
        Ok(Self { board, ready, _scratch: scratch })
    }

    /// Runs until the near end says goodbye.
    fn run(mut self, listeners: &Listeners) -> anyhow::Result<()> {
        let plan = self.board.plan;
        while self.ready.load(Ordering::Relaxed) < plan.consumers {
            self.board.stations.iter_mut().try_for_each(Station::check)?;
            std::thread::sleep(TICK / 50);
        }
        let mut tended_at = None::<Instant>;
        while !signals::should_stop() {
            if tended_at.is_none_or(|at| at.elapsed() >= TICK) {
                if self.has_heard_goodbye() {
                    break;
                }
                self.board.tend()?;
                tended_at = Some(Instant::now());
            }
            match listeners.next_call(TICK) {
                // The answer to its proposal was lost.
                Some((stream, call)) if call == Call::Propose(plan) => {
                    drop(exchange::write_message(&stream, &Answer::Accepted(plan)))
                }
                Some((stream, call)) => self.board.answer(stream, call),
                None => {}
            }
        }
        Ok(())
    }

    fn has_heard_goodbye(&self) -> bool {
        let mut events = self
            .board
            .stations
            .iter()
            .flat_map(|station| std::iter::from_fn(|| station.node.next_event(Duration::ZERO)));
        events.any(|event| matches!(event, Event::LinkDown { error: LinkError::ByPeer(_), .. }))
    }
}

fn consume(
    plan: Plan,
    number: u64,
    checker: Checker,
    dir: Option<PathBuf>,
    post: &mut Post,
) -> anyhow::Result<()> {
    let mut results = post.node.producer(&format!("result-{number}"), Ring::memory(MIB)?)?;
    results.depend_on(oncewire::DependsOn::Nothing)?;
    let mut judge = Judge {
        checker,
        results,
        node: Some(post.node.clone()),
        checkpoint: Checkpoint::default(),
    };
    let consumer = post.consumer(&far_name(number)).from("load-*");
    let consumer =
        plan.window.into_iter().fold(consumer, |consumer, bytes| consumer.window(bytes as usize));
    if !plan.ping {
        return Ok(consumer.run(judge).map(drop)?);
    }
    judge.node = None;
    let mut echoes = BTreeMap::new();
    for producer in 0..plan.producers {
        let name = format!("echo-{producer}-{number}");
        let ring =
            plan.ring(dir.as_deref(), &name, plan.ring_size(plan.producers * plan.consumers))?;
        echoes.insert(near_name(producer), post.node.producer(&name, ring)?);
    }
    let on_ping = move |op: Op<'_>| -> Result<(), Fault> {
        let echo = echoes
            .get_mut(op.producer())
            .ok_or("an op came from a producer that is not in the plan")?;
        match op.header(END) {
            Some(count) => echo.append(Draft::new("").headers(&[(END, count)]))?,
            None => echo.append(op.payload())?,
        };
        judge.checker.check(op.producer(), std::iter::once(op));
        judge.publish_if_over()
    };
    Ok(consumer.run(MemorySink::new(on_ping)).map(drop)?)
}

/// Verifies ops, and appends the result when the last producer has ended.
struct Judge {
    checker: Checker,
    results: Producer,
    /// Until the offset between the clocks has been read from it.
    node: Option<Arc<Node>>,
    checkpoint: Checkpoint,
}

impl Judge {
    fn publish_if_over(&mut self) -> Result<(), Fault> {
        if self.checker.is_over() && self.results.appended().0 == 0 {
            self.results.append(&serde_json::to_vec(&self.checker.tally)?)?;
        }
        Ok(())
    }
}

impl Sink for Judge {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        // At the first commit the only heartbeats so far have crossed an idle link.
        if let Some(peer) = self.node.take().and_then(|node| node.peers().pop()) {
            let is_local = crate::units::socket_path(&peer.address).is_some()
                || peer.address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback());
            self.checker.clock_offset_ns =
                peer.clock_offset_us.filter(|_| !is_local).unwrap_or(0).saturating_mul(1000);
        }
        group.batches().for_each(|batch| self.checker.check_batch(batch));
        self.checkpoint.apply(&group);
        self.publish_if_over()
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
