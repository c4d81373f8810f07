//! Compares replica sets of three, all on this machine. `docs/peers.md` has the method.

mod cluster;
mod etcd;
mod figures;
mod jetstream;
mod measure;
mod oncewire;
mod quorum;
mod streams;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use self::figures::{Figures, Row};
use self::measure::measure;
use crate::{Args, results};

pub fn run(args: &Args, scratch: &Path) -> Result<()> {
    let (mut figures, time) = (Figures::default(), args.seconds);
    for _ in 0..args.rounds {
        figures.begin_round();
        let mut rows = Row::ALL;
        fastrand::shuffle(&mut rows);
        for row in rows {
            let dir = tempfile::tempdir_in(scratch)?;
            let measured = match row {
                Row::Jetstream => measure::<jetstream::Jetstream>(dir.path(), time),
                Row::Streams => measure::<streams::Streams>(dir.path(), time),
                Row::Quorum => measure::<quorum::Quorum>(dir.path(), time),
                Row::Etcd => measure::<etcd::Etcd>(dir.path(), time),
                Row::Memory | Row::Disk | Row::Synced => oncewire::measure(row, dir.path(), time),
            };
            let measured = measured.with_context(|| format!("cannot measure {}", row.name()))?;
            eprintln!("{}: {measured:.1?}", row.name());
            figures.add(row, measured);
            // Or the disk would still be busy with this row during the next.
            dir.close()?;
            rustix::fs::sync();
        }
    }
    let machine = results::machine(scratch);
    let text =
        format!("# Replica sets of three\n\n{machine}; {} rounds.\n\n{figures}", args.rounds);
    print!("{text}");
    Ok(fs::write(args.out.join("sets.md"), text)?)
}
