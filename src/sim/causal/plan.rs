//! What a seed makes: nodes, the links between them, and what runs on each.

use fastrand::Rng;

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    /// Who dials whom.
    pub links: Vec<(usize, usize)>,
    pub producers: Vec<ProducerPlan>,
    pub consumers: Vec<ConsumerPlan>,
    /// The nodes that relay every producer. They join all the others up.
    pub relays: Vec<usize>,
    pub ring_len: u64,
    pub relay_window: usize,
    /// In a thousand steps, how many are faults.
    pub fault_rate: u32,
    /// Ops leave before they are synced. The power then stays on, as a fork would be in order.
    pub is_eager: bool,
}

#[derive(Debug)]
pub struct ProducerPlan {
    pub node: usize,
    /// The consumers on its node that it depends on, and whether it names them.
    pub depends_on: Vec<usize>,
    pub names_them: bool,
    /// Its ring overwrites, so nobody relays it and whoever follows it takes snapshots.
    pub overwrites: bool,
}

#[derive(Clone, Debug)]
pub struct ConsumerPlan {
    pub node: usize,
    pub follows: Vec<usize>,
    /// The one key that it takes, if it has a filter.
    pub key: Option<u8>,
    /// It begins at the latest op, once some of the schedule has passed, and nobody expects it.
    pub is_late: bool,
    pub window: usize,
    pub lanes: usize,
    pub is_inline: bool,
    pub prepares: bool,
}

impl Plan {
    pub fn new(rng: &mut Rng) -> Self {
        let nodes = rng.usize(2..=6);
        let relays = Vec::from_iter(0..rng.usize(..=nodes.min(4)));
        let mut links = Vec::new();
        for (a, b) in (1..nodes).flat_map(|b| (0..b).map(move |a| (a, b))) {
            // With no relay, every pair needs a link of its own.
            if relays.is_empty() || rng.u8(..3) == 0 {
                links.push((a, b));
            }
        }
        for node in (1..nodes).filter(|_| !relays.is_empty()) {
            links.push((rng.usize(..node.min(relays.len())), node));
        }
        links.iter_mut().filter(|_| rng.bool()).for_each(|(a, b)| std::mem::swap(a, b));

        let producers = rng.usize(1..=4);
        let window = |rng: &mut Rng| [1, 5000, 20_000, 1 << 20][rng.usize(..4)];
        let consumers = Vec::from_iter((0..rng.usize(1..=5)).map(|_| ConsumerPlan {
            node: rng.usize(..nodes),
            follows: (0..producers).filter(|_| rng.u8(..4) > 0).collect(),
            key: (rng.u8(..4) == 0).then(|| rng.u8(..3)),
            is_late: relays.is_empty() && rng.u8(..4) == 0,
            window: window(rng),
            lanes: 1 + usize::from(rng.u8(..4) == 0),
            is_inline: rng.u8(..4) == 0,
            prepares: rng.bool(),
        }));
        let producers = Vec::from_iter((0..producers).map(|_| {
            let (node, names_them) =
                (consumers[rng.usize(..consumers.len())].node, rng.u8(..4) == 0);
            let node = if rng.u8(..4) == 0 { rng.usize(..nodes) } else { node };
            let is_counted = |&index: &usize| {
                consumers[index].node == node
                    && (!names_them || !consumers[index].is_late && rng.bool())
            };
            let depends_on = (0..consumers.len()).filter(is_counted).collect();
            ProducerPlan {
                node,
                depends_on,
                names_them,
                overwrites: relays.is_empty() && rng.u8(..3) == 0,
            }
        }));
        let (ring_len, fault_rate) =
            ([4096, 4096, 8192, 65_536][rng.usize(..4)], [0, 3, 10, 30][rng.usize(..4)]);
        Self {
            nodes,
            links,
            producers,
            consumers,
            relays,
            ring_len,
            relay_window: window(rng),
            fault_rate,
            is_eager: rng.u8(..4) == 0,
        }
    }

    fn are_linked(&self, a: usize, b: usize) -> bool {
        a == b || self.links.contains(&(a, b)) || self.links.contains(&(b, a))
    }

    /// Whom a holder on `node` must expect for a producer, so that none of them meets a gap.
    pub fn expected(&self, node: usize, producer: usize) -> Vec<String> {
        let origin = self.producers[producer].node;
        let relays = self
            .relays
            .iter()
            .filter(|&&relay| relay != node && relay != origin && self.are_linked(node, relay));
        let is_reader = |consumer: &ConsumerPlan| {
            !consumer.is_late
                && consumer.follows.contains(&producer)
                && self.are_linked(node, consumer.node)
        };
        let consumers =
            (0..self.consumers.len()).filter(|&index| is_reader(&self.consumers[index]));
        relays
            .map(|relay| format!("r{relay}"))
            .chain(consumers.map(|index| format!("c{index}")))
            .collect()
    }
}

/// The number in a name such as `p2`.
pub fn number(name: &str) -> usize {
    name[1..].parse().unwrap()
}
