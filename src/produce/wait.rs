//! How far a producer's ops have got, and waiting for them to get further.

use std::time::Duration;

use futures_lite::FutureExt;

use crate::base::deadline::Deadline;
use crate::context::Context;
use crate::error::WaitError;
use crate::log::{AppendError, Log, LogWriter, Registration};
use crate::wire::{Asked, Halt, Progress, Seq};

/// The stages that an op passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// On the producer's disk. A ring in memory has nothing to wait for.
    Synced,
    /// In the consumer's memory.
    Received,
    /// Committed to the consumer's sink.
    Committed,
    /// Committed, and the sink has been synced.
    Durable,
    /// Free to go to consumers, as the [release mode](crate::Release) or the replica set says. With
    /// standbys, an op that has got this far survives a promotion or a takeover.
    Released,
}

pub(super) fn wait(
    writer: &LogWriter,
    named: Option<&[&str]>,
    seq: Seq,
    until: Until,
    timeout: Duration,
) -> Result<(), WaitError> {
    if seq > writer.seq() {
        return Err(WaitError::NotAppended(seq));
    }
    wait_on_log(writer.log(), named, seq, until, Deadline::after(timeout))
}

/// The op must be in the log.
pub(crate) fn wait_on_log(
    log: &Log,
    named: Option<&[&str]>,
    seq: Seq,
    until: Until,
    deadline: Deadline,
) -> Result<(), WaitError> {
    let mut asked = Asked::default();
    let stage: Option<fn(Progress) -> Seq> = match until {
        Until::Synced | Until::Released => None,
        Until::Received => {
            asked.received = seq;
            Some(|progress| progress.received.seq)
        }
        Until::Committed => {
            asked.committed = seq;
            Some(|progress| progress.committed.seq)
        }
        Until::Durable => {
            asked.durable = seq;
            Some(|progress| progress.durable.seq)
        }
    };
    let mut state = log.lock();
    loop {
        let consumers = &state.registry.consumers;
        let is_done = match (stage, named) {
            (None, _) if until == Until::Released => log.released_seq(&state) >= seq,
            (None, _) => !log.is_durable() || state.synced.position.seq >= seq,
            (Some(stage), None) => {
                let mut pinning = consumers.values().filter(|known| known.pins()).peekable();
                pinning.peek().is_some() && all_reach(pinning.map(Some), stage, seq)?
            }
            (Some(stage), Some(names)) => {
                all_reach(names.iter().map(|&name| consumers.get(name)), stage, seq)?
            }
        };
        if is_done {
            return Ok(());
        }
        if let Some(reason) = &state.stopped {
            return Err(reason.clone().into());
        }
        log.ask(&mut state, asked);
        deadline.wait(&log.changed().threads, &mut state)?;
    }
}

/// Repeats `append`, which must not wait, for as long as it finds the ring full.
pub(crate) async fn until_room<T>(
    log: &Log,
    context: &Context,
    mut append: impl FnMut() -> Result<T, AppendError>,
) -> Result<T, AppendError> {
    /// Room that comes with time alone, or with the end of a read, wakes nobody.
    const RECHECK: Duration = Duration::from_millis(10);
    let mut outcome = append();
    while matches!(outcome, Err(AppendError::Full)) {
        let changed = log.changed().listen();
        outcome = append();
        if matches!(outcome, Err(AppendError::Full)) {
            changed.or(context.sleep(RECHECK)).await;
        }
    }
    outcome
}

/// Syncs the ops so far, and then a header with the bookmark. It never waits for the node's loop.
pub(super) fn store_bookmark(
    writer: &LogWriter,
    bytes: &[u8],
    context: &Context,
) -> Result<(), WaitError> {
    let help = || context.logs().sync_in_place_of_loop(writer.log());
    help();
    wait(writer, None, writer.seq(), Until::Synced, Duration::MAX)?;
    let (log, deadline) = (writer.log(), Deadline::NEVER);
    let revision = log.set_bookmark(bytes, writer.seq());
    help();
    let mut state = log.lock();
    while log.is_durable() && !state.has_stored(revision) {
        if let Some(reason) = &state.stopped {
            return Err(reason.clone().into());
        }
        deadline.wait(&log.changed().threads, &mut state)?;
    }
    Ok(())
}

/// Fails if one of them never will.
fn all_reach<'a>(
    mut consumers: impl Iterator<Item = Option<&'a Registration>>,
    stage: fn(Progress) -> Seq,
    seq: Seq,
) -> Result<bool, Halt> {
    consumers.try_fold(true, |all, known| match known {
        Some(known) if stage(known.progress) >= seq => Ok(all),
        Some(Registration { halt: Some(halt), .. }) => Err(halt.clone()),
        _ => Ok(false),
    })
}
