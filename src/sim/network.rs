//! Connections that are slow, take a few bytes at a time, are reset, and fall silent.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::proto::ConnectionId;
use crate::transport::{Network, Readiness, Socket, Target};

/// Every connection, and what each node has yet to be told. A node's port is its number.
pub struct Wires {
    pub rng: fastrand::Rng,
    connections: Vec<[End; 2]>,
    /// The connections that are still open at either end.
    live: Vec<usize>,
    pub is_listening: Vec<bool>,
    backlogs: Vec<VecDeque<usize>>,
    pub readiness: Vec<Vec<(ConnectionId, Readiness)>>,
    /// The pairs of nodes between which nothing passes, the lower first.
    pub partitions: BTreeSet<(usize, usize)>,
    /// The pairs of nodes between which nothing passes from the first to the second.
    pub one_way_cuts: BTreeSet<(usize, usize)>,
    /// The bytes that a connection holds in each direction.
    capacity: usize,
}

#[derive(Default)]
struct End {
    node: usize,
    key: Option<ConnectionId>,
    /// Bytes for this end: those on their way, and those that can be read.
    coming: VecDeque<u8>,
    arrived: VecDeque<u8>,
    has_finished: bool,
    is_dropped: bool,
    is_at_eof: bool,
    is_reset: bool,
}

impl Wires {
    pub fn new(nodes: usize, mut rng: fastrand::Rng) -> Self {
        Self {
            capacity: [300, 5000, 1 << 20][rng.usize(..3)],
            rng,
            connections: Vec::new(),
            live: Vec::new(),
            is_listening: vec![false; nodes],
            backlogs: vec![VecDeque::new(); nodes],
            readiness: vec![Vec::new(); nodes],
            partitions: BTreeSet::new(),
            one_way_cuts: BTreeSet::new(),
        }
    }

    fn open(&mut self, nodes: [usize; 2]) -> usize {
        self.live.push(self.connections.len());
        self.connections.push(nodes.map(|node| End { node, ..End::default() }));
        self.connections.len() - 1
    }

    fn tell(&mut self, connection: usize, side: usize) {
        let end = &self.connections[connection][side];
        let readiness = Readiness {
            readable: !end.arrived.is_empty(),
            writable: true,
            hung_up: end.is_at_eof || end.is_reset,
        };
        self.readiness[end.node]
            .extend(end.key.filter(|_| !end.is_dropped).map(|key| (key, readiness)));
    }

    pub fn has_callers(&self, node: usize) -> bool {
        !self.backlogs[node].is_empty()
    }

    /// Moves some of the bytes on some connections, or all on all. Returns whether anything moved.
    pub fn carry(&mut self, is_thorough: bool) -> bool {
        let mut has_moved = false;
        self.live
            .retain(|&connection| !self.connections[connection].iter().all(|end| end.is_dropped));
        for turn in 0..2 * self.live.len() {
            let (connection, side) = (self.live[turn / 2], turn % 2);
            let [a, b] = &mut self.connections[connection];
            let is_cut = self.partitions.contains(&(a.node.min(b.node), a.node.max(b.node)));
            let (to, from) = if side == 0 { (a, b) } else { (b, a) };
            let is_cut = is_cut || self.one_way_cuts.contains(&(from.node, to.node));
            let is_ending = from.has_finished && !to.is_at_eof;
            if to.coming.is_empty() && !is_ending || is_cut || !is_thorough && self.rng.bool() {
                continue;
            }
            let len = if is_thorough || self.rng.bool() {
                to.coming.len()
            } else {
                self.rng.usize(..=to.coming.len())
            };
            to.arrived.extend(to.coming.drain(..len));
            to.is_at_eof = from.has_finished && to.coming.is_empty();
            from.is_reset |= to.is_dropped;
            [0, 1].into_iter().for_each(|side| self.tell(connection, side));
            has_moved = true;
        }
        has_moved
    }

    pub fn reset_one(&mut self) {
        let Some(&connection) = self.rng.choice(&self.live) else { return };
        for side in [0, 1] {
            self.connections[connection][side].is_reset = true;
            self.tell(connection, side);
        }
    }

    /// A node has stopped listening, so those whom it has not accepted are turned away.
    pub fn close(&mut self, node: usize) {
        self.is_listening[node] = false;
        for connection in std::mem::take(&mut self.backlogs[node]) {
            let end = &mut self.connections[connection][1];
            (end.is_dropped, end.has_finished) = (true, true);
        }
    }
}

/// One node's view of the wires.
pub struct Port(pub Arc<Mutex<Wires>>, pub usize);

struct Plug {
    wires: Arc<Mutex<Wires>>,
    connection: usize,
    side: usize,
}

impl Port {
    fn plug(&self, connection: usize, side: usize) -> Box<dyn Socket> {
        Box::new(Plug { wires: self.0.clone(), connection, side })
    }
}

impl Network for Port {
    fn connect(&mut self, target: &Target) -> io::Result<Box<dyn Socket>> {
        let Target::Tcp(address) = target else { return Err(ErrorKind::Unsupported.into()) };
        let (mut wires, target) = (self.0.lock(), usize::from(address.port()));
        if !wires.is_listening[target] {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let connection = wires.open([self.1, target]);
        wires.backlogs[target].push_back(connection);
        Ok(self.plug(connection, 0))
    }

    fn accept(&mut self) -> io::Result<Option<(Box<dyn Socket>, String)>> {
        let caller = self.0.lock().backlogs[self.1].pop_front();
        Ok(caller.map(|connection| (self.plug(connection, 1), "127.0.0.1:9".into())))
    }

    fn adopt(&mut self, _: TcpStream) -> io::Result<Box<dyn Socket>> {
        Err(ErrorKind::Unsupported.into())
    }

    fn stop_listening(&mut self) {
        self.0.lock().close(self.1);
    }
}

impl Socket for Plug {
    fn watch(&mut self, key: ConnectionId) -> io::Result<()> {
        let mut wires = self.wires.lock();
        wires.connections[self.connection][self.side].key = Some(key);
        wires.tell(self.connection, self.side);
        Ok(())
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut wires = self.wires.lock();
        let end = &mut wires.connections[self.connection][self.side];
        if end.arrived.is_empty() && (end.is_reset || !end.is_at_eof) {
            return Err(if end.is_reset {
                ErrorKind::ConnectionReset
            } else {
                ErrorKind::WouldBlock
            }
            .into());
        }
        end.arrived.make_contiguous();
        io::Read::read(&mut end.arrived, buf)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let Wires { rng, connections, capacity, .. } = &mut *self.wires.lock();
        if connections[self.connection][self.side].is_reset {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let coming = &mut connections[self.connection][1 - self.side].coming;
        let (before, mut room) = (coming.len(), *capacity - coming.len());
        if room == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        room = if rng.u8(..8) == 0 { rng.usize(1..=room.min(100)) } else { room };
        for slice in slices {
            coming.extend(&slice[..slice.len().min(before + room - coming.len())]);
        }
        Ok(coming.len() - before)
    }

    fn finish(&mut self) {
        self.wires.lock().connections[self.connection][self.side].has_finished = true;
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let end = &mut self.wires.lock().connections[self.connection][self.side];
        (end.is_dropped, end.has_finished) = (true, true);
    }
}
