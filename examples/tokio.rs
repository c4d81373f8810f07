//! Many tasks append through one producer, and another pulls the ops: `cargo run --example tokio`.

use oncewire::{Checkpoint, Fault, KIB, Node, Ring, Until};
use tokio::task::JoinSet;

const TASKS: u64 = 8;
const EACH: u64 = 5000;

#[tokio::main]
async fn main() -> Result<(), Fault> {
    let shop = Node::builder("shop").listen("127.0.0.1:0").spawn()?;
    // The ring is small, so the tasks often wait for room. None of them blocks its thread.
    let orders = shop.producer("orders", Ring::memory(16 * KIB)?)?.into_shared();
    let mut tasks = JoinSet::<Result<(), Fault>>::new();
    for orders in (0..TASKS).map(|_| orders.clone()) {
        tasks.spawn(async move {
            for pence in 1..EACH {
                orders.append(&pence.to_le_bytes()).await?;
            }
            Ok(orders.wait(orders.append(&EACH.to_le_bytes()).await?, Until::Committed).await?)
        });
    }

    // A real store would give its checkpoint here, and save the two below in one transaction.
    let office = Node::builder("office").connect(shop.local_addrs()[0]).spawn()?;
    let (mut takings, mut checkpoint) = (0, Checkpoint::default());
    let deliveries = office.consumer("billing").pull(checkpoint.clone())?;
    while checkpoint.position("orders").seq.0 < TASKS * EACH {
        let delivery = deliveries.next().await.ok_or("the node has shut down")?;
        for op in delivery.ops() {
            takings += u64::from_le_bytes(op.payload().try_into()?);
        }
        checkpoint = delivery.checkpoint().clone();
        delivery.commit();
    }

    tasks.join_all().await.into_iter().collect::<Result<(), _>>()?;
    assert_eq!(takings, TASKS * EACH * (EACH + 1) / 2);
    println!("{} orders came to {takings} pence", TASKS * EACH);
    Ok(())
}

#[test]
fn every_order_is_counted_once() {
    main().unwrap();
}
