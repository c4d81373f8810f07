//! `oncewire relay`: a copy of every producer in reach, served onward.

use oncewire::{Consumer, Event, MIB, Node, Ring};

use crate::args::{OnFork, Relay, Usage};
use crate::console::{Console, say};
use crate::recv::show_progress;
use crate::service::Service;
use crate::signals::TICK;

pub const DEFAULT_RING_SIZE: u64 = 64 * MIB;

pub fn start(node: &Node, args: &Relay) -> anyhow::Result<Consumer> {
    args.consumers
        .forgotten()
        .iter()
        .chain([&args.name])
        .try_for_each(|name| oncewire::check_name(name))?;
    if args.on_fork == OnFork::Continue {
        anyhow::bail!(Usage(
            "a relay's copy holds one history: use --on-fork halt or roll-back".into()
        ));
    }
    let builder =
        args.from.iter().fold(node.relay(&args.name), |builder, pattern| builder.from(pattern));
    let builder = args
        .consumers
        .expected()
        .iter()
        .fold(builder, |builder, consumer| builder.expect_consumer(consumer));
    let builder =
        if args.on_fork == OnFork::RollBack { builder.roll_back_forks() } else { builder };
    let (forgotten, size) = (args.consumers.forgotten(), args.ring_size);
    let builder = builder.setup(move |producer, ring| {
        ring.repairs().iter().for_each(say);
        if size.is_some_and(|size| size != ring.capacity()) {
            say(format_args!(
                "the copy of {producer:?} keeps the {} bytes that it was made with",
                ring.capacity()
            ));
        }
        for consumer in forgotten.iter().filter(|consumer| !ring.forget_consumer(consumer)) {
            say(format_args!(
                "consumer {consumer:?} is not registered with the copy of {producer:?}"
            ));
        }
    });
    Ok(builder.start(args.start).run(&args.dir, size.unwrap_or(DEFAULT_RING_SIZE))?)
}

pub fn run(args: &Relay) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    oncewire::check_name(&args.name)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("relay", &args.name, &console)?;
    let relay = start(&node, args)?;

    let mut service = Service::ready();
    // A producer that halts is told of, and the others go on.
    while service.goes_on() {
        match node.next_event(TICK) {
            Some(Event::ProducerStopped { reason, .. }) => return Err(reason.into()),
            Some(Event::Halted { consumer, halt, .. }) if consumer == args.name => {
                let dir = Ring::copy_dir(&args.dir, halt.producer());
                console.say(format_args!(
                    "{}. This relay's sink for it is {dir:?}",
                    crate::advice::explain_halt(&halt)
                ));
            }
            Some(event) => console.event(&event),
            None => {}
        }
        show_progress(&node, &relay, &console);
    }
    Ok(())
}
