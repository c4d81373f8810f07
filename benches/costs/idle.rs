//! One poll of a node that has many idle things, against one of an empty node.

use std::time::{Duration, Instant};

use oncewire::task::{Next, Place, Task};
use oncewire::{Driver, Fault, Node};

use crate::support::{compare, discard, quiet, small_producer};

const COUNT: usize = 4000;
const LINKS: usize = 1000;

struct Sleeper;

impl Task for Sleeper {
    fn step(&mut self, _: &Node, now: Instant) -> Result<Next, Fault> {
        Ok(Next::At(now + Duration::from_secs(3600)))
    }
}

/// The microseconds that a poll takes, on average.
fn poll_for(time: Duration, driver: &mut Driver) -> f64 {
    let (start, mut polls) = (Instant::now(), 0);
    while start.elapsed() < time {
        (0..20).for_each(|_| driver.poll(Duration::ZERO).unwrap());
        polls += 20;
    }
    start.elapsed().as_secs_f64() * 1e6 / f64::from(polls)
}

fn measure<T>(what: &str, fill: impl FnOnce(&Node, &mut Driver) -> T) {
    let [(node, mut full), (_node, mut empty)] =
        ["full", "empty"].map(|name| quiet(name).listen("127.0.0.1:0").build().unwrap());
    let _kept = fill(&node, &mut full);
    poll_for(Duration::from_secs(1), &mut full);
    let round = Duration::from_millis(40);
    let what = format!("µs for a poll with {what}, against none");
    compare(&what, 11, || poll_for(round, &mut full), || poll_for(round, &mut empty));
    drop(full);
}

pub fn run() {
    let names = || (0..COUNT).map(|number| format!("x{number}"));
    measure("4,000 producers", |node, _| {
        Vec::from_iter(names().map(|name| small_producer(node, &name)))
    });
    measure("4,000 consumers", |node, _| {
        Vec::from_iter(names().map(|name| discard(node.consumer(&name).inline())))
    });
    measure("4,000 tasks", |node, _| {
        names().for_each(|name| node.task(&name, Place::Loop).run(Sleeper).unwrap())
    });
    measure("1,000 links, each subscribed", |node, driver| {
        let consumer = discard(node.consumer("c").inline());
        let peers = Vec::from_iter(names().take(LINKS).map(|name| {
            let peer = quiet(&name).connect(node.local_addrs()[0]).spawn().unwrap();
            driver.poll(Duration::ZERO).unwrap();
            (small_producer(&peer, &name), peer)
        }));
        while consumer.producers().len() < LINKS {
            driver.poll(Duration::from_millis(10)).unwrap();
        }
        peers
    });
}
