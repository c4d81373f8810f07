//! `oncewire queue`, and the queues of a `send`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::HumanCount;
use oncewire::Node;
use oncewire::jobs::{Queue, QueueBuilder, Tally};
use xxhash_rust::xxh3::xxh3_128;

use crate::admin;
use crate::args::{self, QueueRules, Send};
use crate::console::{Console, say};
use crate::opening::replica;
use crate::service::Service;
use crate::signals::TICK;

fn builder(name: &str, rules: &QueueRules) -> QueueBuilder {
    let queue = name.to_owned();
    let builder = Queue::builder(name).on_death(move |id, reason| {
        let reason = reason.replace(char::is_control, " ");
        say(format_args!("job {id} of queue {queue:?} is dead: {reason}"));
    });
    let builder = rules.lease.into_iter().fold(builder, QueueBuilder::lease);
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
        let dir = dir_in(args.ring(), name);
        let queue = builder(name, &args.queue_rules).from(&args.producer).run(node, &dir);
        queue.inspect(|queue| admin::add_queue(queue, &dir))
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
    let queue = builder.consumer(move |consumer| consumer.start(start)).run(node, &args.dir)?;
    admin::add_queue(&queue, &args.dir);
    Ok(queue)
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
