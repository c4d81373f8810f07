//! `oncewire queue` and `oncewire dead`, and the queues of a `send`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use indicatif::HumanCount;
use oncewire::Node;
use oncewire::jobs::{DeadLetter, DeadLetters, Queue, QueueBuilder, Tally};
use xxhash_rust::xxh3::xxh3_128;

use crate::args::{self, Format, QueueRules, Send};
use crate::console::{Console, say};
use crate::database::replica;
use crate::format::json::{Contents, Output};
use crate::inspect::written;
use crate::service::Service;
use crate::signals::{self, TICK};

fn builder(name: &str, rules: &QueueRules) -> QueueBuilder {
    let builder = rules.lease.into_iter().fold(Queue::builder(name), QueueBuilder::lease);
    let builder = rules.attempts.into_iter().fold(builder, QueueBuilder::attempts);
    let builder = rules.capacity.into_iter().fold(builder, QueueBuilder::capacity);
    rules
        .backoff
        .into_iter()
        .fold(builder, |builder, first| builder.backoff(first, first.max(Duration::from_secs(300))))
}

/// A name never becomes a path.
pub fn dir_in(ring: &Path, queue: &str) -> PathBuf {
    ring.join(format!("queue-{:032x}", xxh3_128(queue.as_bytes())))
}

pub fn of_send(node: &Node, args: &Send) -> Result<Vec<Queue>, oncewire::Error> {
    let run = |name: &String| {
        builder(name, &args.queue_rules).from(&args.producer).run(node, dir_in(args.ring(), name))
    };
    args.queue.iter().map(run).collect()
}

pub fn describe(queue: &Queue) -> String {
    let Tally { waiting, leased, completed, dead, .. } = queue.tally();
    let [waiting, leased, completed, dead] = [waiting, leased, completed, dead].map(HumanCount);
    let (name, workers) = (queue.name(), queue.workers().len());
    format!(
        "queue {name:?}: {waiting} waiting, {leased} leased, {completed} completed, {dead} dead; workers: {workers}"
    )
}

pub fn start(node: &Node, args: &args::Queue) -> anyhow::Result<Queue> {
    let builder = args
        .from
        .iter()
        .fold(builder(&args.queue, &args.queue_rules), |builder, pattern| builder.from(pattern));
    let start = args.start;
    Ok(builder.consumer(move |consumer| consumer.start(start)).run(node, &args.dir)?)
}

pub fn run(args: &args::Queue) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    oncewire::check_name(&args.queue)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("queue", &replica(&args.queue), &console)?;
    let queue = start(&node, args)?;
    let mut service = Service::ready();
    // A producer that halts is told of, and the jobs that are here go on.
    while service.goes_on() {
        node.next_event(TICK).inspect(|event| console.event(event));
        console.progress(|| describe(&queue));
    }
    console.remark(describe(&queue));
    Ok(queue.close()?)
}

pub fn dead(args: &args::Dead) -> anyhow::Result<()> {
    if args.queue.is_none() && oncewire::Ring::inspect(&args.dir).is_ok() {
        bail!(args::Usage(format!("{:?} is a ring: name its queue with --queue", args.dir)));
    }
    let dir = args.queue.as_ref().map_or(args.dir.clone(), |name| dir_in(&args.dir, name));
    if let Some(name) = args.queue.as_ref().filter(|_| !dir.exists()) {
        bail!("no `send` has run a queue called {name:?} on {:?}: check both", args.dir);
    }
    let letters = DeadLetters::open(dir)?;
    let (mut out, mut after, mut found, mut done) =
        (BufWriter::new(io::stdout().lock()), None, 0, 0);
    while !signals::should_stop() {
        let mut page = letters.list(after.as_ref())?;
        let Some(last) = page.last() else { break };
        after = Some(last.id.clone());
        page.retain(|letter| args.job.is_empty() || args.job.contains(&letter.id));
        found += page.len() as u64;
        let ids = page.iter().map(|letter| &letter.id);
        if args.replay || args.discard {
            done += if args.replay { letters.replay(ids)? } else { letters.discard(ids)? };
            continue;
        }
        for letter in &page {
            written(out.write_all(&line(letter, args.format)))?;
        }
    }
    written(out.flush())?;
    if args.replay || args.discard {
        say(format_args!(
            "dead letters {}: {done} of {found}",
            if args.replay { "replayed" } else { "discarded" }
        ));
    }
    if found < std::collections::BTreeSet::from_iter(&args.job).len() as u64 {
        bail!("not every job that was named is a dead letter: leave out --job to see which are");
    }
    Ok(())
}

fn line(letter: &DeadLetter, format: Format) -> Vec<u8> {
    let DeadLetter { id, attempts, reason, key, headers, payload, .. } = letter;
    if format == Format::Plain {
        let payload = String::from_utf8_lossy(payload);
        return format!("{id}\t{attempts}\t{reason}\t{}\n", payload.escape_debug()).into();
    }
    let headers = headers.iter().map(|(name, value)| (&**name, &**value));
    let mut output = Output::of_job(id, Contents::new(key.as_deref(), headers, payload));
    output.attempts = Some(*attempts);
    output.reason = Some(reason);
    let mut line = Vec::new();
    output.write(&mut line);
    line
}
