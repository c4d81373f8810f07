//! `oncewire recv`: ops as lines, on stdout or exactly once in a file; or as rows in a database.

mod ack;
mod file;
mod stdout;

use std::io::{self, IsTerminal};

use anyhow::{Context, bail};
use indicatif::HumanCount;
use oncewire::{Consumer, ConsumerBuilder, Event, Node};

use self::ack::Acknowledged;
use self::file::RotatedFile;
use self::stdout::Stdout;
use crate::args::{Format, OnFork, Recv, Usage};
use crate::console::Console;
use crate::database::MaxWait;
use crate::format::Encoder;
use crate::service::Service;
use crate::signals::TICK;

/// A file that is rotated at just the wrong moment fails once. One that fails so often in a row needs an operator.
const MAX_FILE_FAILURES: u32 = 3;

/// A running consumer, and what its output needs besides.
pub struct Receiver {
    consumer: Consumer,
    output: Output,
}

enum Output {
    /// One that fails is tried again for as long as it takes.
    Database,
    File(RotatedFile),
    Stdout(stdout::Failure),
    Acknowledged(Acknowledged),
}

pub fn setup(args: &Recv) -> impl Fn(ConsumerBuilder) -> ConsumerBuilder + use<> {
    let (start, retention, window) = (args.start, args.retention(), args.window);
    let on_fork = match args.on_fork {
        OnFork::Halt => oncewire::OnFork::Halt,
        OnFork::Continue => oncewire::OnFork::Continue,
        OnFork::RollBack => oncewire::OnFork::RollBack,
    };
    move |builder| {
        window
            .into_iter()
            .fold(builder, |builder, bytes| builder.window(bytes as usize))
            .on_fork(on_fork)
            .start(start)
            .retention(retention)
    }
}

/// All of a consumer but its sink.
pub fn builder(node: &Node, args: &Recv) -> ConsumerBuilder {
    let builder = node.consumer(args.consumer());
    let builder = args.from.iter().fold(builder, |builder, pattern| builder.from(pattern));
    setup(args)(builder).filter(args.filter())
}

/// Refuses what can be refused before a file is made.
pub fn check_args(args: &Recv) -> anyhow::Result<()> {
    oncewire::check_name(args.consumer())?;
    let refusal = match args.on_fork {
        OnFork::RollBack if args.out.is_none() && !args.database.is_given() => {
            "what has gone to stdout cannot be rolled back: give --out FILE, or another --on-fork"
        }
        OnFork::Continue if args.ack => {
            "--ack names ops by their seqs, which continuing after a fork would use twice: use --on-fork halt"
        }
        _ => return Ok(()),
    };
    bail!(Usage(refusal.into()))
}

impl Receiver {
    pub fn start(node: &Node, args: &Recv, max_wait: MaxWait) -> anyhow::Result<Self> {
        check_args(args)?;
        let usual = if args.ack && !args.label { Format::Json } else { Format::Plain };
        let (builder, encoder) =
            (builder(node, args), Encoder::new(args.format.unwrap_or(usual), args.label));
        let (consumer, output) = if args.database.is_given() {
            (builder.run(args.database.inbox(max_wait)?)?, Output::Database)
        } else if let Some(path) = &args.out {
            let file = RotatedFile::open(path, encoder)?;
            (builder.run(file.clone())?, Output::File(file))
        } else if args.ack {
            let (pipe, sink) = Acknowledged::start(node, args, encoder)?;
            (builder.resume_from_holder().run(sink)?, Output::Acknowledged(pipe))
        } else {
            let sink = Stdout::new(encoder);
            let failure = sink.failure();
            (builder.run(sink)?, Output::Stdout(failure))
        };
        Ok(Self { consumer, output })
    }

    /// Does what is due, and returns false once the program that reads the ops has gone.
    pub fn tick(&mut self) -> anyhow::Result<bool> {
        match &mut self.output {
            Output::Database => Ok(true),
            Output::File(file) => {
                file.tick();
                Ok(true)
            }
            Output::Stdout(failure) => failure.is_open(),
            Output::Acknowledged(pipe) => pipe.is_open(),
        }
    }

    /// Syncs what has been committed, and tells the holders.
    pub fn finish(self) -> anyhow::Result<()> {
        match self.output {
            // Either may never answer.
            Output::Database | Output::Stdout(_) => Ok(()),
            Output::File(_) | Output::Acknowledged(_) => Ok(self.consumer.close()?),
        }
    }
}

pub fn run(args: &Recv) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    check_args(args)?;
    let mut console = Console::new(args.linking.verbose);
    let is_on_stdout = args.out.is_none() && !args.database.is_given();
    if is_on_stdout && io::stdout().is_terminal() {
        console.hide_progress();
    }
    let member = if args.database.is_given() {
        crate::opening::replica(args.consumer())
    } else {
        args.consumer().into()
    };
    let node = args.linking.node("recv", &member, &console)?;
    let mut receiver = Receiver::start(&node, args, MaxWait::Brief)?;
    let outcome = follow(&node, &mut receiver, &console);
    let finished = receiver.finish();
    outcome.and(finished)
}

/// Shows events and progress until a stop, a halt, or the end of the output.
fn follow(node: &Node, receiver: &mut Receiver, console: &Console) -> anyhow::Result<()> {
    let mut service = Service::ready();
    while service.goes_on() {
        let event = node.next_event(TICK);
        if !receiver.tick()? {
            break;
        }
        let consumer = &receiver.consumer;
        if let Output::File(file) = &receiver.output
            && let Some(reason) = file.failed(MAX_FILE_FAILURES)
        {
            bail!(
                "{reason}. Mend that and run again: ops that were not synced there are sent again"
            );
        }
        match event {
            Some(Event::Halted { consumer: name, .. }) if name == consumer.name() => {}
            event => event.iter().for_each(|event| console.event(event)),
        }
        if let Some(halt) = consumer.producers().into_iter().find_map(|producer| producer.halt) {
            return Err(halt).context(format!(
                "consumer {:?} stops (add its --consumer, sink and link to the command that follows)",
                consumer.name()
            ));
        }
        show_progress(node, consumer, console);
    }
    Ok(())
}

pub fn show_progress(node: &Node, consumer: &Consumer, console: &Console) {
    console.progress(|| {
        let producers = consumer.producers();
        let ops = producers.iter().map(|producer| producer.progress.committed.seq.0).sum();
        format!(
            "{} ops committed; producers: {}, links: {}",
            HumanCount(ops),
            producers.len(),
            node.peers().len()
        )
    });
}
