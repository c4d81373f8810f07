//! `oncewire resolve` and `oncewire skip`: they move a consumer or a relay past what holds it up, and no further.

use std::time::Instant;

use anyhow::{anyhow, bail};
use oncewire::status::StallCause;
use oncewire::{Cause, Checkpoint, Event, Fault, FileSink, Group, OnFork, Seq, Sink};

use crate::admin;
use crate::args::{Resolve, Skip, Stuck, Usage};
use crate::console::Console;
use crate::database::MaxWait;
use crate::hints::{closest, did_you_mean};
use crate::relay::DEFAULT_RING_SIZE;
use crate::signals::{self, TICK};

const NO_FORK: &str = "there is no fork to resolve, and no gap to skip";

#[derive(Clone, Copy)]
pub enum Remedy {
    Resolve { policy: OnFork, at: Option<u64> },
    Skip { through: u64 },
}

pub fn resolve(args: &Resolve) -> anyhow::Result<()> {
    mend(
        &args.stuck,
        Remedy::Resolve {
            policy: if args.keep { OnFork::Continue } else { OnFork::RollBack },
            at: args.at,
        },
    )
}

pub fn skip(args: &Skip) -> anyhow::Result<()> {
    mend(&args.stuck, Remedy::Skip { through: args.through })
}

fn mend(args: &Stuck, remedy: Remedy) -> anyhow::Result<()> {
    if args.out.is_none() && args.dir.is_none() && !args.database.is_given() {
        return admin::mend(
            &args.linking.target(),
            args.consumer.as_deref(),
            &args.producer,
            remedy,
        );
    }
    let name = args
        .consumer
        .as_ref()
        .ok_or(Usage("a consumer that is stopped has to be named: give --consumer".into()))?;
    args.linking.addresses.require(" to reach the producer")?;
    [name, &args.producer].into_iter().try_for_each(|name| oncewire::check_name(name))?;
    if let Some(missing) = args.out.iter().chain(&args.dir).find(|path| !path.exists()) {
        bail!("{missing:?} does not exist: name what the consumer was run with");
    }
    let mut sink: Option<Box<dyn Sink>> = match (&args.out, &args.dir) {
        (Some(path), _) => Some(Box::new(FileSink::open(path)?)),
        (_, Some(_)) => None,
        (None, None) => Some(args.database.inbox(MaxWait::Brief)?),
    };
    if let (Some(sink), Remedy::Resolve { .. }) = (&mut sink, remedy) {
        require_position(args, name, &mut **sink)?;
    }
    refuse_stranger(name, &args.producer)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("resolve", name, &console)?;
    let consumer = match (sink, &args.dir) {
        (Some(sink), _) => node.consumer(name).from(&args.producer).run(NoOps(sink))?,
        (None, dir) => {
            let dir = dir.as_ref().expect("what has no sink is a relay");
            node.relay(name).from(&args.producer).run(dir, DEFAULT_RING_SIZE)?
        }
    };

    let (mut has_ruled, mut linked_at) = (false, None);
    let mut tell_at = Some(Instant::now());
    while !signals::should_stop() {
        match node.next_event(TICK) {
            Some(event @ (Event::Resolved { .. } | Event::Skipped { .. })) => {
                console.say(event);
                return Ok(());
            }
            Some(Event::Halted { consumer: whose, halt, .. }) if whose == *name => {
                let is_fork = matches!(
                    halt.cause(),
                    Cause::Fork { .. } | Cause::UnknownEpoch { .. } | Cause::Recreated { .. }
                );
                let (policy, at) = match remedy {
                    Remedy::Resolve { policy, at } if is_fork => (policy, at),
                    Remedy::Skip { through } if matches!(halt.cause(), Cause::Gap { .. }) => {
                        consumer.skip(&args.producer, Seq(through))?;
                        continue;
                    }
                    _ => return Err(halt.into()),
                };
                if std::mem::replace(&mut has_ruled, true) {
                    bail!(
                        "no record of the producer's history ends at that op: `oncewire inspect` shows how far it goes"
                    );
                }
                consumer
                    .resolve(&args.producer, policy, at.map(Seq))
                    .map_err(|error| Usage(format!("{error} (--at SEQ)")))?;
            }
            Some(Event::Refused { reason, .. }) if has_ruled => {
                bail!("the holder refuses: {reason}")
            }
            Some(Event::Failing { reason, .. }) if reason.contains(NO_FORK) => {
                bail!("{NO_FORK}: consumer {:?} is on the history of {:?}", name, args.producer);
            }
            Some(Event::Failing { reason, .. }) => bail!(reason),
            event => event.iter().for_each(|event| console.event(event)),
        }
        if tell_at
            .take_if(|at| at.elapsed() > args.linking.timeout && node.peers().is_empty())
            .is_some()
        {
            console.say("waiting for a link: the producer, or a relay of it, must be running");
        }
        linked_at = (!node.peers().is_empty()).then(|| linked_at.unwrap_or_else(Instant::now));
        if !has_ruled && linked_at.is_some_and(|at| at.elapsed() > args.linking.timeout) {
            bail!(
                "no holder in reach finds a fork or a gap in {:?}: check the names and the address",
                args.producer
            );
        }
    }
    bail!("stopped before the consumer had moved: run again")
}

/// Only a consumer that has had ops can be on a fork.
fn require_position(args: &Stuck, consumer: &str, sink: &mut dyn Sink) -> anyhow::Result<()> {
    sink.attach(consumer);
    let checkpoint = sink.load().map_err(|fault| anyhow!("{fault}"))?;
    let producers = Vec::from_iter(checkpoint.positions().map(|(producer, _)| producer));
    if producers.contains(&&*args.producer) {
        return Ok(());
    }
    let consumers = if args.database.is_given() { args.database.consumers().ok() } else { None };
    bail!(
        "there is no fork to resolve: consumer {consumer:?} has had no op of {:?} there{}{}",
        args.producer,
        did_you_mean(&args.producer, producers),
        did_you_mean(consumer, consumers.iter().flatten().map(String::as_str))
    )
}

/// Subscribing under a mistyped name would register that, and pin the holder's ring. Only a holder
/// on this host can be asked beforehand.
fn refuse_stranger(consumer: &str, producer: &str) -> anyhow::Result<()> {
    let reports = Vec::from_iter(admin::local_reports());
    let held =
        reports.iter().flat_map(|report| &report.producers).filter(|held| held.name == producer);
    let known = Vec::from_iter(held.flat_map(|held| &held.consumers));
    let is_halted = |name: &&str| {
        let mut stalls =
            known.iter().filter(|one| one.consumer == *name).flat_map(|one| &one.stall);
        stalls.any(|stall| stall.cause == StallCause::Halted)
    };
    match closest(consumer, known.iter().map(|one| &*one.consumer)).filter(is_halted) {
        Some(meant) => bail!(
            "the holder of {producer:?} knows no consumer {consumer:?}. Did you mean {meant:?}?"
        ),
        None => Ok(()),
    }
}

/// Moves positions, durably, but takes no ops, as it does not know how `recv` writes them.
struct NoOps(Box<dyn Sink>);

impl Sink for NoOps {
    fn attach(&mut self, consumer: &str) {
        self.0.attach(consumer);
    }

    fn load(&mut self) -> Result<Checkpoint, Fault> {
        self.0.load()
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        if group.ops().next().is_some() {
            return Err(NO_FORK.into());
        }
        self.0.commit(group).and_then(|()| self.0.sync())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.0.sync()
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.0.rollback(group).and_then(|()| self.0.sync())
    }
}
