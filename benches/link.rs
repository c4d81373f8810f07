//! The costs along an op's path, within one process: `cargo bench --bench link`.

use std::hint::black_box;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use oncewire::{
    Checkpoint, Consumer, Driver, Fault, Group, MIB, MemorySink, Node, Producer, Ring, Sink, Until,
};

/// Payload sizes, each with the number of ops in an append.
const SHAPES: [(usize, usize); 3] = [(64, 1), (64, 64), (1024, 1)];

/// Reads every op, and keeps only its positions.
#[derive(Default)]
struct Skim(Checkpoint);

impl Sink for Skim {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.0.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        black_box(group.ops().map(|op| op.payload().len()).sum::<usize>());
        self.0.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

fn append(producer: &mut Producer, payload: &[u8], group: usize, times: u64) {
    for _ in 0..times {
        let payload = black_box(payload);
        let seq = if group == 1 {
            producer.append(payload)
        } else {
            producer.append_group(std::iter::repeat_n(payload, group))
        };
        seq.expect("the ring has room");
    }
}

/// A producer and a consumer on two driven nodes, so that each end's work can be timed alone.
struct Pair {
    producer: Producer,
    consumer: Consumer,
    sender: Driver,
    receiver: Driver,
    _nodes: [Node; 2],
}

impl Pair {
    fn new() -> Self {
        let (near, sender) = Node::builder("near").listen("127.0.0.1:0").build().unwrap();
        let (far, receiver) = Node::builder("far").connect(near.local_addrs()[0]).build().unwrap();
        let producer = near.producer("ops", Ring::memory(4 * MIB).unwrap()).unwrap();
        let consumer = far.consumer("skim").inline().run(Skim::default()).unwrap();
        Self { producer, consumer, sender, receiver, _nodes: [near, far] }
    }

    /// Moves `appends` records in bursts. Returns the time spent appending, and that spent receiving.
    fn time(&mut self, payload: &[u8], group: usize, mut appends: u64) -> [Duration; 2] {
        let mut spent = [Duration::ZERO; 2];
        while appends > 0 {
            let burst = appends.min(MIB / (payload.len() * group) as u64);
            let start = Instant::now();
            append(&mut self.producer, payload, group, burst);
            spent[0] += start.elapsed();
            let last = self.producer.appended();
            while self.producer.wait(last, Until::Durable, Duration::ZERO).is_err() {
                self.sender.poll(Duration::ZERO).unwrap();
                let start = Instant::now();
                self.receiver.poll(Duration::ZERO).unwrap();
                spent[1] += start.elapsed();
            }
            self.consumer.wait("ops", last, Duration::ZERO).unwrap();
            appends -= burst;
        }
        spent
    }
}

fn for_each_shape(
    criterion: &mut Criterion,
    name: &str,
    mut time: impl FnMut(&[u8], usize, u64) -> Duration,
) {
    let mut benches = criterion.benchmark_group(name);
    for (size, group) in SHAPES {
        let payload = vec![7; size];
        benches.throughput(Throughput::Elements(group as u64));
        benches.bench_function(BenchmarkId::new(format!("{size} B"), group), |bencher| {
            bencher.iter_custom(|appends| time(&payload, group, appends));
        });
    }
}

fn appending(criterion: &mut Criterion) {
    let mut pair = Pair::new();
    for_each_shape(criterion, "append", |payload, group, appends| {
        pair.time(payload, group, appends)[0]
    });
}

/// Reading from the socket, checking every record, and walking the ops.
fn decoding(criterion: &mut Criterion) {
    let mut pair = Pair::new();
    for_each_shape(criterion, "decode", |payload, group, appends| {
        pair.time(payload, group, appends)[1]
    });
}

fn linked() -> (Node, Node) {
    let near = Node::builder("near").listen("127.0.0.1:0").spawn().unwrap();
    let far = Node::builder("far").connect(near.local_addrs()[0]).spawn().unwrap();
    (near, far)
}

fn end_to_end(criterion: &mut Criterion) {
    let (near, far) = linked();
    let mut producer = near.producer("ops", Ring::memory(8 * MIB).unwrap()).unwrap();
    far.consumer("skim").run(Skim::default()).unwrap();
    for_each_shape(criterion, "end to end", |payload, group, appends| {
        let start = Instant::now();
        append(&mut producer, payload, group, appends);
        producer.wait(producer.appended(), Until::Committed, Duration::MAX).unwrap();
        start.elapsed()
    });
}

/// From an application's thread, through both loops and both pools, and back to that thread.
fn round_trip(criterion: &mut Criterion) {
    let (near, far) = linked();
    let mut pings = near.producer("pings", Ring::memory(MIB).unwrap()).unwrap();
    let mut echoes = far.producer("echoes", Ring::memory(MIB).unwrap()).unwrap();
    let (echoed, echo) = mpsc::sync_channel(1);
    far.consumer("echo")
        .from("pings")
        .run(MemorySink::new(move |op| Ok(echoes.append(op.payload()).map(drop)?)))
        .unwrap();
    near.consumer("ping")
        .from("echoes")
        .run(MemorySink::new(move |op| Ok(echoed.send(op.seq())?)))
        .unwrap();
    criterion.bench_function("round trip", |bencher| {
        bencher.iter(|| assert_eq!(pings.append(&[7; 64]).unwrap(), echo.recv().unwrap()));
    });
}

/// Both ends of a round trip on one thread, over shared memory: all of our own path, and none of the kernel's.
fn own_path(criterion: &mut Criterion) {
    let dir = tempfile::tempdir().unwrap();
    let address = format!("shm:{}/link", dir.path().display());
    let builders = [Node::builder("near").listen(&address), Node::builder("far").connect(&address)];
    let [(near, mut sender), (far, mut echoer)] =
        builders.map(|it| it.low_latency().build().unwrap());
    let mut pings = near.producer("pings", Ring::memory(MIB).unwrap()).unwrap();
    let mut echoes = far.producer("echoes", Ring::memory(MIB).unwrap()).unwrap();
    let (echoed, echo) = mpsc::sync_channel(1);
    let answer = MemorySink::new(move |op| Ok(echoes.append(op.payload()).map(drop)?));
    far.consumer("echo").from("pings").run(answer).unwrap();
    near.consumer("ping")
        .from("echoes")
        .run(MemorySink::new(move |_| Ok(echoed.send(())?)))
        .unwrap();
    criterion.bench_function("own path of a round trip", |bencher| {
        bencher.iter(|| {
            pings.append(&[7; 64]).unwrap();
            sender.poll(Duration::ZERO).unwrap();
            while echo.try_recv().is_err() {
                echoer.poll(Duration::ZERO).and_then(|()| sender.poll(Duration::ZERO)).unwrap();
            }
        });
    });
}

criterion_group!(benches, appending, decoding, end_to_end, round_trip, own_path);
criterion_main!(benches);
