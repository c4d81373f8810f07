//! Good files that are then edited, and opened.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use super::input::Input;
use super::link::Harness;
use crate::wire::Name;
use crate::{Checkpoint, Draft, FileSink, Filter, KIB, Node, Position, Ring, Seq, Sink, Until};

/// Where a ring's two headers and its records begin in `ring.synced`.
const RING_PARTS: [usize; 3] = [4 << 10, 1156 << 10, 2308 << 10];
const RING_FILES: [&str; 2] = ["ring.synced", "ring.mapped"];
const SINK_FILES: [&str; 3] = ["out.position", "out.position-index", "out"];

struct Good {
    ring: [Vec<u8>; 2],
    head: Position,
    /// Where the last record ends, in its lap.
    end: usize,
    sink: [Vec<u8>; 3],
}

/// A directory in memory, which is removed when this is dropped.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let dir = PathBuf::from(format!(
            "/dev/shm/oncewire-fuzz-{}-{:?}",
            std::process::id(),
            std::thread::current().id()
        ));
        fs::create_dir_all(&dir).map(|()| Self(dir)).expect("there is shared memory")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn make(dir: &Path) -> Result<Good, crate::Fault> {
    let node = Node::builder("n").spawn()?;
    let consumer = node.consumer("c").run(FileSink::open(dir.join("out"))?)?;
    let mut producer = node.producer("p", Ring::open(dir, 4 * KIB)?)?;
    for _ in 0..3 {
        let last = producer.append_group([Draft::new("one").key("k"), Draft::new("two")])?;
        producer.wait(last, Until::Durable, Duration::from_secs(60))?;
    }
    consumer.close()?;
    producer.close()?;
    let (found, read) = (Ring::inspect(dir)?, |name| fs::read(dir.join(name)).unwrap_or_default());
    Ok(Good {
        ring: RING_FILES.map(read),
        head: found.head,
        end: found.used as usize,
        sink: SINK_FILES.map(read),
    })
}

static GOOD: LazyLock<Good> =
    LazyLock::new(|| make(&Scratch::new().0).expect("good files can be made"));

/// Overwrites some of `bytes`, near to `start`.
fn edit(bytes: &mut [u8], start: usize, input: &mut Input<'_>) {
    let at = start + usize::from(input.byte());
    bytes.iter_mut().skip(at).zip(input.piece()).for_each(|(old, new)| *old = *new);
}

/// Corrects the checksum of what is sealed at the front of `bytes`.
fn reseal(bytes: &mut [u8]) {
    if let Some((prefix, rest)) = bytes.split_first_chunk_mut::<8>()
        && let Some(body) =
            rest.get(..u32::from_le_bytes([prefix[0], prefix[1], prefix[2], prefix[3]]) as usize)
    {
        prefix[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    }
}

/// A ring with any header, any records after its good ones, and any damage.
pub fn ring(bytes: &[u8]) {
    let (good, mut input, dir) = (&*GOOD, Input(bytes), Scratch::new());
    // Only the start of each part is ever used.
    let places = [0, RING_PARTS[0], RING_PARTS[1], RING_PARTS[2]];
    let (mut parts, mut mapped) =
        (places.map(|at| good.ring[0][at..][..4096].to_vec()), good.ring[1].clone());
    let records = Input(input.piece()).records(&mut { good.head });
    for file in [&mut parts[3], &mut mapped].into_iter().filter(|_| input.byte() < 128) {
        file.iter_mut().skip(good.end).zip(&records).for_each(|(old, new)| *old = *new);
    }
    while !input.0.is_empty() {
        edit(parts.get_mut(usize::from(input.byte() % 5)).unwrap_or(&mut mapped), 0, &mut input);
    }
    reseal(&mut parts[0][12..]);
    parts[1..3].iter_mut().for_each(|header| reseal(header));
    let synced = fs::File::create(dir.0.join(RING_FILES[0])).expect("there is room");
    places
        .iter()
        .zip(parts)
        .for_each(|(&at, part)| synced.write_all_at(&part, at as u64).expect("there is room"));
    fs::write(dir.0.join(RING_FILES[1]), mapped).expect("there is room");

    let _ = Ring::inspect(&dir.0);
    let _ = Ring::export(&dir.0, Seq(0), |op| {
        std::hint::black_box((op.headers().count(), op.appended()));
        Ok(())
    });
    let mut harness = Harness::new();
    if let Some(mut producer) = Ring::open_existing(&dir.0)
        .ok()
        .and_then(|ring| harness.node.recover("p", ring).ok()?.abandon().ok())
    {
        (0..5).for_each(|_| drop(producer.try_append(&[0; 1000])));
        harness.serve();
    }
}

/// Any bytes as a checkpoint, and a file sink with any journal and index.
pub fn checkpoints(bytes: &[u8]) {
    let mut sealed = [&[1], &(bytes.len() as u32).to_le_bytes()[..], &[0; 4], bytes].concat();
    reseal(&mut sealed[1..]);
    for checkpoint in [bytes, &sealed].into_iter().flat_map(Checkpoint::from_bytes) {
        assert_eq!(Checkpoint::from_bytes(&checkpoint.to_bytes()), Ok(checkpoint));
    }
    Filter::from_bytes(bytes);

    let (mut files, mut input, dir) = (GOOD.sink.clone(), Input(bytes), Scratch::new());
    let entries = Vec::from_iter(memchr::memmem::find_iter(&files[0], "oncepos"));
    let (kept, common) = (usize::from(input.byte()) % entries.len(), Seq(input.byte().into()));
    files[0].truncate(entries.get(kept + 1).copied().unwrap_or(usize::MAX));
    while !input.0.is_empty() {
        let file = usize::from(input.byte() % 3);
        edit(&mut files[file], if file == 0 { entries[kept] } else { 0 }, &mut input);
    }
    reseal(&mut files[0][entries[kept] + 8..]);
    reseal(&mut files[1]);
    SINK_FILES
        .iter()
        .zip(files)
        .for_each(|(name, bytes)| fs::write(dir.0.join(name), bytes).expect("there is room"));
    if let Ok(mut sink) = FileSink::open(dir.0.join("out"))
        && let Ok(checkpoint) = Sink::<()>::load(&mut sink)
    {
        let (from, producer) = (checkpoint.position("p"), Name::new("p").expect("it is valid"));
        let _ = crate::consume::with_advance(
            &producer,
            from,
            Position { seq: common, ..from },
            |group| sink.rollback(group),
        );
        let _ = Sink::<()>::load(&mut sink);
    }
}
