//! `oncewire replica`: one member of a replica set.

use std::time::Duration;

use anyhow::bail;
use indicatif::HumanCount;
use oncewire::replica::{Replica, ReplicaBuilder};
use oncewire::{Event, Node, Ring};

use super::arbiter::{self, IfMissing};
use crate::args::{self, Usage};
use crate::console::{Console, say};
use crate::opening::{self, DEFAULT_RING_SIZE};
use crate::service::Service;
use crate::signals::TICK;

/// How long a leader that has been told to stop waits for another member to take over.
const HANDOVER_WAIT: Duration = Duration::from_secs(5);

pub fn run(args: &args::Replica) -> anyhow::Result<()> {
    check_args(args)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("replica", &args.set.producer, &console)?;
    let member = Member::start(&node, args, &console)?;

    let mut service = Service::ready();
    while service.goes_on() {
        match node.next_event(TICK) {
            Some(Event::ProducerStopped { reason, .. }) => return Err(reason.into()),
            Some(event) => console.event(&event),
            None => {}
        }
        console.progress(|| {
            let status = member.replica.status();
            let leader = status.leader.map_or("nobody".into(), |leader| format!("{leader:?}"));
            format!(
                "{leader} leads in term {}; released {}",
                status.term,
                HumanCount(status.released)
            )
        });
    }
    member.finish()
}

pub fn check_args(args: &args::Replica) -> anyhow::Result<()> {
    oncewire::check_name(&args.set.producer)?;
    if args.linking.node.is_none() || args.linking.addresses.listen.is_empty() {
        bail!(Usage(
            "the other members know a member by its name, and dial it: give --node and --listen"
                .into()
        ));
    }
    Ok(())
}

/// All but the arbiter.
pub fn builder(
    node: &Node,
    args: &args::Replica,
    mut ring: Ring,
) -> anyhow::Result<ReplicaBuilder> {
    args.consumers.expected().iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
    let builder = node.replica(&args.set.producer, ring).members(args.member.clone());
    let builder = args.from.iter().fold(builder, |builder, pattern| builder.writers(pattern));
    let builder = args.acks.into_iter().fold(builder, |builder, acks| builder.acks(acks));
    Ok(if args.synced { builder.synced() } else { builder })
}

pub struct Member {
    replica: Replica,
    node: String,
}

impl Member {
    /// The arguments must have been [checked](check_args).
    pub fn start(node: &Node, args: &args::Replica, console: &Console) -> anyhow::Result<Self> {
        let arbiter = arbiter::open(&args.set.arbiter, IfMissing::Make)?;
        let mut ring = Ring::open(&args.ring, args.ring_size.unwrap_or(DEFAULT_RING_SIZE))?;
        ring.repairs().iter().for_each(|repair| console.say(repair));
        opening::note_kept_size(&ring, args.ring_size, console);
        opening::forget(&mut ring, &args.consumers.forgotten(), console);
        let replica = builder(node, args, ring)?.arbiter(arbiter).join()?;
        if args.restore_record {
            replica.restore_record(&mut arbiter::open(&args.set.arbiter, IfMissing::Make)?)?;
        }
        Ok(Self { replica, node: node.name().into() })
    }

    /// A leader hands over first.
    pub fn finish(self) -> anyhow::Result<()> {
        let status = self.replica.status();
        let can_hand_over = status.problems.is_empty()
            && status.members.iter().any(|member| member.is_standby && member.is_linked);
        if status.leader == Some(self.node)
            && can_hand_over
            && let Err(error) = self.replica.hand_over(None, HANDOVER_WAIT)
        {
            say(format_args!(
                "no member has taken over ({error}), so the set pauses until one does"
            ));
        }
        Ok(self.replica.close()?)
    }
}
