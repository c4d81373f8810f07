//! A replicated key-value store on three nodes, with linearizable reads and writes.
//!
//! `cargo run -p oncewire-sqlite --example kv` writes to it, takes its leader away, and shows the pause.
//! The nodes share this process only so that one command runs them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncewire::replica::Replica;
use oncewire::{Consumer, Draft, Fault, MIB, MemorySink, Node, Ring, Until};
use oncewire_sqlite::SqliteArbiter;

const TIMEOUT: Duration = Duration::from_secs(30);

/// One member of the store. Dropping it ends its node.
struct Store {
    node: Node,
    replica: Replica,
    applier: Consumer,
    map: Arc<Mutex<BTreeMap<Vec<u8>, String>>>,
}

impl Store {
    fn join(node: Node, members: &[(String, String)], dir: &Path) -> Result<Self, Fault> {
        let ring = Ring::open(dir.join(node.name()), 16 * MIB)?;
        let arbiter = SqliteArbiter::open(dir.join("arbiter.db"))?;
        let replica = node.replica("kv", ring).members(members.to_vec()).arbiter(arbiter).join()?;

        // Every member applies the released ops, in the same order.
        let map = Arc::new(Mutex::new(BTreeMap::new()));
        let applied = map.clone();
        let applier = node.consumer("map").from("kv").run(MemorySink::new(move |op| {
            let value = String::from_utf8(op.payload().into())?;
            applied.lock().unwrap().insert(op.key().unwrap_or_default().into(), value);
            Ok(())
        }))?;
        Ok(Self { node, replica, applier, map })
    }

    /// Once this returns, the write survives the loss of any one member.
    fn put(&self, key: &str, value: &str) -> Result<(), Fault> {
        let mut leader = self.replica.lead(Duration::ZERO)?;
        let seq = leader.append(Draft::new(value).key(key))?;
        Ok(leader.wait(seq, Until::Released, TIMEOUT)?)
    }

    /// It sees every write that has returned, since a standby first confirms that this member still leads.
    fn get(&self, key: &str) -> Result<Option<String>, Fault> {
        let released = self.replica.lead(Duration::ZERO)?.confirm(TIMEOUT)?;
        self.applier.wait("kv", released, TIMEOUT)?;
        Ok(self.map.lock().unwrap().get(key.as_bytes()).cloned())
    }
}

/// Tries each member until the leader answers, as a client would. Also returns which member that was.
fn ask<T>(
    stores: &[Store],
    request: impl Fn(&Store) -> Result<T, Fault>,
) -> Result<(usize, T), Fault> {
    let start = Instant::now();
    for member in (0..stores.len()).cycle() {
        match request(&stores[member]) {
            Ok(answer) => return Ok((member, answer)),
            Err(fault) if start.elapsed() > TIMEOUT => return Err(fault),
            Err(_) => std::thread::sleep(Duration::from_micros(100)),
        }
    }
    Err("the store has no members".into())
}

fn main() -> Result<(), Fault> {
    let (dir, mut nodes) = (tempfile::tempdir()?, Vec::new());
    for name in ["a", "b", "c"] {
        nodes.push(Node::builder(name).listen("127.0.0.1:0").spawn()?);
    }
    let members = Vec::from_iter(
        nodes.iter().map(|node| (node.name().into(), node.local_addrs()[0].to_string())),
    );
    let stores = nodes.into_iter().map(|node| Store::join(node, &members, dir.path()));
    let mut stores = stores.collect::<Result<Vec<_>, _>>()?;
    ask(&stores, |store| {
        store.replica.status().survives_loss.then_some(()).ok_or("not yet".into())
    })?;

    let start = Instant::now();
    for count in 1..=1000 {
        ask(&stores, |store| store.put("teas", &count.to_string()))?;
    }
    let (leader, teas) = ask(&stores, |store| store.get("teas"))?;
    println!(
        "{} leads. 1000 writes took {:.0?}, and teas is {teas:?}",
        stores[leader].node.name(),
        start.elapsed()
    );

    let start = Instant::now();
    drop(stores.remove(leader));
    let (leader, ()) = ask(&stores, |store| store.put("scones", "2"))?;
    println!(
        "It is gone. {} took the next write {:.1?} later",
        stores[leader].node.name(),
        start.elapsed()
    );

    let (_, teas) = ask(&stores, |store| store.get("teas"))?;
    println!("teas is still {teas:?}");
    assert_eq!(teas.as_deref(), Some("1000"));
    Ok(())
}
