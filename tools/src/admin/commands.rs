//! `oncewire status`, `forget` and `retire`, and `skip` and `resolve` on a node that runs.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::bail;
use oncewire::OnFork;
use oncewire::admin::{Report, Request, to_prometheus};
use oncewire::status::{ConsumerStatus, StallCause};

use super::client::{Client, Way};
use super::view;
use crate::args::{self, Forget, Retire, Target, Usage};
use crate::console::say;
use crate::hints::did_you_mean;
use crate::resolve::Remedy;
use crate::signals::{self, TICK};

pub fn status(args: &args::Status) -> anyhow::Result<()> {
    let (client, is_screen) =
        (Client::new(&args.target)?, args.watch && !args.json && io::stdout().is_terminal());
    loop {
        let next = Instant::now() + Duration::from_secs(1);
        let mut problems = 0;
        let reports = client.survey().map(|survey| {
            let reports = Vec::from_iter(survey.found.into_iter().map(|(_, report)| report));
            problems = survey.silent + reports.iter().map(|one| one.problems.len()).sum::<usize>();
            reports
        });
        let text = match reports {
            Ok(all) if args.json => all
                .iter()
                .map(|report| Ok(serde_json::to_string(report)? + "\n"))
                .collect::<anyhow::Result<_>>()?,
            Ok(all) if args.prometheus => to_prometheus(&all),
            Ok(all) => Vec::from_iter(all.iter().map(view::render)).join("\n"),
            Err(error) if is_screen => format!("{error:#}\n"),
            Err(error) if args.watch => {
                say(error);
                String::new()
            }
            Err(error) => return Err(error),
        };
        let printed =
            write!(io::stdout(), "{}{text}", if is_screen { "\x1b[H\x1b[2J" } else { "" });
        if args.check && problems > 0 {
            bail!("not healthy: {problems} {}", if problems == 1 { "problem" } else { "problems" });
        }
        match printed {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            printed => crate::inspect::written(printed)?,
        }
        while args.watch && !signals::should_stop() && Instant::now() < next {
            std::thread::sleep(TICK);
        }
        if !args.watch || signals::should_stop() {
            return Ok(());
        }
    }
}

/// The names in a command, which may be mistyped.
#[derive(Clone, Copy)]
struct Names<'a> {
    producer: &'a str,
    consumer: Option<&'a str>,
}

impl Names<'_> {
    /// What is likely meant by each name that no node knows, or nothing.
    fn hints<'a>(self, nodes: impl Iterator<Item = &'a Report>) -> String {
        let (mut producers, mut consumers) = (Vec::new(), Vec::new());
        for node in nodes {
            let held = node.producers.iter().flat_map(|producer| &producer.consumers);
            consumers.extend(node.consumers.iter().chain(held).map(|one| &*one.consumer));
            producers.extend(node.consumers.iter().map(|one| &*one.producer));
            producers.extend(node.producers.iter().map(|producer| &*producer.name));
            producers.extend(node.retired.iter().map(String::as_str));
        }
        let of_consumer = self.consumer.map(|name| did_you_mean(name, consumers));
        did_you_mean(self.producer, producers) + &of_consumer.unwrap_or_default()
    }
}

/// The one node that a change is for. `what` says what it has, which `fits` finds.
fn choose(
    target: &Target,
    what: &str,
    given: Names<'_>,
    fits: impl Fn(&Report) -> bool,
) -> anyhow::Result<(Client, Way, Report)> {
    let client = Client::new(target)?;
    let mut found = client.survey()?.found;
    let hints = given.hints(found.iter().map(|(_, report)| report));
    found.retain(|(_, report)| fits(report));
    let names = Vec::from_iter(found.iter().map(|(_, report)| report.node.clone()));
    match found.pop() {
        Some((way, report)) if found.is_empty() => Ok((client, way, report)),
        Some(_) => bail!(Usage(format!("each of {names:?} has {what}: name one with --node"))),
        None => bail!("no running node has {what}: `oncewire status` shows what there is{hints}"),
    }
}

pub fn forget(Forget { consumer, producer, target }: &Forget) -> anyhow::Result<()> {
    let fits = |status: &Report| {
        status.producers.iter().any(|held| find(&held.consumers, consumer, producer).is_some())
    };
    let what = format!("ops of {producer:?} kept for {consumer:?}");
    let (client, way, status) =
        choose(target, &what, Names { producer, consumer: Some(consumer) }, fits)?;
    client
        .ask(&way, &Request::Forget { producer: producer.clone(), consumer: consumer.clone() })?;
    say(format_args!(
        "node {:?} keeps no more ops of {producer:?} for {consumer:?}, unless that subscribes anew",
        status.node
    ));
    Ok(())
}

pub fn retire(Retire { producer, undo, target }: &Retire) -> anyhow::Result<()> {
    oncewire::check_name(producer)?;
    let given = Names { producer, consumer: None };
    if *undo {
        let fits =
            |node: &Report| node.retired.contains(producer) || node.held_back.contains(producer);
        let (client, way, status) = choose(target, &format!("retired {producer:?}"), given, fits)?;
        client.ask(&way, &Request::Reinstate { producer: producer.clone() })?;
        say(format_args!("at node {:?}, new ops wait for {producer:?} again", status.node));
        return Ok(());
    }
    let is_named = target.node.is_some() || !target.addresses.is_empty();
    let is_met = |status: &Report| status.consumers.iter().any(|one| one.producer == *producer);
    let what = format!("a consumer that waits for {producer:?}");
    let (client, way, status) = choose(target, &what, given, |status| is_named || is_met(status))?;
    client.ask(&way, &Request::Retire { producer: producer.clone() })?;
    say(format_args!("at node {:?}, no op waits for {producer:?} any more", status.node));
    if !is_met(&status) {
        say(format_args!(
            "no consumer there has met a producer of that name; `oncewire retire --undo` takes this back{}",
            given.hints([&status].into_iter())
        ));
    }
    Ok(())
}

fn find<'a>(
    all: &'a [ConsumerStatus],
    consumer: &str,
    producer: &str,
) -> Option<&'a ConsumerStatus> {
    all.iter().find(|one| one.consumer == consumer && one.producer == producer)
}

/// Sends a skip or a resolve, and waits until the consumer is under way again.
pub fn mend(
    target: &Target,
    consumer: Option<&str>,
    producer: &str,
    remedy: Remedy,
) -> anyhow::Result<()> {
    let is_held_up = |one: &ConsumerStatus| {
        one.stall
            .as_ref()
            .is_some_and(|stall| matches!(stall.cause, StallCause::Halted | StallCause::FailingOp))
    };
    let is_meant = |one: &&ConsumerStatus| {
        one.producer == producer && consumer.map_or(is_held_up(one), |name| one.consumer == name)
    };
    let what = format!(
        "such a consumer of {producer:?} (for one that is stopped, give its sink and a link)"
    );
    let fits = |status: &Report| status.consumers.iter().any(|one| is_meant(&one));
    let (client, way, before) = choose(target, &what, Names { producer, consumer }, fits)?;
    let names = Vec::from_iter(before.consumers.iter().filter(is_meant).map(|one| &one.consumer));
    let [consumer] = names[..] else {
        bail!(Usage(format!("each of {names:?} is held up: name one with --consumer")))
    };
    let request = &match (remedy, consumer.clone(), producer.to_owned()) {
        (Remedy::Skip { through }, consumer, producer) => {
            Request::Skip { consumer, producer, through }
        }
        (Remedy::Resolve { policy, at }, consumer, producer) => {
            Request::Resolve { consumer, producer, rolls_back: policy == OnFork::RollBack, at }
        }
    };
    let was = find(&before.consumers, consumer, producer).map(|own| own.committed);
    let (mut status, start) = (client.ask(&way, request)?, Instant::now());
    while let Some(own) = find(&status.consumers, consumer, producer) {
        let is_over = start.elapsed() > Duration::from_secs(10) || signals::should_stop();
        match &own.stall {
            _ if Some(own.committed) != was => break,
            None if start.elapsed() > 20 * TICK => break,
            Some(stall) if is_over || stall.cause == StallCause::Halted => {
                bail!(
                    "the node has been told, but the consumer has not moved: {}",
                    stall.detail.replace(char::is_control, " ")
                )
            }
            _ => std::thread::sleep(TICK),
        }
        status = client.ask(&way, &Request::Status)?;
    }
    say(format_args!("consumer {consumer:?} has moved on in {producer:?}"));
    Ok(())
}
