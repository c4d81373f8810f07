//! A real process that is killed at random moments while it appends or recovers.
//!
//! It has a binary of its own, because a child that is being started holds a copy of every lock.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use oncewire::{MIB, MemorySink, Node, Ring, RingError, Seq};

const TEST: &str =
    "a_process_killed_while_it_appends_and_twice_more_while_it_recovers_loses_no_returned_append";
const VICTIM: &str = "ONCEWIRE_TEST_VICTIM";
const LONG: Duration = Duration::from_secs(60);

fn payload(seq: u64) -> Vec<u8> {
    seq.to_le_bytes().repeat(seq as usize % 40)
}

/// Notes each seq that an append has returned, and stays after 5,000 of them.
fn victim(dir: &Path) {
    let (node, notes) = (
        Node::builder("victim").spawn().unwrap(),
        File::options().write(true).open(dir.join("notes")).unwrap(),
    );
    let mut producer = node.producer("p", Ring::open(dir.join("ring"), 64 * MIB).unwrap()).unwrap();
    for _ in 0..5000 {
        let next = producer.appended().0 + 1;
        let seq = match next % 3 {
            0 => producer.append_group([&payload(next), &payload(next + 1)]),
            _ => producer.append(&payload(next)),
        };
        notes.write_all_at(&seq.unwrap().0.to_le_bytes(), 0).unwrap();
    }
    std::thread::sleep(LONG);
}

#[test]
fn a_process_killed_while_it_appends_and_twice_more_while_it_recovers_loses_no_returned_append() {
    if let Some(dir) = std::env::var_os(VICTIM) {
        return victim(dir.as_ref());
    }
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (ring, notes) = (dir.path().join("ring"), dir.path().join("notes"));
    std::fs::write(&notes, [0; 8]).unwrap();
    let returned = || u64::from_le_bytes(std::fs::read(&notes).unwrap().try_into().unwrap());
    let start = || {
        Command::new(std::env::current_exe().unwrap())
            .arg(TEST)
            .env(VICTIM, dir.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };

    for _ in 0..15 {
        let (before, started, mut child) = (returned(), Instant::now(), start());
        while returned() == before {
            assert!(started.elapsed() < LONG && child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        let recovery = started.elapsed();
        assert!(
            matches!(Ring::open(&ring, MIB), Err(RingError::Locked(_))),
            "a second process is refused"
        );
        for moment in
            [Duration::from_millis(3), recovery, recovery].map(|span| span.mul_f64(rng.f64()))
        {
            std::thread::sleep(moment);
            child.kill().and_then(|()| child.wait()).unwrap();
            child = start();
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        let kept = Ring::open(&ring, MIB).unwrap().appended().0;
        assert!(
            kept >= returned() && !kept.is_multiple_of(3),
            "{kept} ops were kept of {}",
            returned()
        );
    }

    let node = Node::builder("checker").spawn().unwrap();
    let (last, mut seen) =
        (node.producer("p", Ring::open(&ring, MIB).unwrap()).unwrap().appended(), 0);
    let check = MemorySink::new(move |op| {
        seen += 1;
        if (op.seq(), op.payload()) == (Seq(seen), &payload(seen)) {
            Ok(())
        } else {
            Err("a wrong op".into())
        }
    });
    let consumer = node.consumer("c").on_failure(oncewire::OnFailure::Halt).run(check).unwrap();
    consumer.wait("p", last, LONG).unwrap();
}
