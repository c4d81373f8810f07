//! `oncewire init`, `send` from an outbox, and the inbox as a sink, for either kind of database.

use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use indicatif::HumanCount;
use oncewire::source::Sourced;
use oncewire::{Event, Node, Sink};
use oncewire_postgres::{PostgresOutbox, PostgresSink};
use oncewire_sqlite::{DatabaseError, SqliteOutbox, SqliteSink};

use crate::args::{Database, Send};
use crate::console::{Console, say};
use crate::opening::replica;
use crate::service::{self, Service};
use crate::signals::{self, Interrupted, TICK};
use crate::{admin, hints};

const OUTDATED: &str =
    "the tables are an earlier release's: `oncewire init` upgrades them, while everything runs";

/// How long to wait at the start for a server that cannot be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MaxWait {
    /// Long enough for a server that was started at the same time. A wrong address then still fails.
    Brief,
    Endless,
}

const BRIEF: Duration = Duration::from_secs(30);

/// Calls `open` until the server answers. A server that answers with a refusal is not waited for.
pub fn reach<T>(
    max_wait: MaxWait,
    open: impl Fn() -> Result<T, DatabaseError>,
) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        let may_wait = max_wait == MaxWait::Endless || start.elapsed() < BRIEF;
        let reason = match open() {
            Err(error) if error.is_unreachable() && may_wait => {
                format!("waiting for the database: {error}")
            }
            outcome => {
                admin::set_problem("database", None);
                return outcome.map_err(failed);
            }
        };
        service::still_starting(&reason, Duration::ZERO);
        if admin::set_problem("database", Some(&reason)) {
            say(&reason);
        }
        if signals::stops_within(5 * TICK) {
            bail!(Interrupted("stopped while waiting for the database".into()));
        }
    }
}

pub fn failed(error: DatabaseError) -> anyhow::Error {
    anyhow!(crate::advice::explain_database(&error))
}

impl Database {
    pub fn is_given(&self) -> bool {
        self.sqlite.is_some() || self.postgres.is_some()
    }

    pub fn url(&self) -> &str {
        self.postgres.as_deref().expect("a database has been given")
    }

    pub fn open_inbox(&self) -> Result<Box<dyn Sink>, DatabaseError> {
        match &self.sqlite {
            Some(path) => SqliteSink::inbox(path).map(|sink| Box::new(sink) as _),
            None => PostgresSink::inbox(self.url()).map(|sink| Box::new(sink) as _),
        }
    }

    /// The consumers that have positions in it.
    pub fn consumers(&self) -> Result<Vec<String>, DatabaseError> {
        match &self.sqlite {
            Some(path) => SqliteSink::consumers(path),
            None => PostgresSink::consumers(self.url()),
        }
    }

    pub fn inbox(&self, max_wait: MaxWait) -> anyhow::Result<Box<dyn Sink>> {
        reach(max_wait, || self.open_inbox()).inspect(|_| self.warn_of_outdated_inbox())
    }

    pub fn warn_of_outdated_inbox(&self) {
        let is_outdated = match &self.sqlite {
            Some(path) => SqliteSink::inbox(path).and_then(|mut sink| sink.is_outdated()),
            None => PostgresSink::inbox(self.url()).and_then(|mut sink| sink.is_outdated()),
        };
        if is_outdated.unwrap_or(false) {
            say(format_args!("{OUTDATED}. Until then, the headers of ops are not stored"));
        }
    }
}

pub fn init(database: &Database) -> anyhow::Result<()> {
    reach(MaxWait::Brief, || {
        database
            .sqlite
            .as_ref()
            .map_or_else(|| oncewire_postgres::upgrade(database.url()), oncewire_sqlite::upgrade)
    })
}

pub fn start(node: &Node, args: &Send, max_wait: MaxWait) -> anyhow::Result<Sourced> {
    let builder = args
        .consumers
        .expected()
        .iter()
        .fold(node.source(&args.producer), |builder, name| builder.expect_consumer(name));
    let builder = args
        .consumers
        .forgotten()
        .iter()
        .fold(builder, |builder, name| builder.forget_consumer(name));
    let retention = args.retain.unwrap_or(Duration::from_secs(60));
    let (is_outdated, source) = match &args.database.sqlite {
        Some(path) => {
            let mut outbox = SqliteOutbox::open(path).map_err(failed)?.retain_for(retention);
            (outbox.is_outdated(), builder.run(outbox)?)
        }
        None => {
            let outbox = reach(max_wait, || PostgresOutbox::open(args.database.url()))?;
            let mut outbox = outbox.retain_for(retention);
            (outbox.is_outdated(), builder.run(outbox)?)
        }
    };
    if is_outdated.unwrap_or(false) {
        say(OUTDATED);
    }
    hints::watch_arrivals(node, &args.producer, args.consumers.named(), &[]);
    Ok(source)
}

pub fn send(args: &Send) -> anyhow::Result<()> {
    args.linking.addresses.require("")?;
    oncewire::check_name(&args.producer)?;
    let console = Console::new(args.linking.verbose);
    let node = args.linking.node("send", &replica(&args.producer), &console)?;
    let (source, mut was_down) = (start(&node, args, MaxWait::Brief)?, false);
    let mut service = Service::ready();
    while service.goes_on() {
        match node.next_event(TICK) {
            Some(Event::ProducerStopped { reason, .. }) => return Err(reason.into()),
            Some(event @ Event::SourceUp { .. }) if !std::mem::take(&mut was_down) => {
                console.remark(event)
            }
            Some(event) => {
                was_down |= matches!(event, Event::SourceDown { .. });
                console.event(&event);
            }
            None => {}
        }
        console.progress(|| match source.appended() {
            Some(last) => {
                format!("{} ops numbered; links: {}", HumanCount(last.0), node.peers().len())
            }
            None => "not serving".into(),
        });
    }
    signals::briefly(move || source.close());
    Ok(())
}
