//! The exactly-once file, after every kind of interruption and meddling.

use std::fs;
use std::path::{Path, PathBuf};

use oncewire::*;

use crate::support::*;

fn lines(count: u64) -> Vec<u8> {
    payloads(count).into_iter().flat_map(|op| op.into_iter().chain(*b"\n")).collect()
}

struct Setting {
    node: Node,
    producer: Producer,
    out: PathBuf,
    positions: PathBuf,
    _dir: tempfile::TempDir,
}

impl Setting {
    /// A file that holds 100 ops, and was closed in good order.
    fn new() -> Self {
        let (node, dir) = (listener("n"), tempfile::tempdir().unwrap());
        let (out, positions) = (dir.path().join("out.txt"), dir.path().join("out.txt.position"));
        let mut setting = Self { producer: producer(&node, "p"), node, out, positions, _dir: dir };
        setting.run(100).close().unwrap();
        setting
    }

    fn run(&mut self, count: u64) -> Consumer {
        let consumer = self.node.consumer("c").run(FileSink::open(&self.out).unwrap()).unwrap();
        consumer.wait("p", append(&mut self.producer, count), LONG).unwrap();
        consumer
    }

    fn files(&self) -> [Option<Vec<u8>>; 2] {
        [&self.out, &self.positions].map(|path| fs::read(path).ok())
    }
}

#[test]
fn whatever_part_of_the_last_writes_survives_the_file_ends_up_exact() {
    let mut setting = Setting::new();
    let consumer = setting.run(0);
    let synced = fs::read(&setting.positions).unwrap().len();
    for _ in 0..5 {
        consumer.wait("p", append(&mut setting.producer, 20), LONG).unwrap();
    }
    let [Some(out), Some(positions)] = setting.files() else { panic!("both exist") };
    consumer.close().unwrap();

    // A sync puts the file on disk before its entry, so the file is cut only if no entry says so.
    let later_sync = positions[synced..]
        .windows(17)
        .position(|entry| entry.starts_with(b"oncepos") && entry[16] == 1);
    let (unsynced_end, mut rng) =
        (later_sync.map_or(positions.len(), |at| synced + at), fastrand::Rng::with_seed(1));
    for round in 0..40 {
        let mut torn = out[..rng.usize(lines(100).len()..=out.len())].to_vec();
        if round % 2 == 0 {
            let at = rng.usize(lines(100).len()..=torn.len());
            torn[at..].fill(0);
        }
        fs::write(&setting.out, torn).unwrap();
        fs::write(&setting.positions, &positions[..rng.usize(synced..=unsynced_end)]).unwrap();
        setting.run(0).close().unwrap();
        assert!(fs::read(&setting.out).unwrap() == lines(200), "round {round}");
    }
}

#[test]
fn a_file_that_its_positions_do_not_describe_is_refused_and_left_alone() {
    let meddlings: [fn(&Path, &Path); 6] = [
        |out, _| fs::remove_file(out).unwrap(),
        |_, positions| fs::remove_file(positions).unwrap(),
        |_, positions| fs::write(positions, "garbage").unwrap(),
        |out, _| fs::write(out, lines(99)).unwrap(),
        |out, _| fs::write(out, lines(101)).unwrap(),
        |out, _| fs::write(out, vec![b'x'; lines(100).len()]).unwrap(),
    ];
    for meddle in meddlings {
        let setting = Setting::new();
        meddle(&setting.out, &setting.positions);
        let before = setting.files();
        assert!(matches!(FileSink::open(&setting.out), Err(FileSinkError::Mismatch { .. })));
        assert_eq!(setting.files(), before);
    }
}

#[test]
fn a_file_has_one_writer_and_must_be_a_file() {
    let mut setting = Setting::new();
    let _running = setting.run(1);
    assert!(matches!(FileSink::open(&setting.out), Err(FileSinkError::Locked(_))));
    assert!(matches!(FileSink::open("/dev/null"), Err(FileSinkError::NotAFile(_))));
}

#[test]
fn a_checkpoint_survives_its_encoding_and_notices_any_change() {
    let setting = Setting::new();
    let checkpoint = FileSink::open(&setting.out).unwrap().load().unwrap();
    let mut bytes = checkpoint.to_bytes();
    assert_eq!(Checkpoint::from_bytes(&bytes).unwrap().position("p").seq, Seq(100));
    for at in 0..bytes.len() {
        bytes[at] ^= 1;
        assert!(
            Checkpoint::from_bytes(&bytes).is_err()
                && Checkpoint::from_bytes(&bytes[..at]).is_err()
        );
        bytes[at] ^= 1;
    }
}

#[test]
fn a_renamed_file_is_finished_and_its_positions_go_on_in_a_new_one() {
    let mut setting = Setting::new();
    let rotated = setting.out.with_extension("1");
    let mut sink = FileSink::open(&setting.out).unwrap();
    fs::rename(&setting.out, &rotated).unwrap();
    sink.reopen().unwrap();
    drop(sink);
    assert_eq!(FileSink::verify(&setting.out).unwrap().position("p").seq, Seq(100));
    setting.run(50).close().unwrap();
    assert_eq!(fs::read(&rotated).unwrap(), lines(100));
    assert_eq!(fs::read(&setting.out).unwrap(), lines(150)[lines(100).len()..]);
}
