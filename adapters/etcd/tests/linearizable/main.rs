//! A key-value store on a replica set stays linearizable while its leaders are killed and cut off.
//!
//! Each member is a process in a network namespace of its own, and etcd runs on their switch.
//! `KILLS` and `PARTITIONS` set how many faults there are.

mod history;
mod store;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use oncewire_testkit::{EtcdCluster, LONG, Namespace, eventually};

use self::history::{Access, History};

const TEST: &str = "a_store_is_linearizable_through_kills_and_partitions";
/// A new key for each so many faults keeps the checker's work small.
const FAULTS_PER_KEY: u64 = 4;

/// A member's process, which is killed when this is dropped.
struct Member(Child);

impl Member {
    /// It is this test again, told by a variable to be a member.
    fn start(host: &Namespace, index: usize, dir: &Path) -> Self {
        let mut command = host.command(env::current_exe().unwrap());
        command.args([TEST, "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
        Self(command.env("MEMBER", (index + 1).to_string()).env("MEMBER_DIR", dir).spawn().unwrap())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// What the clients share.
struct Clients {
    dir: PathBuf,
    start: Instant,
    key: AtomicU64,
    last_value: AtomicU64,
    /// For each member, the highest value that it has said is written.
    written: [AtomicU64; 3],
    history: Mutex<History>,
    is_over: AtomicBool,
}

impl Clients {
    /// Returns `no` if the request was not sent, and nothing if the member died before it answered.
    fn ask(&self, member: usize, request: &str) -> String {
        let Ok(mut stream) = UnixStream::connect(self.dir.join(format!("{}.socket", member + 1)))
        else {
            return "no".into();
        };
        stream.set_read_timeout(Some(LONG)).unwrap();
        let mut answer = String::new();
        let _ = stream.write_all(format!("{request}\n").as_bytes());
        let _ = BufReader::new(stream).read_line(&mut answer);
        answer.strip_suffix('\n').unwrap_or_default().into()
    }

    fn run(&self, member: usize, is_writer: bool) {
        let now = || self.start.elapsed().as_nanos() as i64;
        while !self.is_over.load(SeqCst) {
            let (key, value) = (self.key.load(SeqCst), self.last_value.fetch_add(1, SeqCst) + 1);
            let request =
                if is_writer { format!("put {key} {value}") } else { format!("get {key}") };
            let (called, answer, returned) = (now(), self.ask(member, &request), now());
            let note =
                |access, returned| self.history.lock().unwrap().note(key, access, called, returned);
            match answer.strip_prefix("= ") {
                Some(_) if is_writer => {
                    note(Access::Put(value), Some(returned));
                    self.written[member].store(value, SeqCst);
                }
                Some(found) => note(Access::Get(found.parse().unwrap()), Some(returned)),
                None if is_writer && answer != "no" => note(Access::Put(value), None),
                None => {}
            }
            thread::sleep(Duration::from_micros(fastrand::u64(..4000)));
        }
    }

    /// Waits until one of the members that `is_wanted` picks has taken a write that began after this call.
    fn await_leader(&self, is_wanted: impl Fn(usize) -> bool) -> usize {
        let (floor, mut found) = (self.last_value.load(SeqCst), None);
        eventually(|| {
            found = (0..3)
                .find(|&member| is_wanted(member) && self.written[member].load(SeqCst) > floor);
            found.is_some()
        });
        found.unwrap()
    }
}

/// Ends the clients, also if the test fails.
struct Dismissal<'a>(&'a Clients);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

/// Cuts a member off in one of three ways, or mends that.
fn set_cut(switch: &Namespace, hosts: &[Namespace; 3], member: usize, kind: u64, is_cut: bool) {
    let block = |from: usize, to: usize| {
        // No machine has this address, so the packets vanish and no call fails.
        let (verb, lladdr) =
            if is_cut { ("replace", " lladdr 02:00:00:00:00:99") } else { ("del", "") };
        hosts[from].ip(&format!("neigh {verb} 10.0.0.{}{lladdr} dev wire", to + 1));
    };
    let others = [(member + 1) % 3, (member + 2) % 3];
    match kind % 3 {
        // From etcd too.
        0 => switch.ip(&format!(
            "link set port{} {}",
            member + 1,
            if is_cut { "nomaster" } else { "master bridge0" }
        )),
        1 => others.into_iter().for_each(|other| block(member, other)),
        _ => others.into_iter().for_each(|other| block(other, member)),
    }
}

#[test]
#[ignore = "needs root, for network namespaces, and etcd"]
fn a_store_is_linearizable_through_kills_and_partitions() {
    if let (Ok(number), Some(dir)) = (env::var("MEMBER"), env::var_os("MEMBER_DIR")) {
        return store::serve(&number, dir.as_ref()).unwrap();
    }
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (kills, partitions): (u64, u64) = (setting("KILLS", 30), setting("PARTITIONS", 6));
    let (dir, (switch, hosts)) = (tempfile::tempdir().unwrap(), Namespace::switched());
    let _etcd = EtcdCluster::start_in(&switch, store::ETCD);
    let start = |index: usize| Some(Member::start(&hosts[index], index, dir.path()));
    let mut members = [0, 1, 2].map(start);
    let clients = &Clients {
        dir: dir.path().into(),
        start: Instant::now(),
        key: AtomicU64::new(0),
        last_value: AtomicU64::new(0),
        written: Default::default(),
        history: Mutex::default(),
        is_over: AtomicBool::new(false),
    };

    thread::scope(|scope| {
        let _dismissal = Dismissal(clients);
        for (member, is_writer) in (0..3).flat_map(|member| [(member, true), (member, false)]) {
            scope.spawn(move || clients.run(member, is_writer));
        }
        let (total, mut cuts) = (kills + partitions, 0);
        for fault in 1..=total {
            eventually(|| (0..3).all(|member| clients.ask(member, "settled") != "no"));
            clients.key.store(fault / FAULTS_PER_KEY, SeqCst);
            let leader = clients.await_leader(|_| true);
            if cuts < fault * partitions / total {
                cuts += 1;
                set_cut(&switch, &hosts, leader, cuts, true);
                clients.await_leader(|member| member != leader);
                set_cut(&switch, &hosts, leader, cuts, false);
            } else {
                members[leader] = None;
                clients.await_leader(|member| member != leader);
                members[leader] = start(leader);
            }
        }
    });
    let history = clients.history.lock().unwrap();
    println!("{kills} kills and {partitions} partitions, with {} reads and writes", history.len());
    assert_eq!(history.faulty_keys(), [0; 0]);
}
