//! A replicated key-value store on three nodes, with linearizable reads and writes.
//!
//! `cargo run -p oncewire-sqlite --example kv` starts a process for each node, writes to the store, kills
//! its leader, and shows the pause. A request is a line on a node's stdin: `key=value`, or `key`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write, stdin};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncewire::{Draft, Fault, MIB, MemorySink, Node, Ring, Until};
use oncewire_sqlite::SqliteArbiter;

const NAMES: [&str; 3] = ["a", "b", "c"];
const TIMEOUT: Duration = Duration::from_secs(30);

/// One member of the store. It prints its address, and is then told those of all three.
fn serve(name: &str, dir: &Path) -> Result<(), Fault> {
    let node = Node::builder(name).listen("127.0.0.1:0").spawn()?;
    println!("{}", node.local_addrs()[0]);
    let addresses = stdin().lines().next().ok_or("no addresses have come")??;
    let members = NAMES.into_iter().zip(addresses.split(' '));
    let ring = Ring::open(dir.join(name), 16 * MIB)?;
    let arbiter = SqliteArbiter::open(dir.join("arbiter.db"))?;
    let replica = node.replica("kv", ring).members(members).arbiter(arbiter).join()?;

    // Every member applies the released ops, in the same order.
    let map = Arc::new(Mutex::new(BTreeMap::<Vec<u8>, String>::new()));
    let applied = map.clone();
    let applier = node.consumer("map").from("kv").run(MemorySink::new(move |op| {
        let value = String::from_utf8(op.payload().into())?;
        applied.lock().unwrap().insert(op.key().unwrap_or_default().into(), value);
        Ok(())
    }))?;

    let answer = |request: &str| -> Result<String, Fault> {
        let mut leader = replica.lead(Duration::ZERO)?;
        if let Some((key, value)) = request.split_once('=') {
            // Once it is released, the write survives the loss of any one member.
            let seq = leader.append(Draft::new(value).key(key))?;
            leader.wait(seq, Until::Released, TIMEOUT)?;
            return Ok(value.into());
        }
        // A standby confirms that this member still leads, so a read sees every write that has returned.
        applier.wait("kv", leader.confirm(TIMEOUT)?, TIMEOUT)?;
        Ok(map.lock().unwrap().get(request.as_bytes()).cloned().unwrap_or_default())
    };
    for request in stdin().lines() {
        match answer(&request?) {
            Ok(value) => println!("ok {value}"),
            Err(fault) => println!("failed: {fault}"),
        }
    }
    Ok(())
}

fn read_line(member: &mut Child) -> Result<String, Fault> {
    let mut lines = BufReader::new(member.stdout.as_mut().unwrap()).lines();
    Ok(lines.next().ok_or("the member has gone")??)
}

/// Tries each member until the leader answers, as any client would. Also returns which member that was.
fn ask(members: &mut [Child], request: &str) -> Result<(usize, String), Fault> {
    let start = Instant::now();
    for number in (0..members.len()).cycle().take_while(|_| start.elapsed() < TIMEOUT) {
        let member = &mut members[number];
        if let Some(mut input) = member.stdin.as_ref() {
            input.write_all(format!("{request}\n").as_bytes())?;
            if let Some(value) = read_line(member)?.strip_prefix("ok ") {
                return Ok((number, value.into()));
            }
        }
    }
    Err("no member leads".into())
}

fn main() -> Result<(), Fault> {
    if let [_, flag, name, dir] = &Vec::from_iter(std::env::args())[..]
        && flag == "--member"
    {
        return serve(name, dir.as_ref());
    }
    let (dir, mut members) = (tempfile::tempdir()?, Vec::new());
    for name in NAMES {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--member", name]).arg(dir.path());
        members.push(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    }
    let addresses = members.iter_mut().map(read_line).collect::<Result<Vec<_>, _>>()?.join(" ");
    members
        .iter()
        .try_for_each(|member| writeln!(member.stdin.as_ref().unwrap(), "{addresses}"))?;

    (1..=1000).try_for_each(|count| ask(&mut members, &format!("teas={count}")).map(drop))?;
    let (leader, teas) = ask(&mut members, "teas")?;
    println!("{} leads. After 1000 writes, teas is {teas}", NAMES[leader]);

    let start = Instant::now();
    members[leader].kill()?;
    members[leader].stdin = None;
    let (leader, _) = ask(&mut members, "scones=2")?;
    println!("It is killed. {} took the next write {:.1?} later", NAMES[leader], start.elapsed());

    let (_, teas) = ask(&mut members, "teas")?;
    println!("teas is still {teas}");
    assert_eq!(teas, "1000");
    members.iter_mut().try_for_each(|member| member.wait().map(drop).map_err(Fault::from))
}
