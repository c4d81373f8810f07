//! How a command opens a producer's ring: its size, the release mode, damage, and taking back a lost tail.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use oncewire::{Error, MIB, Node, Producer, Ring};

use crate::args::{Release, Send, Usage};
use crate::console::Console;
use crate::signals::{self, Interrupted, TICK};
use crate::{hints, service};

pub const DEFAULT_RING_SIZE: u64 = 256 * MIB;
/// Long enough for every consumer that is redialling to hear of damage.
const DAMAGE_NOTICE: Duration = Duration::from_secs(3);

pub fn release(args: &Send) -> Result<Release, Usage> {
    match (args.release, args.standby.is_empty()) {
        (Some(Release::Replicated), true) => Err(Usage(
            "--release replicated needs a relay to replicate to: name it with --standby".into(),
        )),
        (Some(Release::Synced | Release::Eager), false) => {
            Err(Usage("--standby means --release replicated: leave out one of the two".into()))
        }
        (_, false) => Ok(Release::Replicated),
        (release, true) => Ok(release.unwrap_or(Release::Synced)),
    }
}

/// Two copies of a producer must be able to link, for one to find that it is superseded. So a node's
/// name has a tag of the host and the ring's path, which is the same at each run.
pub fn tagged(name: &str, path: &std::path::Path) -> String {
    let mut tag = crc32fast::Hasher::new();
    tag.update(rustix::system::uname().nodename().to_bytes());
    tag.update(std::path::absolute(path).unwrap_or_default().as_os_str().as_encoded_bytes());
    with_tag(name, &format!("{:08x}", tag.finalize()))
}

/// Replicas of a command share a database and perhaps a host, and must all be linked. So each run
/// has a random tag, which begins with `r`.
pub fn replica(name: &str) -> String {
    with_tag(name, &format!("r{:07x}", fastrand::u32(..1 << 28)))
}

/// The name is cut so that a certificate's and a command's still fit before it.
fn with_tag(name: &str, tag: &str) -> String {
    format!("{}#{tag}", &name[..name.floor_char_boundary(160)])
}

pub fn refuse_relay_dir(args: &Send) -> anyhow::Result<()> {
    if crate::inspect::rings(args.ring()) != [args.ring()] {
        bail!(Usage(format!(
            "{:?} is a relay's directory: take the producer's copy out of it with `oncewire promote`",
            args.ring()
        )));
    }
    Ok(())
}

/// It adds to `args` the standbys that the ring goes on with.
pub fn open(node: &Node, args: &mut Send, console: &Console) -> anyhow::Result<Producer> {
    refuse_relay_dir(args)?;
    let has_links = !args.linking.addresses.is_empty();
    let ring = Ring::open(args.ring(), args.ring_size.unwrap_or(DEFAULT_RING_SIZE)).inspect_err(
        |error| {
            if has_links && node.report_damage(error) {
                show_events(node, console, DAMAGE_NOTICE, || false);
            }
        },
    )?;
    ring.repairs().iter().for_each(|repair| console.say(repair));
    keep_standbys(&ring, args, console);
    let recovery = node.recover(&args.producer, set_up(ring, args, console)?)?;
    if has_links && !recovery.silent().is_empty() {
        console.say(format_args!(
            "the ring may have lost unsynced ops; asking {:?} for them",
            recovery.silent()
        ));
        service::still_starting("waiting for consumers to hand back ops", args.hand_back_timeout);
        show_events(node, console, args.hand_back_timeout, || recovery.silent().is_empty());
    }
    let silent = recovery.silent();
    if !silent.is_empty() && signals::should_stop() {
        bail!(Interrupted(format!(
            "stopped while waiting for {silent:?}: nothing is lost, and the next run asks them again"
        )));
    }
    if !silent.is_empty() && args.abandon {
        console.say(format_args!("abandoning {silent:?}"));
    }
    let producer = match if args.abandon { recovery.abandon() } else { recovery.finish() } {
        Err(error @ Error::Silent { .. }) => {
            return Err(error).context("cannot open without a link to them, or --abandon");
        }
        producer => producer?,
    };
    if let Some(seqs) = producer.handed_back() {
        console.say(format_args!(
            "ops {} to {} were lost from the ring, and have been handed back",
            seqs.start(),
            seqs.end()
        ));
    }
    hints::watch_arrivals(node, &args.producer, args.consumers.named(), &args.standby);
    Ok(producer)
}

/// A flag that is left out by mistake must not drop the protection that a standby gives.
fn keep_standbys(ring: &Ring, args: &mut Send, console: &Console) {
    let (mut last, forgotten) = (ring.last_standbys(), args.consumers.forgotten());
    last.retain(|name| !forgotten.contains(name) && !args.standby.contains(name));
    if last.is_empty() {
        return;
    }
    let names = Vec::from_iter(last.iter().map(|name| format!("{name:?}"))).join(" and ");
    if args.standby.is_empty() && args.release.is_none() {
        console.say(format_args!(
            "the ring last ran with --standby for {names}, and goes on so. To do without, give --release synced"
        ));
        args.standby = last;
    } else {
        console.say(format_args!(
            "{names} will not stand by any more. A former standby still has ops kept for it, until you give --forget"
        ));
    }
}

fn set_up(mut ring: Ring, args: &Send, console: &Console) -> anyhow::Result<Ring> {
    note_kept_size(&ring, args.ring_size, console);
    args.consumers
        .expected()
        .iter()
        .chain(&args.queue)
        .try_for_each(|consumer| ring.expect_consumer(consumer))?;
    let standbys = Vec::from_iter(args.standby.iter().map(String::as_str));
    ring.set_release(match release(args)? {
        Release::Synced => oncewire::Release::Synced,
        Release::Eager => oncewire::Release::Eager,
        Release::Replicated => oncewire::Release::Replicated(&standbys),
    })?;
    forget(&mut ring, &args.consumers.forgotten(), console);
    Ok(ring)
}

/// Says so if a ring that exists has another size than was asked for.
pub fn note_kept_size(ring: &Ring, asked: Option<u64>, console: &Console) {
    if asked.is_some_and(|size| size != ring.capacity()) {
        console.say(format_args!(
            "the ring keeps the {} bytes that it was made with: `oncewire resize` changes that",
            ring.capacity()
        ));
    }
}

pub fn forget(ring: &mut Ring, consumers: &[String], console: &Console) {
    for consumer in consumers.iter().filter(|consumer| !ring.forget_consumer(consumer)) {
        console.say(format_args!(
            "consumer {consumer:?} is not registered, so there is nothing to forget"
        ));
    }
}

fn show_events(node: &Node, console: &Console, at_most: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while start.elapsed() < at_most && !is_done() && !signals::should_stop() {
        node.next_event(TICK / 10).inspect(|event| console.event(event));
    }
}
