//! What the parts share.

use std::time::Duration;

use oncewire::{
    Consumer, ConsumerBuilder, DependsOn, KIB, MemorySink, Node, NodeBuilder, Producer, Ring,
};

pub const OP: [u8; 64] = [7; 64];
pub const LONG: Duration = Duration::from_secs(120);

/// Its links send no heartbeat while a benchmark lasts.
pub fn quiet(name: &str) -> NodeBuilder {
    Node::builder(name).timeout(Duration::from_secs(3600))
}

pub fn listener(name: &str) -> Node {
    quiet(name).listen("127.0.0.1:0").spawn().unwrap()
}

pub fn dialler(name: &str, to: &Node) -> Node {
    quiet(name).connect(to.local_addrs()[0]).spawn().unwrap()
}

pub fn small_producer(node: &Node, name: &str) -> Producer {
    let mut producer = node.producer(name, Ring::memory(4 * KIB).unwrap()).unwrap();
    producer.depend_on(DependsOn::Nothing).unwrap();
    producer
}

pub fn discard(consumer: ConsumerBuilder) -> Consumer {
    consumer.run(MemorySink::new(|_| Ok(()))).unwrap()
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

/// Prints the two medians, and the quartiles of each round's own ratio.
pub fn compare(
    what: &str,
    rounds: usize,
    mut case: impl FnMut() -> f64,
    mut baseline: impl FnMut() -> f64,
) {
    let (cases, baselines): (Vec<_>, Vec<_>) = (0..rounds).map(|_| (case(), baseline())).unzip();
    let ratios =
        Vec::from_iter(cases.iter().zip(&baselines).map(|(case, baseline)| case / baseline));
    let [low, ratio, high] = [0.25, 0.5, 0.75].map(|share| quantile(ratios.clone(), share));
    let [case, baseline] = [cases, baselines].map(|values| quantile(values, 0.5));
    println!(
        "{what}: {case:.3} against {baseline:.3}, ratio {ratio:.2} (quartiles {low:.2} to {high:.2})"
    );
}
