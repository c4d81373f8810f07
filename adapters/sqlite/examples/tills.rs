//! Tills dial head office, go on selling while it is out of reach, and catch up both ways. All are
//! killed at random: `cargo run -p oncewire-sqlite --example tills`.

mod common;

use std::path::Path;

use oncewire::{Fault, Node};
use oncewire_sqlite::rusqlite::Connection;
use oncewire_sqlite::{SqliteOutbox, SqliteSink};
use oncewire_testkit::{Troupe, eventually};

use self::common::*;

const SITES: [&str; 4] = ["office", "till-1", "till-2", "till-3"];
const SCHEMA: &str = "CREATE TABLE prices (price); INSERT INTO prices VALUES (100); CREATE TABLE sales (till, price)";
const PRICE: &str = "SELECT price FROM prices ORDER BY rowid DESC LIMIT 1";

fn run_office(path: &Path, address: &str) -> Result<(), Fault> {
    let node = Node::builder("office").listen(address).spawn()?;
    // A price does not follow from a sale, so it need not carry every till's position.
    let prices = SqliteOutbox::open(path)?.depend_on_nothing();
    SITES[1..]
        .iter()
        .fold(node.source("prices"), |source, till| source.expect_consumer(till))
        .run(prices)?;
    node.consumer("office").from("till-*").run(SqliteSink::open(path, |tx, sale| {
        let price: i64 = str::from_utf8(sale.payload())?.parse()?;
        Ok(tx.execute("INSERT INTO sales VALUES (?, ?)", (sale.producer(), price)).map(drop)?)
    })?)?;
    do_business(path, |tx| {
        let price = fastrand::i64(50..150);
        tx.execute("INSERT INTO prices VALUES (?)", [price])?;
        send(tx, "prices", "all", &price.to_string())
    })?;
    stay(&node)
}

fn run_till(till: &str, path: &Path, office: &str) -> Result<(), Fault> {
    let node = Node::builder(till).connect(office).spawn()?;
    node.source(till).expect_consumer("office").run(SqliteOutbox::open(path)?)?;
    node.consumer(till).from("prices").run(SqliteSink::open(path, |tx, price| {
        Ok(tx
            .execute(
                "INSERT INTO prices VALUES (?)",
                [str::from_utf8(price.payload())?.parse::<i64>()?],
            )
            .map(drop)?)
    })?)?;
    do_business(path, |tx| {
        let price = number(tx, PRICE, ())?;
        tx.execute("INSERT INTO sales VALUES (?, ?)", (till, price))?;
        send(tx, till, "office", &price.to_string())
    })?;
    stay(&node)
}

/// The prices that a site has known, and those at which it knows a till to have sold, in order.
fn story(site: &Connection, till: &str) -> [Vec<i64>; 2] {
    [
        "SELECT price FROM prices WHERE ? NOTNULL ORDER BY rowid",
        "SELECT price FROM sales WHERE till = ? ORDER BY rowid",
    ]
    .map(|sql| {
        site.prepare(sql)
            .unwrap()
            .query_map([till], |row| row.get(0))
            .unwrap()
            .map(Result::unwrap)
            .collect()
    })
}

fn main() -> Result<(), Fault> {
    match Troupe::role() {
        Some((0, dir, addresses)) => return run_office(&dir.join(SITES[0]), &addresses[0]),
        Some((number, dir, addresses)) => {
            return run_till(SITES[number], &dir.join(SITES[number]), &addresses[0]);
        }
        None => {}
    }
    let dir = tempfile::tempdir()?;
    let paths = SITES.map(|site| dir.path().join(site));
    paths.iter().try_for_each(|path| create(path, SCHEMA))?;
    let sites = paths.iter().map(|path| connect(path)).collect::<Result<Vec<_>, _>>()?;
    let sales = |site: usize| number(&sites[site], "SELECT count(*) FROM sales", ()).unwrap();

    let mut troupe = Troupe::start(SITES.len(), dir.path());
    troupe.kill_at_random(25);
    for (away, working) in [(0, 1), (1, 0)] {
        troupe.kill(away);
        let goal = sales(working) + 200;
        eventually(|| sales(working) >= goal);
        troupe.revive(away);
    }
    troupe.kill_at_random(25);

    paths.iter().try_for_each(|path| close(path))?;
    eventually(|| {
        troupe.check();
        (1..SITES.len())
            .all(|till| story(&sites[0], SITES[till]) == story(&sites[till], SITES[till]))
    });
    println!("head office has all {} sales, and every till has every price", sales(0));
    Ok(())
}
