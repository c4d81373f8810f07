//! Real power cuts: a file system on a loop device is shut down with nothing flushed.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};

use std::thread;
use std::time::Duration;

use oncewire_testkit::Volume;

use crate::support::*;

const CUTS: usize = 50;

/// A reboot also empties shared memory, where the ring's last epoch has its witness.
fn forget_witness(site: &Site) {
    let ring: serde_json::Value =
        serde_json::from_str(&site.start("inspect --json disk/ring").ends(0, "").stdout()).unwrap();
    let epoch = format!("-{}.{}", ring["head"]["term"], ring["head"]["ordinal"]);
    for entry in fs::read_dir("/dev/shm").unwrap().flatten() {
        if entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.starts_with("oncewire-") && name.ends_with(&epoch))
        {
            fs::remove_file(entry.path()).unwrap();
        }
    }
}

/// Returns how many of the cuts ended with ops being handed back.
fn survive_cuts(release: &str) -> usize {
    let (site, mut rng) = (Site::new(), fastrand::Rng::with_seed(1));
    let (volume, mut recv) = (
        Volume::new(&site.path("disk")),
        site.start("recv --consumer c --label --out out --listen @"),
    );
    let received = || fs::metadata(site.path("out")).map_or(0, |file| file.len());
    let (mut lines, mut hand_backs) = (Received::default(), 0);
    for life in 0..=CUTS {
        let mut send = site.start(&format!(
            "send --producer p --ring disk/ring --ring-size 1MiB --release {release} --connect @"
        ));
        let mut input = send.child.stdin.take().unwrap();
        writeln!(input, "life {life} begins").unwrap();
        eventually(|| {
            assert!(!recv.has_ended() && !send.has_ended(), "{}{}", recv.stderr(), send.stderr());
            lines.catch_up(&site).ends_with(&format!("\tlife {life} begins\n"))
        });
        hand_backs += usize::from(send.stderr().contains("handed back"));

        // The ring ends with what the consumer has, op for op, from before the cut up to the new one.
        let retained = site.start("export --label disk/ring").ends(0, "").stdout();
        assert!(
            lines.text.ends_with(&retained) && (life == 0 || retained.lines().count() > 1),
            "cut {life}"
        );
        if life == CUTS {
            drop(input);
            send.ends(0, "");
            break;
        }

        let (goal, pause) =
            (received() + rng.u64(1..2 << 20), Duration::from_micros(rng.u64(..3000)));
        let load = thread::spawn(move || {
            let hundred = |round| {
                String::from_iter(
                    (0..100).map(|line| format!("line {round}.{line} of life {life}\n")),
                )
            };
            (0..).take_while(|&round| input.write_all(hundred(round).as_bytes()).is_ok()).count()
        });
        eventually(|| received() >= goal);
        thread::sleep(pause);
        volume.cut_power(&mut send.child);
        load.join().unwrap();
        if rng.bool() {
            forget_witness(&site);
        }
    }
    println!("{release}: {} ops, {CUTS} cuts, {hand_backs} hand-backs", lines.count);
    hand_backs
}

/// The consumer's output, whose seqs are checked as it grows. Only the end of it is kept.
#[derive(Default)]
struct Received {
    text: String,
    len: u64,
    count: u64,
}

impl Received {
    fn catch_up(&mut self, site: &Site) -> &str {
        let mut new = String::new();
        if let Ok(mut file) = File::open(site.path("out")) {
            file.seek(SeekFrom::Start(self.len))
                .and_then(|_| file.read_to_string(&mut new))
                .unwrap();
        }
        self.text.drain(..self.text.len().saturating_sub(4 << 20));
        for line in new.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            (self.count, self.len) = (self.count + 1, self.len + line.len() as u64);
            assert!(line.starts_with(&format!("p\t{}\t", self.count)), "{line}");
            self.text.push_str(line);
        }
        &self.text
    }
}

#[test]
#[ignore = "needs root, to mount a loop device, and xfs_io to shut its file system down"]
fn synced_release_loses_nothing_that_was_received_in_fifty_power_cuts() {
    assert_eq!(survive_cuts("synced"), 0);
}

#[test]
#[ignore = "needs root, to mount a loop device, and xfs_io to shut its file system down"]
fn eager_release_loses_nothing_that_was_received_in_fifty_power_cuts() {
    assert!(survive_cuts("eager") > 0, "no cut lost anything that had been sent");
}

/// A write through the mapping would need a new block, and with none to be had it would raise SIGBUS.
#[test]
#[ignore = "needs root, to mount a loop device, and mkfs.xfs"]
fn a_ring_that_shares_its_blocks_with_a_backup_is_refused_on_a_full_disk() {
    use oncewire::{MIB, Node, Ring, RingError};

    let dir = tempfile::tempdir().unwrap();
    let mount = dir.path().join("xfs");
    let (_volume, ring) = (Volume::xfs(&mount), mount.join("ring"));
    let node = Node::builder("n").spawn().unwrap();
    let mut producer = node.producer("p", Ring::open(&ring, 32 * MIB).unwrap()).unwrap();
    (0..30).for_each(|_| _ = producer.append(&vec![7; MIB as usize]).unwrap());
    producer.close().unwrap();
    let mut backup = std::process::Command::new("cp");
    oncewire_testkit::run(
        backup.args(["-r", "--reflink=always"]).args([&ring, &mount.join("backup")]),
    );
    let mut filler = std::fs::File::create(mount.join("filler")).unwrap();
    std::io::copy(&mut std::io::repeat(1), &mut filler).unwrap_err();
    assert!(matches!(Ring::open_existing(&ring), Err(RingError::NoSpace { .. })));
    filler.set_len(0).unwrap();
    assert_eq!(Ring::open_existing(&ring).unwrap().appended().0, 30);
}
