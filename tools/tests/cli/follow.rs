//! `send --follow`, and what can happen to a log.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;

use crate::support::*;

const FOLLOW: &str = "send --producer p --ring ring --ring-size 1MiB --connect @ --follow app.log";

/// A log, and a consumer that is to end up with each line written to it.
struct Log {
    site: Site,
    _recv: Running,
    expected: String,
    count: u32,
}

impl Log {
    fn new() -> Self {
        let site = Site::new();
        let _recv = site.start("recv --consumer c --out out --listen @");
        Self { site, _recv, expected: String::new(), count: 0 }
    }

    fn follow(&self) -> Running {
        self.site.start(FOLLOW)
    }

    fn next_lines(&mut self, count: u32) -> String {
        let lines = tagged("line ", self.count + 1..=self.count + count);
        self.count += count;
        self.expected += &lines;
        lines
    }

    fn write(&mut self, count: u32) {
        let lines = self.next_lines(count);
        self.site.append("app.log", lines);
    }

    fn shift_old_files(&self) {
        for number in (1..9).rev() {
            let _ = fs::rename(
                self.site.path(&format!("app.log.{number}")),
                self.site.path(&format!("app.log.{}", number + 1)),
            );
        }
    }

    fn rename(&self) {
        self.shift_old_files();
        self.site.rename("app.log", "app.log.1");
    }

    fn copy_and_truncate(&self) {
        self.shift_old_files();
        fs::copy(self.site.path("app.log"), self.site.path("app.log.1")).unwrap();
        self.site.write("app.log", "");
    }

    /// Moves a file's bytes to a new file, which keeps its time, as compressing and unpacking do.
    fn repack(&self, from: &str, to: &str) {
        let modified = self.site.path(from).metadata().unwrap().modified().unwrap();
        self.let_file_times_move_on();
        self.site.write(to, self.site.read(from));
        File::open(self.site.path(to)).unwrap().set_modified(modified).unwrap();
        fs::remove_file(self.site.path(from)).unwrap();
    }

    fn let_file_times_move_on(&self) {
        let now = || {
            self.site.write("clock", "tick");
            self.site.path("clock").metadata().unwrap().modified().unwrap()
        };
        let start = now();
        eventually(|| now() > start + std::time::Duration::from_millis(10));
    }

    #[track_caller]
    fn arrives(&self) {
        eventually(|| self.site.read("out").len() >= self.expected.len());
        assert_eq!(String::from_utf8(self.site.read("out")).unwrap(), self.expected);
    }
}

#[test]
fn it_waits_for_the_file_and_for_whole_lines() {
    let mut log = Log::new();
    log.site.write("app.log.1", "from before\n");
    let mut send = log.follow();
    send.says("which does not exist");
    log.write(3);
    log.site.append("app.log", "pay bob 25");
    log.arrives();
    send.signal(Signal::TERM).ends(0, "");
    let _send = log.follow();
    log.site.append("app.log", "00\n");
    log.expected += "pay bob 2500\n";
    log.arrives();
}

#[test]
fn lines_that_go_to_the_old_file_after_a_rename_come_before_the_new_ones() {
    let mut log = Log::new();
    log.write(5);
    let send = log.follow();
    log.arrives();
    log.rename();
    log.site.write("app.log", "");
    let late = log.next_lines(5);
    log.site.append("app.log.1", late);
    log.write(5);
    log.arrives();
    assert_eq!(send.stderr(), "");
}

#[test]
fn every_kind_of_rotation_is_followed_while_it_runs_and_while_it_is_down() {
    let (mut log, mut rng) = (Log::new(), fastrand::Rng::with_seed(1));
    log.write(1);
    let mut send = log.follow();
    log.arrives();
    for round in 0..24 {
        let is_down = round % 3 != 0;
        match round % 3 {
            1 => send.kill(),
            2 => _ = send.signal(Signal::TERM).ends(0, ""),
            _ => {}
        }
        for _ in 0..rng.u8(1..=3) {
            let count = [1, 3, 200][rng.usize(..3)];
            log.write(count);
            if rng.bool() { log.rename() } else { log.copy_and_truncate() }
        }
        if rng.bool() {
            log.write(rng.u32(1..300));
        } else {
            log.site.append("app.log", "");
        }
        if is_down {
            send = log.follow();
        }
        log.arrives();
        assert!(!send.stderr().contains("gone"), "round {round}: {}", send.stderr());
    }
}

#[test]
fn a_new_file_with_the_same_lines_is_sent_too() {
    let mut log = Log::new();
    let ticks = "tick\n".repeat(100);
    log.site.write("app.log", &ticks);
    log.expected = ticks.clone();
    let mut send = log.follow();
    log.arrives();
    send.kill();
    for _ in 0..2 {
        log.rename();
        log.site.write("app.log", &ticks);
        log.expected += &ticks;
    }
    let _send = log.follow();
    log.arrives();
}

#[test]
fn lines_that_are_gone_for_good_are_reported() {
    let mut log = Log::new();
    log.write(100);
    let mut send = log.follow();
    log.arrives();
    log.site.write("app.log", "");
    log.write(200);
    log.arrives();
    send.says("truncated").kill();

    log.site.append("app.log", "never read\n");
    fs::remove_file(log.site.path("app.log")).unwrap();
    log.write(300);
    log.follow().says("gone for good: the file that was sent up to line 200");
    let _send = log.follow();
    log.arrives();
}

#[test]
fn a_writer_that_goes_on_at_its_old_offset_after_a_truncation_sends_no_nul_bytes() {
    let mut log = Log::new();
    let mut writer = File::create(log.site.path("app.log")).unwrap();
    let _send = log.follow();
    for _ in 0..3 {
        writer.write_all(log.next_lines(1000).as_bytes()).unwrap();
        log.arrives();
        log.copy_and_truncate();
    }
}

#[test]
fn files_that_are_deleted_while_the_ring_is_full_are_still_sent() {
    let site = Site::new();
    let files = [tagged("a", 1..=2000), tagged("b", 1..=10), tagged("c", 1..=10)];
    site.write("app.log", &files[0]);
    let send = site.start(&format!(
        "send --producer p --ring ring --ring-size 4KiB --node {} --listen @ --follow app.log",
        site.node()
    ));
    eventually(|| site.status().contains("its ring is full"));
    for lines in &files[1..] {
        fs::remove_file(site.path("app.log")).unwrap();
        site.write("app.log", lines);
        let is_log = |link: fs::DirEntry| {
            link.path().read_link().is_ok_and(|path| path == site.path("app.log"))
        };
        eventually(|| {
            fs::read_dir(format!("/proc/{}/fd", send.child.id())).unwrap().flatten().any(is_log)
        });
    }
    let _recv = site.start("recv --consumer c --out out --connect @");
    eventually(|| site.read("out") == files.concat().as_bytes());
}

#[test]
fn a_restart_does_not_read_the_file_from_its_start() {
    let mut log = Log::new();
    log.site.write("app.log", format!("{}\n", "x".repeat(999)).repeat(20_000));
    log.expected = String::from_utf8(log.site.read("app.log")).unwrap();
    let mut send = log.follow();
    log.arrives();
    send.kill();
    log.write(1);
    let send = log.follow();
    log.arrives();
    let counters = fs::read_to_string(format!("/proc/{}/io", send.child.id())).unwrap();
    let read: usize = counters.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(read < log.expected.len() / 2, "{read} bytes were read");
}

#[test]
fn it_takes_over_from_a_plain_send_and_from_a_node() {
    let mut log = Log::new();
    log.write(50);
    log.site
        .start("send --producer p --ring ring --ring-size 1MiB --connect @ app.log")
        .ends(0, "");
    log.write(50);
    let mut send = log.follow();
    log.arrives();
    send.kill();
    log.write(50);
    let config = format!(
        "connect = '{}'\n[[producer]]\nname = 'p'\nring = 'ring'\nfollow = 'app.log'",
        log.site.address
    );
    log.site.write("node.toml", config);
    let _run = log.site.start("run node.toml");
    log.arrives();
}

#[test]
fn a_line_that_is_too_long_stops_it_until_it_is_told_to_skip() {
    let mut log = Log::new();
    log.write(2);
    log.site.append("app.log", format!("{}\n", "x".repeat(2 << 20)));
    log.write(2);
    log.follow().ends(1, "line 3 is over the limit").ends(1, "--skip-bad-lines");
    for _ in 0..2 {
        let _send = log.site.start(&format!("{FOLLOW} --skip-bad-lines"));
        log.write(1);
        log.arrives();
    }
}

#[test]
fn what_cannot_be_followed_is_refused() {
    let site = Site::new();
    site.make_fifo("fifo");
    let send = "send --producer p --ring ring --listen @ --follow";
    site.start(send).ends(2, "needs a FILE");
    site.start(&format!("{send} fifo")).ends(1, "only a regular file");
    site.start(&format!("{send} a b")).ends(2, "one input");
    site.start(&format!("{send} a --no-wait")).ends(2, "cannot be used with");
    assert!(!site.path("ring").exists());
}

#[test]
fn a_middle_file_that_was_compressed_unread_is_reported() {
    let mut log = Log::new();
    log.write(100);
    let mut send = log.follow();
    log.arrives();
    send.kill();
    log.rename();
    log.let_file_times_move_on();
    log.site.write("app.log", "never read\n");
    log.rename();
    log.repack("app.log.1", "app.log.1.gz");
    log.write(100);
    let mut send = log.follow();
    log.arrives();
    send.says("app.log.1.gz\" was compressed unread");
}

#[test]
fn an_old_file_that_is_unpacked_is_not_sent_again() {
    let mut log = Log::new();
    log.write(100);
    let mut send = log.follow();
    log.arrives();
    log.let_file_times_move_on();
    log.write(100);
    log.rename();
    log.write(100);
    log.arrives();
    log.repack("app.log.1", "app.log.1.gz");
    send.kill();
    log.repack("app.log.1.gz", "app.log.1");
    log.rename();
    log.write(100);
    let send = log.follow();
    log.arrives();
    assert_eq!(send.stderr(), "");
}

#[test]
fn a_link_that_is_pointed_at_one_dated_file_after_another_is_followed() {
    let mut log = Log::new();
    for day in 1..=4 {
        let name = format!("app-2026010{day}.log");
        log.site.write(&name, "");
        std::os::unix::fs::symlink(&name, log.site.path("link")).unwrap();
        log.site.rename("link", "app.log");
        log.write(100);
        if day % 3 == 1 {
            let _send = log.follow();
            log.arrives();
        }
    }
}
