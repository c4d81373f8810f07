//! `oncewire send`: lines into a ring, and the ring to its consumers.
//!
//! One thread reads the input and appends, while the main thread minds the node's events. At a stop
//! the node outlives that thread, so that what has been read can still be appended.

mod appender;
mod follow;
mod input;
mod laggards;
#[cfg(target_os = "linux")]
mod pipe;
mod resume;
mod socket;
mod stream;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use indicatif::HumanCount;
use oncewire::jobs::{Queue, Tally};
use oncewire::{Event, Node, Until, WaitError};

use self::appender::{Appender, Progress, Role};
pub use self::input::check;
use self::input::{Ending, Input};
use crate::args::Send;
use crate::console::{Console, say};
use crate::format::Decoder;
use crate::service::Service;
use crate::signals::{self, Interrupted, TICK};
use crate::{opening, queue};

/// How long a stop waits for a reader that is stuck in its file system.
const STUCK: Duration = Duration::from_secs(10);

/// The thread that reads a producer's input.
pub struct Reader(mpsc::Receiver<anyhow::Result<()>>);

impl Reader {
    fn spawn(
        read: impl FnOnce() -> anyhow::Result<()> + std::marker::Send + 'static,
    ) -> std::io::Result<Self> {
        let (report, outcome) = mpsc::channel();
        thread::Builder::new().name("oncewire-input".into()).spawn(move || report.send(read()))?;
        Ok(Self(outcome))
    }

    /// Waits for it to end, after a stop.
    pub fn join(self) -> anyhow::Result<()> {
        self.0.recv_timeout(STUCK).context("the input's reader has not come to an end")?
    }
}

/// Refuses what can be refused before a ring is made.
pub fn check_args(args: &Send) -> anyhow::Result<()> {
    let expected = args.consumers.expected();
    let mut names = expected.iter().chain(&args.queue).chain(&args.standby).chain([&args.producer]);
    names.try_for_each(|name| oncewire::check_name(name))?;
    opening::release(args)?;
    Decoder::new(args)?;
    Ok(())
}

pub fn run(mut args: Send) -> anyhow::Result<()> {
    if !args.no_wait {
        args.linking.addresses.require(", or --no-wait to fill the ring only")?;
    }
    let console = Console::new(args.linking.verbose);
    check_args(&args)?;
    let input = Input::open(&args, Role::Command)?;
    // A command that would end by itself has failed if it is stopped with lines to go.
    let is_service = args.stay || input.is_endless();
    let node =
        args.linking.node("send", &opening::tagged(&args.producer, args.ring()), &console)?;
    let producer = opening::open(&node, &mut args, &console).map_err(|error| {
        if !is_service && error.is::<Interrupted>() { anyhow!(error.to_string()) } else { error }
    })?;
    let queues = if args.no_wait { Vec::new() } else { queue::of_send(&node, &args)? };

    let progress = Arc::<Progress>::default();
    let mut appender = Appender::new(producer, args, Role::Command, progress.clone())?;
    let reader = Reader::spawn(move || {
        match input.feed(&mut appender)? {
            Ending::Exhausted => serve(&mut appender, &queues)?,
            Ending::Stopped { unsent: None } => {}
            Ending::Stopped { unsent: Some(reason) } if is_service => say(reason),
            Ending::Stopped { unsent: Some(reason) } => bail!(reason),
        }
        Ok(appender.producer.close()?)
    })?;

    let (mut service, mut outcome) = (Service::ready(), Err(RecvTimeoutError::Timeout));
    while matches!(outcome, Err(RecvTimeoutError::Timeout)) && service.goes_on() {
        outcome = reader.0.recv_timeout(TICK);
        while let Some(event) = node.next_event(Duration::ZERO) {
            match event {
                Event::ProducerStopped { reason, .. } => return Err(reason.into()),
                event => console.event(&event),
            }
        }
        console.progress(|| {
            format!(
                "{} ops appended{}",
                HumanCount(progress.appended()),
                progress.waiting_for.lock()
            )
        });
    }
    drop(service);
    outcome.unwrap_or_else(|_| reader.join())?;
    if signals::should_stop() {
        console.remark(format_args!(
            "stopped after op {}; the ring keeps what is not delivered yet",
            progress.appended()
        ));
    }
    Ok(())
}

/// A producer of `oncewire run`, which is served for as long as the node lives. If its input fails,
/// that shows in the node's status.
pub fn start(node: &Node, mut args: Send, console: &Console) -> anyhow::Result<Reader> {
    check_args(&args)?;
    let input = Input::open(&args, Role::Node)?;
    let producer = opening::open(node, &mut args, console)?;
    queue::of_send(node, &args)?;
    let mut appender = Appender::new(producer, args, Role::Node, Arc::default())?;
    Ok(Reader::spawn(move || {
        match input.feed(&mut appender) {
            Ok(Ending::Stopped { unsent: Some(reason) }) => say(reason),
            Ok(_) => {}
            Err(error) if signals::should_stop() => return Err(error),
            Err(error) => appender.set_stall(Some(format!(
                "its input is read no more until the node is restarted: {error:#}"
            ))),
        }
        Ok(())
    })?)
}

/// What follows the end of the input. A stop cuts it short, and the ring keeps the rest.
fn serve(appender: &mut Appender, queues: &[Queue]) -> anyhow::Result<()> {
    if appender.args.stay {
        signals::stops_within(Duration::MAX);
    } else if !appender.args.no_wait {
        deliver(appender)?;
        queues.iter().for_each(|queue| await_jobs(appender, queue));
    }
    Ok(())
}

fn deliver(appender: &mut Appender) -> anyhow::Result<()> {
    while !signals::should_stop() {
        match appender.producer.wait(appender.producer.appended(), Until::Durable, 4 * TICK) {
            Err(WaitError::TimedOut) => {}
            Err(WaitError::Halted(_)) => thread::sleep(TICK),
            outcome => return Ok(outcome?),
        }
        appender.note_laggards()?;
    }
    Ok(())
}

fn await_jobs(appender: &Appender, queue: &Queue) {
    while !matches!(queue.tally(), Tally { waiting: 0, leased: 0, .. }) {
        *appender.progress.waiting_for.lock() = format!("; {}", queue::describe(queue));
        if signals::stops_within(TICK) {
            return;
        }
    }
    if queue.tally().dead > 0 {
        say(format_args!(
            "{}. To see the dead: oncewire dead {:?} --queue {:?}",
            queue::describe(queue),
            appender.args.ring(),
            queue.name()
        ));
    }
}
