//! The commands that change a ring at rest: `promote`, `demote`, `mend` and `resize`.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, bail};
use oncewire::{Ring, RingError};

use crate::args::{Demote, Mend, Promote, Resize};
use crate::console::say;

pub fn promote(args: &Promote) -> anyhow::Result<()> {
    let Promote { producer, ring: place, term, .. } = args;
    oncewire::check_name(producer)?;
    let from = args.dir.as_ref().map_or_else(|| place.clone(), |dir| Ring::copy_dir(dir, producer));
    if let Some(dir) = args.dir.as_ref().filter(|_| !from.exists()) {
        bail!(
            "the relay in {dir:?} has no copy of {producer:?}, or that has been promoted already: `oncewire inspect` shows what it has"
        );
    }
    let (mut ring, owner) = open(&from, place)?;
    if owner != *producer {
        bail!(
            "the ring in {from:?} belongs to producer {owner:?}, not {producer:?}: check the name"
        );
    }
    ring.promote(*term)?;
    relocate(&from, place)?;
    say(format_args!(
        "{place:?} is now the ring of {producer:?}, under term {term} and after op {}: run `oncewire send` on it",
        ring.appended()
    ));
    Ok(())
}

pub fn demote(args: &Demote) -> anyhow::Result<()> {
    let place = Ring::copy_dir(&args.dir, &owner(&args.ring)?);
    let (mut ring, producer) = open(&args.ring, &place)?;
    ring.demote()?;
    relocate(&args.ring, &place)?;
    say(format_args!(
        "the relay in {:?} now has a copy of {producer:?} up to op {}: run it with --on-fork roll-back",
        args.dir,
        ring.appended()
    ));
    Ok(())
}

pub fn mend(args: &Mend) -> anyhow::Result<()> {
    let ring = Ring::mend(&args.dir)?;
    ring.repairs().iter().for_each(say);
    say(format_args!(
        "the ring in {:?} can be opened, and ends with op {}",
        args.dir,
        ring.appended()
    ));
    Ok(())
}

fn owner(dir: &Path) -> Result<String, RingError> {
    Ring::inspect(dir)?.producer.ok_or_else(|| RingError::Missing(dir.into()))
}

/// Locks a ring that is to move to `to`, and finds its producer.
fn open(from: &Path, to: &Path) -> anyhow::Result<(Ring, String)> {
    let is_free =
        to.read_dir().map_or_else(|_| !to.exists(), |mut entries| entries.next().is_none());
    if from != to && !is_free {
        bail!("{to:?} exists already: move it away, or choose another place");
    }
    let ring = Ring::open_existing(from)?;
    ring.repairs().iter().for_each(say);
    Ok((ring, owner(from)?))
}

fn relocate(from: &Path, to: &Path) -> anyhow::Result<()> {
    let rename = || -> io::Result<()> {
        let (from, to) = (std::path::absolute(from)?, std::path::absolute(to)?);
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::rename(&from, &to)?;
        let mut parents =
            to.ancestors().skip(1).chain(from.parent()).filter_map(|dir| File::open(dir).ok());
        parents.try_for_each(|dir| {
            dir.sync_all().or_else(|error| {
                if error.kind() == io::ErrorKind::InvalidInput { Ok(()) } else { Err(error) }
            })
        })
    };
    rename().with_context(|| {
        format!("the ring has its new role, but must be moved from {from:?} to {to:?} by hand")
    })
}

pub fn resize(args: &Resize) -> anyhow::Result<()> {
    let ring = Ring::resize(&args.ring, args.ring_size)?;
    ring.repairs().iter().for_each(say);
    say(format_args!("the ring has {} bytes, and ends at op {}", ring.capacity(), ring.appended()));
    Ok(())
}
