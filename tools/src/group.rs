//! `oncewire recv --group` and `oncewire replay`.

use anyhow::{Context, bail};
use oncewire::Node;
use oncewire::groups::{Member, MemberBuilder};
use oncewire_postgres::PostgresGroup;
use oncewire_sqlite::SqliteGroup;

use crate::args::{OnFork, Recv, Replay, Usage};
use crate::console::{Console, say};
use crate::database::{MaxWait, failed, reach};
use crate::opening::replica;
use crate::service::Service;
use crate::signals::TICK;

/// All of a member but its store.
pub fn builder(args: &Recv, group: &str) -> anyhow::Result<MemberBuilder> {
    if args.on_fork == OnFork::RollBack {
        bail!(Usage("a group's partitions share one inbox, so none can roll back: use --on-fork halt or continue".into()));
    }
    let builder =
        args.from.iter().fold(Member::builder(group), |builder, pattern| builder.from(pattern));
    let builder = args.partitions.into_iter().fold(builder, MemberBuilder::partitions);
    let builder = args.lease.into_iter().fold(builder, MemberBuilder::lease);
    Ok(builder.filter(args.filter()).consumer(crate::recv::setup(args)))
}

pub fn start(node: &Node, args: &Recv, group: &str, max_wait: MaxWait) -> anyhow::Result<Member> {
    let builder = builder(args, group)?;
    let member = match &args.database.sqlite {
        Some(path) => builder.run(node, SqliteGroup::inbox(path).map_err(failed)?)?,
        None => {
            builder.run(node, reach(max_wait, || PostgresGroup::inbox(args.database.url()))?)?
        }
    };
    args.database.warn_of_outdated_inbox();
    Ok(member)
}

pub fn recv(args: &Recv, group: &str) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    oncewire::check_name(group)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("recv", &replica(group), &console)?;
    let member = start(&node, args, group, MaxWait::Brief)?;
    let (mut last, mut told) = (Vec::new(), Vec::new());
    let mut service = Service::ready();
    while service.goes_on() {
        let event = node.next_event(TICK);
        let partitions = member.partitions();
        if let Some(halt) = partitions.values().flatten().find_map(|producer| producer.halt.clone())
        {
            return Err(halt).context(format!("group {group:?} stops (after a gap, `oncewire replay --start earliest` gets it going)"));
        }
        event
            .iter()
            .filter(|event| !matches!(event, oncewire::Event::Halted { .. }))
            .for_each(|event| console.event(event));
        let now = Vec::from_iter(partitions.keys().copied());
        if now == std::mem::replace(&mut last, now.clone()) && now != told {
            console.remark(format_args!("partitions here: {now:?}"));
            told = now;
        }
        console.progress(|| {
            format!("partitions: {}, links: {}", partitions.len(), node.peers().len())
        });
    }
    // Its node takes it out of the group in any case, if the database answers.
    let _ = member.leave(20 * TICK);
    Ok(())
}

pub fn replay(args: &Replay) -> anyhow::Result<()> {
    oncewire::check_name(&args.group)?;
    let outcome = match &args.database.sqlite {
        Some(path) => SqliteGroup::replay(path, &args.group, args.start),
        None => PostgresGroup::replay(args.database.url(), &args.group, args.start),
    };
    outcome
        .map(|()| say(format_args!("group {:?} begins again from there", args.group)))
        .map_err(failed)
}
