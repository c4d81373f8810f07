//! The library says what is wrong, and which of its calls mends that. This adds which command does.

use oncewire::admin::Report;
use oncewire::replica::{Remedy, SetProblem};
use oncewire::status::{ConsumerStatus, Obstacle, StallCause, Status};
use oncewire::{
    AppendError, Cause, Error, Event, Halt, RefusalKind, RingError, Stopped, WaitError,
};
use oncewire_sqlite::DatabaseError;

/// An error with its causes, and with the command that helps if one does.
pub fn explain(error: &anyhow::Error) -> String {
    let advice = match (find_halt(error), find_ring_error(error), error.downcast_ref()) {
        (Some(halt), ..) => for_halt(halt),
        (_, Some(RingError::Unreadable { .. }), _) => Some("`oncewire mend` rebuilds it".into()),
        (.., Some(Error::Plaintext(_))) => Some("`--plaintext` allows it".into()),
        _ => None,
    };
    append(format!("{error:#}"), advice)
}

/// An event's line for the log, with the command that helps if one does.
pub fn explain_event(event: &Event) -> String {
    let advice = match event {
        Event::Halted { halt, .. }
        | Event::ProducerStopped {
            reason: Stopped::Superseded(halt) | Stopped::Damaged(halt),
            ..
        } => for_halt(halt),
        Event::Refused { producer, kind: RefusalKind::MaybeForgotten, .. } => {
            Some(reinstate(producer))
        }
        Event::SetProblem { problem, .. } => for_set(problem),
        Event::Waiting { on_producer, .. } => Some(retire(on_producer)),
        _ => None,
    };
    append(event.to_string(), advice)
}

pub fn explain_database(error: &DatabaseError) -> String {
    append(error.to_string(), error.needs_init().then(|| "`oncewire init`".into()))
}

pub fn explain_halt(halt: &Halt) -> String {
    append(halt.to_string(), for_halt(halt))
}

/// Adds to each stall and problem the command that ends it, unless the node has done so.
pub fn add_to_report(report: &mut Report) {
    if std::mem::take(&mut report.lacks_advice) {
        let of_status = report.status.problems().len().min(report.problems.len());
        add_to_status(&mut report.status);
        report.problems.splice(..of_status, report.status.problems());
    }
}

fn add_to_status(status: &mut Status) {
    for problem in status.replicas.iter_mut().flat_map(|set| &mut set.problems) {
        problem.detail = append(problem.to_string(), for_set(problem));
    }
    let held = status.producers.iter_mut().flat_map(|producer| &mut producer.consumers);
    let held = held.map(|consumer| (consumer, true));
    for (consumer, is_at_holder) in held.chain(status.consumers.iter_mut().map(|it| (it, false))) {
        let advice = for_stall(consumer, is_at_holder);
        if let Some(stall) = &mut consumer.stall {
            stall.detail = append(std::mem::take(&mut stall.detail), advice);
        }
    }
}

/// The halt that `error` is or holds.
pub fn find_halt(error: &anyhow::Error) -> Option<&Halt> {
    let stopped = match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
        (Some(WaitError::Halted(halt)), ..) => return Some(halt),
        (Some(WaitError::Stopped(stopped)), ..)
        | (_, Some(AppendError::Stopped(stopped)), _)
        | (.., Some(Error::Stopped(stopped))) => Some(stopped),
        _ => error.downcast_ref(),
    };
    match stopped {
        Some(Stopped::Superseded(halt) | Stopped::Damaged(halt)) => Some(halt),
        _ => error.downcast_ref(),
    }
}

/// The ring's error that `error` is or holds.
pub fn find_ring_error(error: &anyhow::Error) -> Option<&RingError> {
    match error.downcast_ref() {
        Some(Error::Ring(ring)) => Some(ring),
        _ => error.downcast_ref(),
    }
}

fn append(text: String, advice: Option<String>) -> String {
    match advice {
        Some(advice) => format!("{text}. With the command: {advice}"),
        None => text,
    }
}

fn for_halt(halt: &Halt) -> Option<String> {
    let of = format!("--producer {}", quote(halt.producer()));
    Some(match halt.cause() {
        Cause::Gap { base, .. } => {
            format!(
                "`oncewire skip {of} --through {}`, or an empty sink and `--start earliest`",
                base.seq
            )
        }
        Cause::Failed { last, .. } => format!("`oncewire skip {of} --through {last}`"),
        Cause::Fork { .. } => format!("`oncewire resolve {of} --roll-back` (or `--continue`)"),
        Cause::UnknownEpoch { .. } => format!("`oncewire resolve {of} --roll-back --at SEQ`"),
        Cause::Recreated { .. } => format!("`oncewire resolve {of} --continue --at 0`"),
        Cause::Superseded { .. } => "if this one is a ring, `oncewire export` shows its ops, \
            `oncewire demote` makes it a relay's, and `oncewire promote` has it win after all"
            .into(),
        Cause::Damage { .. } => format!("`oncewire verify`, and `oncewire promote {of}`"),
        Cause::TooManyDependencies { .. } => "`oncewire retire`".into(),
        _ => return None,
    })
}

fn for_stall(status: &ConsumerStatus, is_at_holder: bool) -> Option<String> {
    let (stall, producer, consumer) =
        (status.stall.as_ref()?, quote(&status.producer), quote(&status.consumer));
    Some(match (&stall.obstacle, stall.cause) {
        (Some(Obstacle::Halt(halt)), _) => for_halt(halt)?,
        (Some(Obstacle::Dependency(awaited)), _) => retire(awaited),
        (Some(Obstacle::MaybeForgotten), _) => reinstate(&status.producer),
        (Some(Obstacle::FailingRecord(last)), _) => {
            format!("`oncewire skip --consumer {consumer} --producer {producer} --through {last}`")
        }
        (None, StallCause::FailingOp) => "`oncewire skip`, at the consumer's node".into(),
        (None, StallCause::MissingDependency) => "`oncewire retire`, at the consumer's node".into(),
        (None, StallCause::DeadConsumer | StallCause::DeadLink) if is_at_holder => {
            format!("`oncewire forget --producer {producer} --consumer {consumer}`")
        }
        (None, StallCause::SlowLink) => "`oncewire load` tests it".into(),
        _ => return None,
    })
}

fn for_set(problem: &SetProblem) -> Option<String> {
    let command = match problem.remedy? {
        Remedy::AddMember => "`oncewire members --add NAME=ADDR`",
        Remedy::AcceptLoss => "`oncewire members --accept-loss`",
        Remedy::RestoreRecord => "restart its `oncewire replica`, with `--restore-record` added",
        _ => return None,
    };
    Some(command.into())
}

fn retire(producer: &str) -> String {
    format!("`oncewire retire --producer {}`", quote(producer))
}

fn reinstate(producer: &str) -> String {
    format!("`oncewire retire --undo --producer {}`", quote(producer))
}

/// A name as it is to be typed in a shell.
fn quote(name: &str) -> String {
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:".contains(&byte));
    if is_plain { name.into() } else { format!("'{}'", name.replace('\'', r"'\''")) }
}
