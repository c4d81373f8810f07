//! The adapters against their databases' own speed: `cargo bench --bench databases [-- FILTER]`.
//!
//! The filter picks among `trigger` and names such as `sqlite/rates`, `postgres/idle` and `postgres/backlog`.
//! Each round makes new databases and runs every case once. A figure is the median of the rounds,
//! and `ROUNDS` sets how many.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use oncewire::source::Sourced;
use oncewire::{Consumer, MIB, MemorySink, Node, Ring, Seq};
use oncewire_postgres::Postgres;
use oncewire_postgres::postgres::binary_copy::BinaryCopyInWriter;
use oncewire_postgres::postgres::types::Type;
use oncewire_postgres::postgres::{Client, NoTls};
use oncewire_sql::database::{Database, Mode, Role, Value};
use oncewire_sql::{Outbox, TableSink};
use oncewire_sqlite::Sqlite;
use oncewire_testkit::{App, Cluster, psql};

const PARTS: [&str; 3] = ["rates", "idle", "backlog"];
const OPS: u64 = 1_000_000;
const BATCH: u64 = 10_000;
const WRITERS: usize = 32;
const OP: [u8; 64] = [7; 64];

trait Subject: Database + Clone {
    /// Inserts `$1` rows of payload `$2` in the outbox.
    const FILL: &'static str;

    /// The fastest way there is to add a batch of rows to the inbox.
    fn insert(tx: &mut Self::Transaction<'_>, seqs: std::ops::Range<u64>);
}

impl Subject for Sqlite {
    const FILL: &'static str = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < $1) \
        INSERT INTO oncewire_outbox (producer, payload) SELECT 'p', $2 FROM n";

    fn insert(tx: &mut Self::Transaction<'_>, seqs: std::ops::Range<u64>) {
        let mut insert = tx
            .prepare_cached("INSERT INTO oncewire_inbox (producer, seq, payload) VALUES (?, ?, ?)")
            .unwrap();
        seqs.for_each(|seq| _ = insert.execute(("p", seq as i64, &OP[..])).unwrap());
    }
}

impl Subject for Postgres {
    const FILL: &'static str = "INSERT INTO oncewire_outbox (producer, payload) SELECT 'p', $2 FROM generate_series(1, $1::bigint)";

    fn insert(tx: &mut Self::Transaction<'_>, seqs: std::ops::Range<u64>) {
        let rows = tx
            .copy_in("COPY oncewire_inbox (producer, seq, payload) FROM STDIN (FORMAT binary)")
            .unwrap();
        let mut rows = BinaryCopyInWriter::new(rows, &[Type::TEXT, Type::INT8, Type::BYTEA]);
        seqs.for_each(|seq| rows.write(&[&"p", &(seq as i64), &&OP[..]]).unwrap());
        rows.finish().unwrap();
    }
}

fn rounds() -> u32 {
    std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap())
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn rate<T>(ops: u64, work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    let _kept = work();
    ops as f64 / start.elapsed().as_secs_f64()
}

fn linked() -> (Node, Node) {
    let near = Node::builder("near").listen("127.0.0.1:0").spawn().unwrap();
    let far = Node::builder("far").connect(near.local_addrs()[0]).spawn().unwrap();
    (near, far)
}

/// Its commits wait for no sync, where a sink syncs at least every 50 ms.
fn own_rate<D: Subject>(database: &D) -> f64 {
    let mut connection = database.connect(Role::Sink).unwrap();
    rate(OPS, || {
        for first in (0..OPS).step_by(BATCH as usize) {
            let insert = |tx: &mut D::Transaction<'_>| {
                D::insert(tx, first..first + BATCH);
                Ok(())
            };
            D::transact(&mut connection, Mode::Write, insert).unwrap().unwrap();
        }
    })
}

fn sink_rate<D: Subject>(database: D) -> f64 {
    let (near, far) = linked();
    let mut producer = near.producer("p", Ring::memory(128 * MIB).unwrap()).unwrap();
    (0..OPS).for_each(|_| _ = producer.append(&OP).unwrap());
    let sink = TableSink::<D>::inbox(database).unwrap();
    rate(OPS, || far.consumer("c").run(sink).unwrap().wait("p", Seq(OPS), Duration::MAX).unwrap())
}

fn pipe<D: Subject>((near, far): &(Node, Node), [from, to]: [D; 2]) -> (Sourced, Consumer) {
    let source = near.source("p").run(Outbox::<D>::open(from).unwrap()).unwrap();
    (source, far.consumer("c").run(TableSink::<D>::inbox(to).unwrap()).unwrap())
}

/// The rate at which so many waiting rows reach the inbox, and this process's peak memory meanwhile.
fn backlog<D: Subject>(databases: [D; 2], ops: u64) -> (f64, f64) {
    let (mut app, nodes) = (App::connect(&databases[0]).unwrap(), linked());
    for _ in 0..ops / OPS {
        app.transact(Mode::Durable, |run| {
            run(D::FILL, &[Value::Int(OPS as i64), Value::Bytes(Some(&OP))])
        })
        .unwrap();
    }
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let rate = rate(ops, || {
        let (source, consumer) = pipe(&nodes, databases);
        consumer.wait("p", Seq(ops), Duration::MAX).unwrap();
        source
    });
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    (rate, kib.unwrap() / 1024.0)
}

/// From the application's commit to the sink's, in ms, with pauses between.
fn latency<D: Subject>(databases: [D; 2]) -> f64 {
    let (mut app, nodes) = (App::connect(&databases[0]).unwrap(), linked());
    let (_source, consumer) = pipe(&nodes, databases);
    median((1..=30).map(|seq| {
        std::thread::sleep(Duration::from_millis(fastrand::u64(20..80)));
        app.publish("p", "op");
        let start = Instant::now();
        consumer.wait("p", Seq(seq), Duration::MAX).unwrap();
        start.elapsed().as_secs_f64() * 1e3
    }))
}

/// Runs the parts that `is_wanted` picks by their names.
fn measure<D: Subject>(name: &str, make: impl Fn() -> D, is_wanted: impl Fn(&str) -> bool) {
    let pair = || [make(), make()];
    if is_wanted("rates") {
        let rounds = Vec::from_iter((0..rounds()).map(|_| {
            let (own, sink, (piped, memory)) =
                (own_rate(&make()), sink_rate(make()), backlog(pair(), OPS));
            [own, sink, sink / own, piped, piped / own, memory]
        }));
        let [own, sink, sink_ratio, piped, piped_ratio, memory] =
            std::array::from_fn(|at| median(rounds.iter().map(|round| round[at])));
        println!("{name}: its own batched inserts {own:.0} rows/s");
        println!("{name}: the sink {sink:.0} ops/s, ratio {sink_ratio:.2}");
        println!(
            "{name}: outbox to inbox {piped:.0} ops/s, ratio {piped_ratio:.2}, peak memory {memory:.0} MiB"
        );
    }
    if is_wanted("idle") {
        let latency = median((0..rounds()).map(|_| latency(pair())));
        println!("{name}: commit to commit p50 {latency:.2} ms");
    }
    if is_wanted("backlog") {
        let (rate, memory) = backlog(pair(), 10 * OPS);
        println!("{name}: with ten million waiting {rate:.0} ops/s, peak memory {memory:.0} MiB");
    }
}

/// The commits a second of [`WRITERS`] connections, each of which inserts a row in the outbox at a time.
fn writers_rate(url: &str) -> f64 {
    const TIME: Duration = Duration::from_secs(3);
    let barrier = Barrier::new(WRITERS);
    let write = || {
        let mut client = Client::connect(url, NoTls).unwrap();
        let insert =
            client.prepare("INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', $1)");
        let (insert, _, start) = (insert.unwrap(), barrier.wait(), Instant::now());
        let commits = std::iter::repeat_with(|| client.execute(&insert, &[&&OP[..]]).unwrap());
        commits.take_while(|_| start.elapsed() < TIME).count()
    };
    let commits: usize = std::thread::scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|_| scope.spawn(write)));
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });
    commits as f64 / TIME.as_secs_f64()
}

/// What waking the outbox costs the application. Each case is a change to new tables, and whether
/// an outbox and a consumer in memory run meanwhile.
fn measure_trigger(make: impl Fn() -> String) {
    const NONE: &str = "DROP TRIGGER oncewire_hint ON oncewire_outbox";
    const ALWAYS: &str = "DROP TRIGGER oncewire_hint ON oncewire_outbox; \
        CREATE FUNCTION always() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NOTIFY oncewire; RETURN NULL; END'; \
        CREATE TRIGGER always AFTER INSERT ON oncewire_outbox EXECUTE FUNCTION always()";
    let cases = [
        ("no trigger, and no outbox running", NONE, false),
        ("no trigger, and an outbox that polls", NONE, true),
        ("the trigger, and an outbox", "SELECT", true),
        ("a trigger that always notifies, and an outbox", ALWAYS, true),
    ];
    let run = |(_, change, is_served): (&str, &str, bool)| {
        let (url, (near, far)) = (make(), linked());
        psql(&url, &format!("{change}; CHECKPOINT"));
        let _running = is_served.then(|| {
            let source = near.source("p").run(Outbox::<Postgres>::open(&url).unwrap()).unwrap();
            (source, far.consumer("c").run(MemorySink::new(|_| Ok(()))).unwrap())
        });
        writers_rate(&url)
    };
    let rounds = Vec::from_iter((0..2 * rounds() - 1).map(|_| cases.map(run)));
    for (at, (name, ..)) in cases.iter().enumerate() {
        let rate = median(rounds.iter().map(|round| round[at]));
        let [alone, polled] =
            [0, 1].map(|control| median(rounds.iter().map(|round| round[at] / round[control])));
        println!(
            "{WRITERS} writers, {name}: {rate:.0} commits/s, {alone:.2} of the first, {polled:.2} of the second"
        );
    }
}

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let is_wanted = |database: &str, part: &str| format!("{database}/{part}").contains(&filter);
    let is_used = |database| PARTS.iter().any(|part| is_wanted(database, part));
    let count = AtomicU32::new(0);
    let name = || format!("db{}", count.fetch_add(1, Ordering::Relaxed));
    if is_used("sqlite") {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let make = || {
            let path = dir.path().join(name());
            oncewire_sqlite::init(&path).map(|()| Sqlite::from(path)).unwrap()
        };
        measure("SQLite", make, |part| is_wanted("sqlite", part));
    }
    let make = |cluster: &Cluster| {
        let url = cluster.database(&name());
        oncewire_postgres::init(&url).map(|()| url).unwrap()
    };
    if is_used("postgres") {
        let cluster = Cluster::start();
        let make = || Postgres::from(make(&cluster) + "?sslmode=disable");
        measure("PostgreSQL", make, |part| is_wanted("postgres", part));
    }
    if "trigger".contains(&filter) {
        let cluster = Cluster::start();
        measure_trigger(|| make(&cluster));
    }
}
