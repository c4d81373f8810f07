//! `oncewire inspect`, `verify` and `export`: what a ring's files hold. None of them changes a ring.

use std::fmt::{self, Write as _};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use oncewire::{Inspection, Position, Ring, RingError, Seq};
use serde_json::{Value, json};

use crate::args::{Export, Inspect, Usage, Verify};
use crate::console::say;
use crate::format::Encoder;
use crate::signals;

/// Synced ops cannot be read.
#[derive(Debug)]
pub struct Damaged(String);

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "damage: {}. Restore the directory from a backup, or promote a relay's copy",
            self.0
        )
    }
}

impl std::error::Error for Damaged {}

pub fn inspect(args: &Inspect) -> anyhow::Result<()> {
    report(&args.dir, |dir, ring| {
        if args.json { format!("{}\n", to_json(dir, ring)) } else { describe(dir, ring) }
    })
}

pub fn verify(args: &Verify) -> anyhow::Result<()> {
    report(&args.dir, |dir, ring| match &ring.damage {
        Some(seqs) => format!("{dir:?}: ops {} to {} are damaged\n", seqs.start(), seqs.end()),
        None => match ring.mendable {
            Some(seq) => format!(
                "{dir:?}: ring.synced is damaged at op {seq}, and the next opening mends it from ring.mapped; {}\n",
                retained(ring)
            ),
            None => format!("{dir:?}: intact; {}\n", retained(ring)),
        },
    })
}

pub fn export(args: &Export) -> anyhow::Result<()> {
    let copy = args
        .producer
        .as_ref()
        .map(|producer| Ring::copy_dir(&args.dir, producer))
        .filter(|copy| copy.exists());
    let Ok([dir]) = copy
        .map_or_else(|| rings(&args.dir), |copy| vec![copy])
        .try_into()
        .map(|one: [PathBuf; 1]| one)
    else {
        bail!(Usage(format!(
            "the relay in {:?} has several copies: name one that it has with --producer",
            args.dir
        )));
    };
    let found = Ring::inspect(&dir)?;
    if args.producer.is_some() && found.producer != args.producer {
        bail!("the ring in {dir:?} holds another producer: check the name");
    }
    if let Some(after) = args.after.filter(|&after| after < found.base.seq.0) {
        say(format_args!("ops {} to {} are no longer in the ring", after + 1, found.base.seq));
    }
    let (mut out, mut line) = (BufWriter::new(io::stdout().lock()), Vec::new());
    let mut encoder = Encoder::new(args.format, args.label);
    let exported = Ring::export(&dir, Seq(args.after.unwrap_or(0)), |op| {
        line.clear();
        encoder.encode(op, &mut line);
        if signals::should_stop() {
            Err(io::Error::other("stopped by a signal"))
        } else {
            out.write_all(&line)
        }
    });
    match exported {
        Err(RingError::Io { error, .. }) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        exported => {
            written(out.flush())?;
            Ok(require_intact(&dir, &exported?)?)
        }
    }
}

/// Prints something of each ring at `dir`, and fails afterwards if any is damaged.
fn report(dir: &Path, show: impl Fn(&Path, &Inspection) -> String) -> anyhow::Result<()> {
    let mut damages = Vec::new();
    for dir in rings(dir) {
        match Ring::inspect(&dir) {
            Err(RingError::Unreadable { path, reason, .. }) => {
                damages.push(format!("{path:?}: {reason}"))
            }
            found => {
                let found = found?;
                written(io::stdout().write_all(show(&dir, &found).as_bytes()))?;
                damages.extend(damage(&dir, &found));
            }
        }
    }
    if damages.is_empty() { Ok(()) } else { Err(Damaged(damages.join("; ")).into()) }
}

/// The copies in a relay's directory, or else the directory itself.
pub fn rings(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let mut copies = Vec::from_iter(
        entries.filter(|entry| Ring::is_copy_dir(entry.path())).map(|entry| entry.path()),
    );
    copies.sort();
    if copies.is_empty() { vec![dir.into()] } else { copies }
}

pub fn written(outcome: io::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}

pub fn require_intact(dir: &Path, ring: &Inspection) -> Result<(), Damaged> {
    damage(dir, ring).map_or(Ok(()), |damage| Err(Damaged(damage)))
}

fn damage(dir: &Path, ring: &Inspection) -> Option<String> {
    let seqs = ring.damage.as_ref()?;
    Some(format!("synced ops {} to {} cannot be read in {dir:?}", seqs.start(), seqs.end()))
}

fn retained(ring: &Inspection) -> String {
    let (base, head) = (ring.base.seq.0, ring.head.seq.0);
    if base < head {
        format!("ops {} to {head}", base + 1)
    } else {
        format!("no ops, after op {head}")
    }
}

fn describe(dir: &Path, ring: &Inspection) -> String {
    let mut text = String::new();
    let mut row = |name: &str, value: String| {
        writeln!(text, "{name:<11} {value}").expect("a string can be written")
    };
    let role = match (ring.is_copy, ring.is_member) {
        (true, _) => "a relay's copy",
        (_, true) => "a member of a replica set",
        _ => "the origin",
    };
    row("ring", format!("{dir:?}, {} of {} bytes used", ring.used, ring.capacity));
    row(
        "producer",
        ring.producer.as_ref().map_or("none yet".into(), |name| format!("{name:?}, {role}")),
    );
    row("retained", retained(ring));
    row("head", ring.head.to_string());
    row("synced", ring.synced.to_string());
    ring.epochs
        .iter()
        .for_each(|start| row("epoch", format!("{} begins after op {}", start.epoch, start.seq)));
    for consumer in &ring.consumers {
        let notes =
            [(consumer.is_evicted, ", evicted"), (consumer.holds_tail, ", may hold unsynced ops")];
        let notes = String::from_iter(notes.iter().filter(|note| note.0).map(|note| note.1));
        row(
            "consumer",
            format!(
                "{:?} has op {} durably; {:?}{notes}",
                consumer.name, consumer.progress.durable.seq, consumer.retention
            ),
        );
    }
    ring.superseded.iter().for_each(|by| {
        row("superseded", format!("by epoch {}, which has reached op {}", by.epoch, by.seq))
    });
    ring.damage
        .iter()
        .for_each(|seqs| row("damage", format!("ops {} to {}", seqs.start(), seqs.end())));
    text
}

fn to_json(dir: &Path, ring: &Inspection) -> Value {
    let at = |Position { epoch, seq }| json!({ "term": epoch.term, "ordinal": epoch.ordinal, "seq": seq.0 });
    let consumers = ring.consumers.iter().map(|kept| json!({ "name": kept.name, "durable": at(kept.progress.durable), "evicted": kept.is_evicted, "holds_tail": kept.holds_tail }));
    json!({
            "dir": dir.to_string_lossy(),
            "producer": ring.producer,
            "is_copy": ring.is_copy,
            "is_member": ring.is_member,
            "capacity": ring.capacity,
            "used": ring.used,
            "base": at(ring.base),
            "synced": at(ring.synced),
            "head": at(ring.head),
            "epochs": Vec::from_iter(ring.epochs.iter().copied().map(at)),
            "consumers": Vec::from_iter(consumers),
            "superseded": ring.superseded.map(at),
            "damage": ring.damage.as_ref().map(|seqs| json!({ "first": seqs.start().0, "last": seqs.end().0 })),
    })
}
