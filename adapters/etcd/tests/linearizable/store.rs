//! One member of a key-value store, as a process that takes requests on a Unix socket.
//! So its clients reach it even while it is cut off from the others.
//!
//! `put KEY VALUE` and `get KEY` are answered with `= VALUE`, with `no` if they have had no effect, or
//! with `unknown`. Keys and values are numbers, and 0 is the value of a key that has none.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use oncewire::replica::Replica;
use oncewire::{Checkpoint, Consumer, Fault, Group, MIB, Node, Ring, Sink, Until, WaitError};
use oncewire_etcd::Etcd;

pub const ETCD: &str = "10.0.0.100:2379";
const SILENCE: Duration = Duration::from_millis(200);
/// Long enough for a leader that has been cut off to learn, now and then, what became of its op.
const WAIT: Duration = Duration::from_secs(1);

type Map = Arc<Mutex<BTreeMap<u64, u64>>>;

/// A map that a kill takes back to its last sync.
struct Applier {
    map: Map,
    checkpoint: Checkpoint,
    file: PathBuf,
}

impl Sink for Applier {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        if self.file.exists() {
            let (map, checkpoint): (_, Vec<u8>) = serde_json::from_slice(&fs::read(&self.file)?)?;
            *self.map.lock().unwrap() = map;
            self.checkpoint = Checkpoint::from_bytes(&checkpoint)?;
        }
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        for op in group.ops() {
            let (key, value) = serde_json::from_slice(op.payload())?;
            self.map.lock().unwrap().insert(key, value);
        }
        self.checkpoint.apply(&group);
        Ok(())
    }

    /// No power fails in this test, so a rename is enough.
    fn sync(&mut self) -> Result<(), Fault> {
        let state = serde_json::to_vec(&(&*self.map.lock().unwrap(), self.checkpoint.to_bytes()))?;
        let draft = self.file.with_extension("new");
        fs::write(&draft, state)?;
        Ok(fs::rename(draft, &self.file)?)
    }
}

/// Member `number` is 10.0.0.`number`, and keeps its files in `dir`.
pub fn serve(number: &str, dir: &Path) -> Result<(), Fault> {
    let address = |number: &str| format!("10.0.0.{number}:7400");
    let node =
        Node::builder(number).listen(address(number)).plaintext().timeout(SILENCE).spawn()?;
    let (members, mut ring) = (["1", "2", "3"], Ring::open(dir.join(number), MIB)?);
    members.iter().try_for_each(|member| ring.expect_consumer(&format!("map@{member}")))?;
    let builder = node.replica("kv", ring).members(members.map(|it| (it, address(it))));
    let replica = builder.arbiter(Etcd::new([ETCD]).connect()?).join()?;
    let (map, file) = (Map::default(), dir.join(format!("{number}.json")));
    let applier = Applier { map: map.clone(), checkpoint: Checkpoint::default(), file };
    let applier = node.consumer("map").from("kv").run(applier)?;

    let socket = dir.join(format!("{number}.socket"));
    let _ = fs::remove_file(&socket);
    let answer = |line: &str| {
        Ok(match Vec::from_iter(line.split(' '))[..] {
            ["put", key, value] => put(&replica, key.parse()?, value.parse()?),
            ["get", key] => get(&replica, &applier, &map, key.parse()?)
                .map_or("no".into(), |it| format!("= {it}")),
            ["settled"] => if replica.status().survives_loss { "= 1" } else { "no" }.into(),
            _ => return Err(Fault::from("that is no request")),
        })
    };
    // A thread for each client, so that a read can come while a write is stuck.
    thread::scope(|scope| {
        for client in UnixListener::bind(socket)?.incoming() {
            let (client, answer) = (client?, &answer);
            scope.spawn(move || {
                let mut lines = BufReader::new(&client).lines().map_while(Result::ok);
                lines.try_for_each(|line| writeln!(&client, "{}", answer(&line).unwrap()))
            });
        }
        Ok(())
    })
}

fn put(replica: &Replica, key: u64, value: u64) -> String {
    let Ok(mut leader) = replica.lead(Duration::ZERO) else { return "no".into() };
    leader.set_timeout(Some(WAIT));
    let Ok(seq) = leader.append(&format!("[{key},{value}]")) else { return "no".into() };
    match leader.wait(seq, Until::Released, WAIT) {
        Ok(()) => format!("= {value}"),
        Err(WaitError::Dropped(_)) => "no".into(),
        Err(_) => "unknown".into(),
    }
}

fn get(replica: &Replica, applier: &Consumer, map: &Map, key: u64) -> Result<u64, WaitError> {
    applier.wait("kv", replica.lead(Duration::ZERO)?.confirm(WAIT)?, WAIT)?;
    Ok(map.lock().unwrap().get(&key).copied().unwrap_or(0))
}
