//! `oncewire relay`: a copy of every producer in reach, served onward.

use oncewire::Event;

use crate::args::Relay;
use crate::console::Console;
use crate::recv::follow;

pub fn run(args: &Relay) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    let console = Console::new(args.linking.verbose);
    oncewire::check_name(&args.name)?;
    let node = args.linking.node("relay", &args.name)?;
    console.listening(&node, &args.linking.addresses.listen);
    let builder =
        args.from.iter().fold(node.relay(&args.name), |builder, pattern| builder.from(pattern));
    let builder =
        args.expect.iter().fold(builder, |builder, consumer| builder.expect_consumer(consumer));
    let forgotten = args.forget.clone();
    let builder = builder
        .setup(move |_, ring| forgotten.iter().for_each(|consumer| ring.forget_consumer(consumer)));
    let relay = builder.start(args.start).run(&args.dir, args.ring_size)?;
    follow(&node, &relay, &console, |event| match event {
        Some(Event::ProducerStopped { reason, .. }) => Err(reason.clone().into()),
        _ => Ok(true),
    })
}
