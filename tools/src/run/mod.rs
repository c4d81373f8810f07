//! `oncewire run`: one long-running node with all that a file names.

mod check;

use std::path::Path;

use anyhow::{Context, bail};
use oncewire::{Event, Node};

use crate::args::{Run, Usage};
use crate::config::{Config, RuleSource};
use crate::console::{Console, say};
use crate::database::MaxWait;
use crate::recv::Receiver;
use crate::replica::{self, Member};
use crate::send::Reader;
use crate::service::Service;
use crate::signals::{self, TICK};
use crate::work::Workers;
use crate::{database, group, opening, queue, relay, send};

pub fn run(args: &Run) -> anyhow::Result<()> {
    let config = Config::read(&args.config)?;
    let (path, name) = (std::path::absolute(&args.config)?, format!("{:?}", args.config));
    path.parent()
        .map_or(Ok(()), std::env::set_current_dir)
        .context("cannot go to the file's directory")?;
    refuse_contradictions(&config, &name)?;
    let rules = match &config.linking.rules {
        Some(file) => RuleSource::File(std::path::absolute(file)?),
        None => RuleSource::Config(path.clone()),
    };
    config.linking.check(rules.read()?.as_ref()).context(name.clone())?;
    if args.check {
        return check::check(&config, &role(&path), &name);
    }

    let mut console = Console::new(true);
    console.hide_progress();
    let node = config.linking.node_with(&role(&path), rules, &console)?;
    let mut parts = Parts::default();
    let outcome = parts.start(&node, config, &console).and_then(|()| parts.serve(&node, &console));
    let finished = parts.finish();
    outcome.and(finished)
}

/// The node's default name, which is the same at each run of one file.
fn role(config: &Path) -> String {
    let stem = config.file_stem().unwrap_or_default().to_string_lossy().replace('*', "_");
    format!("run:{}", opening::tagged(&stem, config))
}

fn refuse_contradictions(config: &Config, name: &str) -> anyhow::Result<()> {
    if config.has_rules && config.linking.rules.is_some() {
        bail!(Usage(format!("{name} has both `rules` and [[rule]] tables: keep one")));
    }
    if config.linking.addresses.is_empty() {
        bail!(Usage(format!(
            "{name} has no link: give `listen` or `connect`, above the first table"
        )));
    }
    // A worker's commands write to the node's stdout.
    let mut is_stdout_taken = config.workers.iter().any(|(_, worker)| !worker.keep);
    for (place, consumer) in &config.consumers {
        if consumer.out.is_none() && !consumer.database.is_given() && !consumer.ack {
            bail!(Usage(format!("{place}: a consumer needs `out`, `sqlite`, `postgres` or `ack`")));
        }
        if consumer.ack && std::mem::replace(&mut is_stdout_taken, true) {
            bail!(Usage(format!(
                "{place}: `ack` needs the node's stdin and stdout to itself: run it with `oncewire recv`"
            )));
        }
    }
    Ok(())
}

/// The parts that need attention while the node runs, or at its end. The node looks after the rest.
#[derive(Default)]
struct Parts {
    receivers: Vec<Receiver>,
    readers: Vec<Reader>,
    workers: Vec<Workers>,
    members: Vec<Member>,
}

impl Parts {
    fn start(&mut self, node: &Node, config: Config, console: &Console) -> anyhow::Result<()> {
        // Members come first, so that a set knows the consumers here as a member's.
        for (place, args) in config.replicas {
            let member =
                replica::check_args(&args).and_then(|()| Member::start(node, &args, console));
            self.members.push(member.context(place)?);
        }
        // Producers follow consumers, so that every sink has been loaded before the first append.
        for (place, args) in config.consumers {
            match &args.group {
                Some(name) => {
                    drop(group::start(node, &args, name, MaxWait::Endless).context(place)?)
                }
                None => self
                    .receivers
                    .push(Receiver::start(node, &args, MaxWait::Endless).context(place)?),
            }
        }
        for (place, args) in config.relays {
            relay::start(node, &args).context(place)?;
        }
        for (place, args) in config.queues {
            queue::start(node, &args).context(place)?;
        }
        for (place, args) in config.producers {
            if args.database.is_given() {
                database::start(node, &args, MaxWait::Endless).context(place)?;
            } else {
                self.readers.push(send::start(node, args, console).context(place)?);
            }
        }
        for (place, args) in config.workers {
            self.workers.push(Workers::start(node, &args).context(place)?);
        }
        Ok(())
    }

    /// A consumer that halts is told of, and waits for an operator while the rest goes on.
    fn serve(&mut self, node: &Node, console: &Console) -> anyhow::Result<()> {
        say(format_args!("node {:?} is running", node.name()));
        let mut service = Service::ready();
        while service.goes_on() {
            match node.next_event(TICK) {
                Some(Event::ProducerStopped { reason, .. }) => return Err(reason.into()),
                event => event.iter().for_each(|event| console.event(event)),
            }
            for receiver in &mut self.receivers {
                if !receiver.tick()? && !signals::stops_within(TICK) {
                    bail!(
                        "a consumer has `ack`, but the program on the node's stdin and stdout has gone"
                    );
                }
            }
            self.workers.iter_mut().for_each(|workers| workers.tick(node));
        }
        Ok(())
    }

    /// Ends every part, whatever became of the others, and returns the first failure.
    fn finish(self) -> anyhow::Result<()> {
        signals::stop();
        self.workers.iter().for_each(Workers::begin_stop);
        let outcomes = (self.readers.into_iter().map(Reader::join))
            .chain(self.workers.into_iter().map(|workers| workers.finish().map(drop)))
            .chain(self.members.into_iter().map(Member::finish))
            .chain(self.receivers.into_iter().map(Receiver::finish));
        outcomes.fold(Ok(()), Result::and)
    }
}
