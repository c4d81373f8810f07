//! Works out from the journal and the files where a sink stands. Nothing here writes.
//!
//! | the file at the sink's path | then |
//! | --- | --- |
//! | has what the last sync speaks of | go on after the last commit that it bears out |
//! | is empty or missing, and the old one or a copy is in the directory | it was rotated: settle that, and go on here |
//! | is empty, and the old one is gone | it was rotated: go on from the last sync |
//! | anything else | refuse |

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::journal::{Entry, Lengths, Lineage, Stored};
use super::output::{self, Output, checksum};
use crate::consume::Checkpoint;

pub(super) const NO_POSITIONS: &str =
    "they are missing or damaged, and it is not empty or has been used";

/// The lengths of the files, and the positions that go with them.
#[derive(Clone, Default)]
pub(super) struct State {
    pub end: Lengths,
    pub checkpoint: Checkpoint,
    pub lineage: Lineage,
}

pub(super) enum Verdict {
    /// The file is the one that the journal speaks of.
    Same(State),
    /// That one now lies at this path.
    Rotated(State, PathBuf),
    /// That one is gone. Unless it had been closed, it may hold ops that come after the state.
    Gone { state: State, is_closed: bool },
    /// Why the file and its positions do not go together.
    Mismatch(&'static str),
}

pub(super) struct Finding {
    pub verdict: Verdict,
    /// Whether the journal has lost its last sync, so that the copy of that was used.
    pub is_from_copy: bool,
}

/// `output` is what lies at `path`, if anything does.
pub(super) fn examine(
    stored: Option<&Stored>,
    path: &Path,
    output: Option<&Output>,
    index: Option<&File>,
) -> io::Result<Finding> {
    let len = output.map_or(Ok(0), Output::len)?;
    let Some(Stored { entries, newer_copy }) = stored else {
        let verdict = match len {
            0 => Verdict::Same(State::default()),
            _ => Verdict::Mismatch(NO_POSITIONS),
        };
        return Ok(Finding { verdict, is_from_copy: false });
    };
    let judge = |entries: &[Entry]| judge(entries, path, output, index);
    // A copy that the file does not bear out is from after the backup that the rest was restored from.
    if let Some(copy @ Entry::Synced { end, lineage, .. }) = newer_copy
        && (len == 0 || end.output > 0 || output.is_some_and(|output| output.id == lineage.file))
        && let verdict = judge(std::slice::from_ref(copy))?
        && !matches!(verdict, Verdict::Mismatch(_))
    {
        return Ok(Finding { verdict, is_from_copy: true });
    }
    Ok(Finding { verdict: judge(entries)?, is_from_copy: false })
}

fn judge(
    entries: &[Entry],
    path: &Path,
    output: Option<&Output>,
    index: Option<&File>,
) -> io::Result<Verdict> {
    let Some(Entry::Synced { end, is_closed, checkpoint, lineage, .. }) = entries.first() else {
        return Ok(Verdict::Mismatch(NO_POSITIONS));
    };
    // The first release did not store which file it wrote.
    let is_other = |output: &Output| lineage.syncs > 0 && output.id != lineage.file;
    if let Some(output) = output
        && (output.len()? > 0 || end.output == 0 && !is_other(output))
    {
        return Ok(replay(entries, output, index)?.map_or_else(Verdict::Mismatch, Verdict::Same));
    }

    let place = output.map_or(path, |output| &output.seen_at);
    let renamed = output::find_by_id(place, lineage.file).filter(|found| found != place);
    // Any file would pass for a copy of an empty one.
    let copies = if end.output > 0 { output::possible_copies(place) } else { Vec::new() };
    for old in renamed.into_iter().chain(copies) {
        if let Ok(file) = Output::open_read_only(&old)
            && let Ok(state) = replay(entries, &file, index)?
        {
            return Ok(Verdict::Rotated(state, old));
        }
    }
    let state = State { end: *end, checkpoint: checkpoint.clone(), lineage: lineage.clone() };
    Ok(match output {
        Some(_) => Verdict::Gone { state, is_closed: *is_closed },
        None => Verdict::Mismatch(
            "it is missing. If it has been rotated away, make an empty file in its place",
        ),
    })
}

/// The last state that the journal and the file agree on, or why they do not.
fn replay(
    entries: &[Entry],
    output: &Output,
    index: Option<&File>,
) -> io::Result<Result<State, &'static str>> {
    let [Entry::Synced { end, tail_check, is_closed, checkpoint, lineage }, later @ ..] = entries
    else {
        return Ok(Err("they are damaged"));
    };
    let len = output.len()?;
    if len < end.output {
        return Ok(Err("it is shorter than what was written to it"));
    }
    if output.tail_check(end.output)? != *tail_check || *is_closed && len > end.output {
        return Ok(Err("something else has changed it"));
    }
    let mut state = State { end: *end, checkpoint: checkpoint.clone(), lineage: lineage.clone() };
    for entry in later {
        let (Entry::Written { from, end, checks, changes }, Some(index)) = (entry, index) else {
            break;
        };
        if *from != state.end
            || !(from.output..=len).contains(&end.output)
            || !(from.index..=index.metadata()?.len()).contains(&end.index)
            || checksum(&output.file, from.output..end.output)? != checks.0
            || checksum(index, from.index..end.index)? != checks.1
        {
            break;
        }
        state.end = *end;
        state.checkpoint.merge(changes);
    }
    Ok(Ok(state))
}
