//! `oncewire run --check`: finds what `run` would refuse, without changing what the config names.
//!
//! Each part is started on a node that has no links, with scratch files or a store that takes no
//! writes, so that the library judges its settings. The real files are only read.

mod files;
mod stores;

use std::net::TcpListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use oncewire::{Checkpoint, KIB, Node, Ring};
use oncewire_postgres::{PostgresGroup, PostgresOutbox};
use oncewire_sqlite::{DatabaseError, SqliteGroup, SqliteOutbox};

use self::files::Files;
use self::stores::{NoArbiter, ReadOnlyGroup, ReadOnlySink};
use crate::args::{Database, Linking, Queue, Recv, Relay, Replica, Send, Work};
use crate::config::Config;
use crate::console::{Console, say};
use crate::replica::arbiter::{self, IfMissing};
use crate::security::Security;
use crate::{admin, database, group, opening, queue, recv, relay, replica, send, units, work};

const SCRATCH_RING_SIZE: u64 = 4 * KIB;

pub fn check(config: &Config, role: &str, name: &str) -> anyhow::Result<()> {
    let Config { linking, .. } = config;
    let scratch = tempfile::tempdir().context("cannot make a scratch directory: set TMPDIR")?;
    let node = linking
        .builder(role, &Security::new(&linking.addresses)?)
        .spawn()
        .context(name.to_owned())?;
    let mut files = Files::new(admin::is_running(node.name()));
    linking
        .retire
        .iter()
        .try_for_each(|producer| node.retire(producer))
        .context(name.to_owned())?;
    let mut findings = vec![check_links(linking, &node, &mut files).context(name.to_owned())?];

    let mut rehearsal = Rehearsal { node, files, scratch, scratch_paths: 0 };
    for (place, args) in &config.consumers {
        findings.push(rehearsal.consumer(args).context(place.clone())?);
    }
    for (place, args) in &config.relays {
        findings.push(rehearsal.relay(args).context(place.clone())?);
    }
    for (place, args) in &config.replicas {
        findings.push(rehearsal.replica(args).context(place.clone())?);
    }
    for (place, args) in &config.queues {
        findings.push(rehearsal.queue(args).context(place.clone())?);
    }
    for (place, args) in &config.producers {
        findings.push(rehearsal.producer(args).context(place.clone())?);
    }
    for (place, args) in &config.workers {
        findings.push(rehearsal.worker(args).context(place.clone())?);
    }
    let lines = findings.iter().map(|line| format!("\n  {}", line.replace(char::is_control, " ")));
    say(format_args!("{name} is in order:{}", String::from_iter(lines)));
    Ok(())
}

fn check_links(linking: &Linking, node: &Node, files: &mut Files) -> anyhow::Result<String> {
    let (addresses, is_running) = (&linking.addresses, files.is_running);
    // All are held at once, so that one which is named twice is found.
    let mut listeners = Vec::new();
    for address in addresses.listen.iter().chain(&linking.metrics) {
        if let Some(path) = units::socket_path(address) {
            files.check_socket(path).with_context(|| format!("cannot listen on {address}"))?;
            continue;
        }
        match TcpListener::bind(address) {
            Err(error) if is_running && error.kind() == std::io::ErrorKind::AddrInUse => {}
            Err(error) => bail!("cannot listen on {address}: {error}"),
            Ok(listener) => listeners.push(listener),
        }
    }
    let links = [("listens on", &addresses.listen), ("dials", &addresses.connect)];
    let links = links.iter().filter(|(_, list)| !list.is_empty());
    Ok(format!(
        "node {:?}{} {}, {} TLS",
        node.name(),
        if is_running { ", which is running now," } else { "" },
        Vec::from_iter(links.map(|(verb, list)| format!("{verb} {}", list.join(", "))))
            .join(" and "),
        if addresses.cert.is_some() { "with" } else { "without" }
    ))
}

/// Each method checks one part, and says in words what that would do.
struct Rehearsal {
    node: Node,
    files: Files,
    /// It outlives the node, which writes there.
    scratch: tempfile::TempDir,
    scratch_paths: u32,
}

impl Rehearsal {
    fn scratch_path(&mut self) -> PathBuf {
        self.scratch_paths += 1;
        self.scratch.path().join(self.scratch_paths.to_string())
    }

    fn scratch_database(&mut self) -> anyhow::Result<PathBuf> {
        let path = self.scratch_path();
        oncewire_sqlite::init(&path).map_err(database::failed).map(|()| path)
    }

    fn consumer(&mut self, args: &Recv) -> anyhow::Result<String> {
        if let Some(name) = &args.group {
            return self.member(args, name);
        }
        recv::check_args(args)?;
        let (checkpoint, output) = if let Some(path) = &args.out {
            (self.files.check_output(path)?, format!("appends to {path:?}"))
        } else if args.ack {
            (Checkpoint::default(), "writes to stdout, and reads acknowledgements on stdin".into())
        } else {
            let mut inbox = if_reachable(args.database.open_inbox())?;
            inbox.iter_mut().for_each(|inbox| inbox.attach(args.consumer()));
            let checkpoint = inbox.as_mut().map(|inbox| inbox.load()).transpose();
            let checkpoint = checkpoint.map_err(anyhow::Error::from_boxed)?.unwrap_or_default();
            (
                checkpoint,
                format!("fills the inbox of {}", describe(&args.database, inbox.is_some())),
            )
        };
        recv::builder(&self.node, args).run(ReadOnlySink(checkpoint))?;
        Ok(format!("consumer {:?} {output}", args.consumer()))
    }

    fn member(&mut self, args: &Recv, name: &str) -> anyhow::Result<String> {
        let builder = group::builder(args, name)?;
        let sqlite = |path: &Path| SqliteGroup::inbox(path).map(ReadOnlyGroup::new);
        let store = match &args.database.sqlite {
            Some(path) => if_reachable(sqlite(path))?,
            None => {
                if_reachable(PostgresGroup::inbox(args.database.url()).map(ReadOnlyGroup::new))?
            }
        };
        let database = describe(&args.database, store.is_some());
        let store = match store {
            Some(store) => store,
            None => sqlite(&self.scratch_database()?).map_err(database::failed)?,
        };
        builder.run(&self.node, store)?;
        Ok(format!("a member of group {name:?} fills the inbox of {database}"))
    }

    fn relay(&mut self, args: &Relay) -> anyhow::Result<String> {
        self.files.check_copies(&args.dir, args.ring_size.unwrap_or(relay::DEFAULT_RING_SIZE))?;
        let (dir, consumers) = (self.scratch_path(), args.consumers.without_forgotten()?);
        relay::start(
            &self.node,
            &Relay { dir, consumers, ring_size: Some(SCRATCH_RING_SIZE), ..args.clone() },
        )?;
        Ok(format!("relay {:?} keeps copies in {:?}", args.name, args.dir))
    }

    fn replica(&mut self, args: &Replica) -> anyhow::Result<String> {
        replica::check_args(args)?;
        arbiter::open(&args.set.arbiter, IfMissing::Pretend)?;
        let ring = self.files.check_ring(&args.ring, args.ring_size, &args.set.producer, true)?;
        let stand_in = Ring::open(self.scratch_path(), SCRATCH_RING_SIZE)?;
        replica::builder(&self.node, args, stand_in)?.arbiter(NoArbiter).join()?;
        Ok(format!("a member of replica set {:?}; {ring}", args.set.producer))
    }

    fn queue(&mut self, args: &Queue) -> anyhow::Result<String> {
        self.files.check_queue(&args.dir)?;
        let dir = self.scratch_path();
        queue::start(&self.node, &Queue { dir, ..args.clone() })?;
        Ok(format!("queue {:?} keeps jobs in {:?}", args.queue, args.dir))
    }

    fn producer(&mut self, args: &Send) -> anyhow::Result<String> {
        let consumers = args.consumers.without_forgotten()?;
        if args.database.is_given() {
            let is_reachable = match &args.database.sqlite {
                Some(path) => if_reachable(SqliteOutbox::open(path))?.is_some(),
                None => if_reachable(PostgresOutbox::open(args.database.url()))?.is_some(),
            };
            let database = Database { sqlite: Some(self.scratch_database()?), postgres: None };
            database::start(
                &self.node,
                &Send { database, consumers, ..args.clone() },
                database::MaxWait::Brief,
            )?;
            return Ok(format!(
                "producer {:?} serves the outbox of {}",
                args.producer,
                describe(&args.database, is_reachable)
            ));
        }
        send::check_args(args)?;
        opening::refuse_relay_dir(args)?;
        let ring = self.files.check_ring(args.ring(), args.ring_size, &args.producer, false)?;
        for name in &args.queue {
            self.files.check_queue(&queue::dir_in(args.ring(), name))?;
        }
        let input = send::check(args, self.files.is_running)?;
        let mut stand_in = Send {
            ring: Some(self.scratch_path()),
            ring_size: Some(SCRATCH_RING_SIZE),
            consumers,
            ..args.clone()
        };
        opening::open(&self.node, &mut stand_in, &Console::new(false))?;
        queue::of_send(&self.node, &stand_in)?;
        Ok(format!("producer {:?} {input}; {ring}", args.producer))
    }

    fn worker(&mut self, args: &Work) -> anyhow::Result<String> {
        work::check_command(args)?;
        work::worker(&self.node, args)?;
        Ok(format!("a worker runs {:?} for the jobs of queue {:?}", args.command[0], args.queue))
    }
}

/// `run` waits for a server that is out of reach, so that is no refusal.
fn if_reachable<T>(opened: Result<T, DatabaseError>) -> anyhow::Result<Option<T>> {
    match opened {
        Err(error) if error.is_unreachable() => Ok(None),
        opened => opened.map(Some).map_err(database::failed),
    }
}

/// A URL may hold a password, so it is not shown.
fn describe(database: &Database, is_reachable: bool) -> String {
    match &database.sqlite {
        Some(path) => format!("{path:?}"),
        None if is_reachable => "a PostgreSQL database".into(),
        None => "a PostgreSQL database, which is out of reach now and would be waited for".into(),
    }
}
