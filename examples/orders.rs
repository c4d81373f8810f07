//! A shop that keeps its orders in a ring on disk, and an office that writes each to a file once.
//!
//! Run `cargo run --example orders -- DIR` as often as you like, and kill it whenever you like:
//! `DIR/ledger.txt` holds every order once, in order.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use oncewire::{Draft, Fault, FileSink, MIB, Node, Ring, Until};

fn main() -> Result<(), Fault> {
    let dir = PathBuf::from(std::env::args_os().nth(1).ok_or("name a directory to work in")?);

    let shop = Node::builder("shop").listen("127.0.0.1:0").spawn()?;
    let mut ring = Ring::open(dir.join("orders"), 16 * MIB)?;
    ring.expect_consumer("ledger")?;
    let mut orders = shop.producer("orders", ring)?;

    // The office is not there yet, and no append waits for it.
    orders.append(Draft::new("two teas").key("table 4"))?;
    let last = orders
        .append_group(["a pie", "its custard"].map(|dish| Draft::new(dish).key("table 9")))?;

    let office = Node::builder("office").connect(shop.local_addrs()[0]).spawn()?;
    let ledger = FileSink::open(dir.join("ledger.txt"))?.format(|op, line| {
        let (table, dish) =
            (op.key().unwrap_or_default().escape_ascii(), op.payload().escape_ascii());
        writeln!(line, "{}: {dish} for {table}", op.seq()).expect("a vector can be written");
    });
    office.consumer("ledger").from("orders").run(ledger)?;

    orders.wait(last, Until::Durable, Duration::from_secs(10))?;
    print!("{}", std::fs::read_to_string(dir.join("ledger.txt"))?);
    Ok(())
}
