//! A set of three, with an arbiter that a test can break.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncewire::replica::{Arbiter, Leader, MemoryArbiter, Replica, ReplicaBuilder, Set};
use oncewire::{Fault, MIB, Node, Ring, Seq, Until};
use tempfile::TempDir;

use crate::support::{LONG, address, eventually, listener, payload};

/// An arbiter that can be taken down, or replaced by an empty one.
#[derive(Clone, Default)]
pub struct Fragile(pub Arc<Mutex<MemoryArbiter>>, pub Arc<AtomicBool>);

impl Fragile {
    fn reach(&self) -> Result<MemoryArbiter, Fault> {
        if self.1.load(Ordering::Relaxed) {
            Err("it is down".into())
        } else {
            Ok(self.0.lock().unwrap().clone())
        }
    }
}

impl Arbiter for Fragile {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        self.reach()?.read(set)
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        old: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        self.reach()?.compare_and_set(set, old, new)
    }
}

/// Three nodes that stay up, on which members come and go.
pub struct Trio {
    pub nodes: Vec<Node>,
    pub replicas: Vec<Option<Replica>>,
    pub arbiter: Fragile,
    pub dir: TempDir,
    ring_len: u64,
    /// What each of the first members offers as its snapshot.
    pub counts: [Arc<AtomicU64>; 3],
}

impl Trio {
    pub fn start(ring_len: u64) -> Self {
        let mut trio = Self {
            nodes: ["a", "b", "c"].map(listener).into(),
            replicas: vec![None; 3],
            arbiter: Fragile::default(),
            dir: tempfile::tempdir().unwrap(),
            ring_len,
            counts: Default::default(),
        };
        (0..3).for_each(|member| trio.join(member));
        trio.settle();
        trio
    }

    pub fn builder(&self, node: &Node) -> ReplicaBuilder {
        let mut ring = Ring::open(self.dir.path().join(node.name()), self.ring_len).unwrap();
        if let Some(member) = self.nodes.iter().position(|it| it.name() == node.name()) {
            let count = self.counts[member].clone();
            ring.offer_snapshots(move || {
                let count = count.load(Ordering::SeqCst);
                Ok((
                    Seq(count),
                    io::repeat(0).take(MIB).chain(io::Cursor::new(count.to_le_bytes())),
                ))
            });
        }
        node.replica("p", ring).writers("till-*").arbiter(self.arbiter.clone())
    }

    pub fn join(&mut self, member: usize) {
        let members = self.nodes.iter().map(|node| (node.name(), address(node)));
        self.replicas[member] =
            Some(self.builder(&self.nodes[member]).members(members).join().unwrap());
    }

    pub fn close(&mut self, member: usize) {
        self.replicas[member].take().unwrap().close().unwrap();
    }

    pub fn wipe(&mut self, member: usize) {
        self.close(member);
        std::fs::remove_dir_all(self.dir.path().join(self.nodes[member].name())).unwrap();
    }

    pub fn replica(&self, member: usize) -> &Replica {
        self.replicas[member].as_ref().unwrap()
    }

    pub fn set(&self) -> Set {
        Set::new("p", self.arbiter.clone()).unwrap()
    }

    /// Waits until every member is the leader or a standby.
    pub fn settle(&self) {
        eventually(|| {
            self.replicas.iter().flatten().all(|replica| {
                let status = replica.status();
                status.survives_loss
                    && status.members.iter().filter(|it| !it.is_standby).count() == 1
            })
        });
    }

    pub fn leader(&self) -> (usize, Leader) {
        let mut found = None;
        eventually(|| {
            let mut running = self.replicas.iter().enumerate();
            found =
                running.find_map(|(at, it)| Some((at, it.as_ref()?.lead(Duration::ZERO).ok()?)));
            found.is_some()
        });
        found.unwrap()
    }

    /// Has the leader append ops `first` to `last`, and waits for their release.
    pub fn append(&self, first: u64, last: u64) -> usize {
        let (member, mut leader) = self.leader();
        (first..=last).for_each(|seq| assert_eq!(leader.append(&payload(seq)).unwrap(), Seq(seq)));
        leader.wait(Seq(last), Until::Released, LONG).unwrap();
        member
    }

    pub fn client(&self, name: &str) -> Node {
        self.nodes
            .iter()
            .map(address)
            .fold(Node::builder(name), |it, to| it.connect(to))
            .spawn()
            .unwrap()
    }

    pub fn has_problem(&self, member: usize, text: &str) -> bool {
        self.nodes[member].status().problems().iter().any(|problem| problem.contains(text))
    }
}
