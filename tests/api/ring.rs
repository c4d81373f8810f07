//! Rings on disk, and what is wrong with them.

use std::fs;
use std::process::Command;

use oncewire::*;

use crate::support::*;

#[test]
fn a_ring_keeps_its_size_its_ops_and_its_producer() {
    let (node, dir) = (listener("n"), tempfile::tempdir().unwrap());
    let path = dir.path().join("not/yet there");
    let mut producer = node.producer("p", Ring::open(&path, MIB).unwrap()).unwrap();
    append(&mut producer, 10);
    assert!(matches!(Ring::open(&path, MIB), Err(RingError::Locked(_))));
    producer.close().unwrap();

    let ring = Ring::open(&path, 4 * MIB).unwrap();
    assert_eq!((ring.capacity(), ring.appended()), (MIB, Seq(10)));
    assert!(matches!(node.producer("q", ring), Err(Error::Ring(RingError::OtherProducer { .. }))));
    assert_eq!(
        node.producer("p", Ring::open(&path, MIB).unwrap()).unwrap().append("more").unwrap(),
        Seq(11)
    );
}

#[test]
fn files_that_are_missing_short_or_foreign_give_an_error_or_are_rebuilt() {
    let reopen = |spoil: &dyn Fn(&std::path::Path)| {
        let dir = tempfile::tempdir().unwrap();
        append(&mut listener("n").producer("p", Ring::open(&dir, MIB).unwrap()).unwrap(), 1000);
        spoil(dir.path());
        Ring::open(&dir, MIB).map(|ring| ring.appended())
    };
    let cut = |path| {
        fs::File::options()
            .write(true)
            .open::<std::path::PathBuf>(path)
            .unwrap()
            .set_len(5000)
            .unwrap()
    };
    assert_eq!(
        reopen(&|dir| fs::remove_file(dir.join("ring.mapped")).unwrap()).unwrap(),
        Seq(1000)
    );
    assert_eq!(reopen(&|dir| cut(dir.join("ring.mapped"))).unwrap(), Seq(1000));
    for outcome in [
        reopen(&|dir| fs::remove_file(dir.join("ring.synced")).unwrap()),
        reopen(&|dir| cut(dir.join("ring.synced"))),
        reopen(&|dir| fs::write(dir.join("ring.synced"), "my notes").unwrap()),
    ] {
        assert!(matches!(outcome, Err(RingError::Unreadable { .. })), "{outcome:?}");
    }
    assert!(
        [0, 100, u64::MAX]
            .into_iter()
            .all(|size| matches!(Ring::memory(size), Err(RingError::Capacity(_))))
    );
}

/// A small file system in memory, unmounted when this is dropped.
struct SmallDisk(tempfile::TempDir);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small tmpfs"]
fn a_full_disk_is_an_error_at_open_and_never_a_signal() {
    let disk = SmallDisk(tempfile::tempdir().unwrap());
    let root = disk.0.path();
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=8m", "tmpfs"])
            .arg(root)
            .status()
            .unwrap()
            .success()
    );
    for too_large in [4 * MIB, 64 * MIB] {
        assert!(matches!(Ring::open(root.join("ring"), too_large), Err(RingError::NoSpace { .. })));
    }

    // Once it is open, a ring needs no more space, however full the disk gets.
    let ((near, far), store) = (linked(), Store::default());
    let mut producer = near.producer("p", Ring::open(root.join("ring"), 2 * MIB).unwrap()).unwrap();
    let fill = |name| assert!(fs::write(root.join(name), vec![1; 8 << 20]).is_err());
    fill("filler");
    far.consumer("c")
        .run(store.clone())
        .unwrap()
        .wait("p", append(&mut producer, 100_000), LONG)
        .unwrap();
    store.assert_holds("p", 100_000);
    producer.close().unwrap();

    // A mapped file with holes, as a copy may have, is not trusted to have its space.
    fs::File::create(root.join("ring/ring.mapped")).unwrap().set_len(2 * MIB).unwrap();
    fill("more filler");
    assert!(matches!(Ring::open(root.join("ring"), MIB), Err(RingError::NoSpace { .. })));
}

#[test]
fn a_ring_is_resized_with_its_history_but_never_below_what_a_consumer_lacks() {
    let (dir, (near, far), store) = (tempfile::tempdir().unwrap(), linked(), Store::default());
    let mut producer = near.producer("p", Ring::open(&dir, 64 * KIB).unwrap()).unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    let last = append(&mut producer, 3000);
    producer.wait(last, Until::Durable, LONG).unwrap();
    consumer.close().unwrap();
    append(&mut producer, 200);
    producer.close().unwrap();

    let Err(RingError::TooSmall { needed, .. }) = Ring::resize(&dir, 4 * KIB) else { panic!() };
    assert_eq!(Ring::open_existing(&dir).unwrap().capacity(), 64 * KIB);
    assert_eq!(Ring::resize(&dir, needed).unwrap().appended(), Seq(3200));
    let ring = Ring::resize(&dir, MIB).unwrap();
    assert_eq!((ring.capacity(), ring.repairs()), (MIB, &[][..]));
    let mut producer = near.producer("p", ring).unwrap();
    let last = append(&mut producer, 5000);
    far.consumer("c").run(store.clone()).unwrap().wait("p", last, LONG).unwrap();
    store.assert_holds("p", 8200);
}
