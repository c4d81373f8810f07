//! `oncewire members` and `oncewire handover`, which need only the arbiter.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::bail;
use oncewire::replica::Set;
use oncewire::status::{MemberStatus, ReplicaStatus};
use serde_json::json;

use super::arbiter::{self, IfMissing};
use crate::args::{Handover, Members, SetName};
use crate::console::say;
use crate::inspect::written;
use crate::signals;

fn open(SetName { producer, arbiter }: &SetName) -> anyhow::Result<Set> {
    oncewire::check_name(producer)?;
    Ok(Set::new(producer, arbiter::open(arbiter, IfMissing::Fail)?)?)
}

pub fn members(args: &Members) -> anyhow::Result<()> {
    let mut set = open(&args.set)?;
    args.add.iter().try_for_each(|(name, address)| set.add_member(name, address))?;
    args.remove.iter().try_for_each(|name| set.remove_member(name))?;
    if args.accept_loss {
        set.accept_loss()?;
        say(
            "the members may now go on with the best history that is left: `oncewire status` shows when they have",
        );
    }
    let status = set.status()?;
    let text = if args.json { format!("{}\n", to_json(&status)) } else { to_text(&status) };
    written(io::stdout().write_all(text.as_bytes()))
}

fn to_json(status: &ReplicaStatus) -> serde_json::Value {
    let standbys = status.members.iter().filter(|member| member.is_standby);
    let members = status.members.iter().map(|MemberStatus { name, address, is_leaving, .. }| {
        json!({ "name": name, "address": address, "is_leaving": is_leaving })
    });
    json!({
        "producer": status.producer,
        "term": status.term,
        "leader": status.leader,
        "standbys": Vec::from_iter(standbys.map(|member| &member.name)),
        "acks": status.acks,
        "members": Vec::from_iter(members),
    })
}

fn to_text(status: &ReplicaStatus) -> String {
    let ReplicaStatus { producer, term, acks, .. } = status;
    let mut text =
        format!("replica set {producer:?}: term {term}; standbys that must have each op: {acks}\n");
    for member in &status.members {
        let leaving = if member.is_leaving { ", being removed" } else { "" };
        let role = crate::admin::role_of(member, status);
        text += &format!("  {:?} at {}: {role}{leaving}\n", member.name, member.address);
    }
    text
}

pub fn hand_over(Handover { set, to, wait }: &Handover) -> anyhow::Result<()> {
    let (mut set, start) = (open(set)?, Instant::now());
    let mut asked_in = None;
    loop {
        let status = set.status()?;
        if status.leader.as_ref() == Some(to) {
            say(format_args!("{to:?} leads in term {}", status.term));
            return Ok(());
        }
        // A takeover by another member ends the request.
        if asked_in != Some(status.term) && (status.leader.is_some() || asked_in.is_none()) {
            set.set_successor(Some(to))?;
            asked_in = Some(status.term);
        }
        if start.elapsed() >= *wait || signals::stops_within(Duration::from_millis(20)) {
            set.set_successor(None)?;
            bail!(
                "{to:?} has not taken over: `oncewire status` at the leader shows whether it is running and has caught up"
            );
        }
    }
}
