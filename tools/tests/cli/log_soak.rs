//! A log that is followed and copied while both files are rotated, and both commands are killed.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::*;

const COMMANDS: [&str; 2] = [
    "send --producer p --ring ring --ring-size 256KiB --expect c --listen @ --follow logs/app.log",
    "recv --consumer c --out out --connect @",
];

/// Writes lines of any bytes to the log, in pieces that end anywhere, and rotates it as logrotate
/// does. Returns all that it wrote, and how often it rotated.
fn write_log(site: &Site, is_over: &AtomicBool) -> (Vec<u8>, u32) {
    let (mut rng, mut written, mut rotations) = (Rng::with_seed(2), Vec::new(), 0);
    let open =
        || File::options().append(true).create(true).open(site.path("logs/app.log")).unwrap();
    let mut log = open();
    while !is_over.load(Ordering::Relaxed) {
        let mut lines = Vec::new();
        for _ in 0..rng.usize(1..40) {
            lines.extend((0..rng.usize(..200)).map(|_| rng.u8(..)).filter(|&byte| byte != b'\n'));
            lines.push(b'\n');
        }
        let rotates = rng.u8(..100) == 0;
        let (by_rename, old) =
            (rng.bool(), |number: u32| site.path(&format!("logs/app.log.{number}")));
        if rotates {
            rotations += 1;
            (1..rotations)
                .rev()
                .for_each(|number| fs::rename(old(number), old(number + 1)).unwrap());
            if by_rename {
                fs::rename(site.path("logs/app.log"), old(1)).unwrap();
                open();
            } else {
                fs::copy(site.path("logs/app.log"), old(1)).unwrap();
                log.set_len(0).unwrap();
            }
        }
        // After a rename, these lines still go to the old file.
        let (first, second) = lines.split_at(rng.usize(..lines.len()));
        for piece in [first, second] {
            log.write_all(piece).unwrap();
            thread::sleep(Duration::from_micros(rng.u64(..4000)));
        }
        if rotates {
            log = open();
        }
        written.extend(lines);
    }
    (written, rotations)
}

/// It lasts for `SOAK_SECONDS`, or for 10.
#[test]
fn a_log_that_is_rotated_at_both_ends_arrives_byte_for_byte_under_random_kills() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(10, |text| text.parse().unwrap());
    let (site, mut rng, is_over) = (Site::new(), Rng::with_seed(1), AtomicBool::new(false));
    fs::create_dir(site.path("logs")).unwrap();
    let mut running = COMMANDS.map(|args| site.start(args));
    // Files that were rotated before the log was first followed are not sent.
    running[0].says("does not exist");
    let (mut outputs, mut kills, mut failures) = (Vec::new(), [0, 0], Vec::new());

    let (written, rotations) = thread::scope(|scope| {
        let (writer, start) = (scope.spawn(|| write_log(&site, &is_over)), Instant::now());
        while start.elapsed() < Duration::from_secs(seconds) {
            let longest_ms = if rng.bool() { 20 } else { 600 };
            thread::sleep(Duration::from_millis(rng.u64(..longest_ms)));
            if rng.u8(..3) == 0 && !site.read("out").is_empty() {
                outputs.push(format!("out.{}", outputs.len()));
                site.rename("out", outputs.last().unwrap());
                // A process that has only just been started does not handle the signal yet.
                let _ = rustix::process::kill_process(
                    rustix::process::Pid::from_child(&running[1].child),
                    Signal::HUP,
                );
                continue;
            }
            let victim = rng.usize(..2);
            let has_failed = running[victim]
                .child
                .try_wait()
                .unwrap()
                .is_some_and(|status| status.code().is_some());
            running[victim].kill();
            let stderr = running[victim].stderr();
            failures.extend((has_failed || stderr.contains("gone for good")).then_some(stderr));
            thread::sleep(Duration::from_millis(if rng.u8(..10) == 0 {
                rng.u64(..1500)
            } else {
                0
            }));
            running[victim] = site.start(COMMANDS[victim]);
            kills[victim] += 1;
        }
        is_over.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });

    running[1].kill();
    running[1] = site.start(COMMANDS[1]);
    outputs.push("out".into());
    let len = |name: &String| site.path(name).metadata().map_or(0, |file| file.len() as usize);
    assert_eq!(failures, [""; 0]);
    eventually(|| outputs.iter().map(len).sum::<usize>() >= written.len());
    let output = Vec::from_iter(outputs.iter().flat_map(|name| site.read(name)));
    let same = output.iter().zip(&written).take_while(|(a, b)| a == b).count();
    assert_eq!(
        [same, output.len()],
        [written.len(); 2],
        "the bytes that agree, and all of the output"
    );
    assert!(rotations > 0 && outputs.len() > 1 && kills.iter().all(|&kills| kills > 0));
    println!(
        "{} bytes; the log was rotated {rotations} times and the output {} times; send was killed {} times and recv {} times",
        written.len(),
        outputs.len() - 1,
        kills[0],
        kills[1]
    );
}
