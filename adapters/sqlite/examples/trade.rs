//! A saga among a buyer, a seller and a carrier, who are killed at random. Goods and money are conserved:
//! `cargo run -p oncewire-sqlite --example trade`.
//!
//! Each step is one local transaction that takes a message and sends the next. Causal order does the
//! rest: the seller's invoice cannot overtake the carrier's shipment, so no step need wait for another.

mod common;

use std::path::Path;

use oncewire::{Fault, Filter, Node, OnFailure};
use oncewire_sqlite::rusqlite::Transaction;
use oncewire_sqlite::{SqliteOutbox, SqliteSink};
use oncewire_testkit::{Troupe, eventually};

use self::common::*;

const PARTIES: [&str; 3] = ["buyer", "seller", "carrier"];
const PRICE: i64 = 7;
const STOCK: i64 = 2000;
const FUNDS: i64 = 1_000_000;
const SCHEMA: &str = "
    CREATE TABLE holdings (name PRIMARY KEY, amount CHECK (amount >= 0));
    INSERT INTO holdings VALUES ('goods', 0), ('money', 0), ('set aside', 0);
    CREATE TABLE orders (id INTEGER PRIMARY KEY, state)";

/// One party's transaction on one order.
struct Step<'a> {
    tx: &'a Transaction<'a>,
    party: &'a str,
    order: i64,
    quantity: i64,
}

impl Step<'_> {
    fn gain(&self, what: &str, amount: i64) -> Result<&Self, Fault> {
        self.tx
            .execute("UPDATE holdings SET amount = amount + ? WHERE name = ?", (amount, what))?;
        Ok(self)
    }

    fn tell(&self, whom: &str, kind: &str) -> Result<&Self, Fault> {
        send(self.tx, self.party, whom, &format!("{kind} {} {}", self.order, self.quantity))
            .map(|()| self)
    }

    /// Fails if a message has come twice, or out of turn.
    fn turn(&self, from: &str, to: &str) -> Result<&Self, Fault> {
        let sql = "UPDATE orders SET state = ? WHERE id = ? AND state = ?";
        if self.tx.execute(sql, (to, self.order, from))? == 1 {
            Ok(self)
        } else {
            Err(format!("order {} is not {from}", self.order).into())
        }
    }

    fn handle(&self, kind: &str) -> Result<&Self, Fault> {
        let (goods, money) = (self.quantity, self.quantity * PRICE);
        let stock = number(self.tx, "SELECT amount FROM holdings WHERE name = 'goods'", ())?;
        match (self.party, kind) {
            ("seller", "purchase") if stock < goods => self.tell("buyer", "no-stock"),
            ("seller", "purchase") => self
                .gain("goods", -goods)?
                .tell("buyer", "confirmation")?
                .tell("carrier", "delivery-order"),
            ("seller", "delivered") => self.tell("buyer", "invoice"),
            ("seller", "payment") => self.gain("money", money)?.tell("buyer", "receipt"),
            ("seller", "returned") => {
                self.gain("goods", goods)?.gain("money", -money)?.tell("buyer", "refund")
            }
            ("carrier", "delivery-order") => {
                self.tell("buyer", "shipment")?.tell("seller", "delivered")
            }
            ("carrier", "return") => self.tell("seller", "returned"),
            ("buyer", "no-stock") => {
                self.turn("placed", "cancelled")?.gain("set aside", -money)?.gain("money", money)
            }
            ("buyer", "confirmation") => self.turn("placed", "confirmed"),
            ("buyer", "shipment") => self.turn("confirmed", "received")?.gain("goods", goods),
            ("buyer", "invoice") => {
                self.turn("received", "paid")?.gain("set aside", -money)?.tell("seller", "payment")
            }
            ("buyer", "receipt") if self.order % 5 == 0 => {
                self.turn("paid", "returning")?.gain("goods", -goods)?.tell("carrier", "return")
            }
            ("buyer", "receipt") => self.turn("paid", "done"),
            ("buyer", "refund") => self.turn("returning", "refunded")?.gain("money", money),
            _ => Err(format!("the {} does not expect {kind:?}", self.party).into()),
        }
    }
}

fn run_party(number: usize, dir: &Path, addresses: &[String]) -> Result<(), Fault> {
    let (party, path) = (PARTIES[number], dir.join(PARTIES[number]));
    let node = addresses[..number]
        .iter()
        .fold(Node::builder(party).listen(&addresses[number]), |node, other| node.connect(other))
        .spawn()?;
    PARTIES
        .iter()
        .fold(node.source(party), |source, other| source.expect_consumer(other))
        .run(SqliteOutbox::open(&path)?)?;
    let sink = SqliteSink::open(&path, move |tx, op| {
        let [kind, order, quantity] =
            str::from_utf8(op.payload())?.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err("that is not a message".into());
        };
        Step { tx, party, order: order.parse()?, quantity: quantity.parse()? }
            .handle(kind)
            .map(drop)
    })?;
    node.consumer(party)
        .filter(Filter::new().key_prefix(party))
        .on_failure(OnFailure::Halt)
        .run(sink)?;
    if party == "buyer" {
        do_business(&path, |tx| {
            let order = common::number(
                tx,
                "INSERT INTO orders (state) VALUES ('placed') RETURNING id",
                (),
            )?;
            let step = Step { tx, party, order, quantity: fastrand::i64(1..10) };
            step.gain("money", -step.quantity * PRICE)?
                .gain("set aside", step.quantity * PRICE)?
                .tell("seller", "purchase")
                .map(drop)
        })?;
    }
    stay(&node)
}

fn main() -> Result<(), Fault> {
    if let Some((number, dir, addresses)) = Troupe::role() {
        return run_party(number, &dir, &addresses);
    }
    let dir = tempfile::tempdir()?;
    let path = |party| dir.path().join(party);
    PARTIES.into_iter().try_for_each(|party| create(&path(party), SCHEMA))?;
    let (buyer, seller) = (connect(&path("buyer"))?, connect(&path("seller"))?);
    buyer.execute("UPDATE holdings SET amount = ? WHERE name = 'money'", [FUNDS])?;
    seller.execute("UPDATE holdings SET amount = ? WHERE name = 'goods'", [STOCK])?;
    let orders = |state: &str| {
        number(&buyer, "SELECT count(*) FROM orders WHERE state LIKE ?", [state]).unwrap()
    };

    let mut troupe = Troupe::start(PARTIES.len(), dir.path());
    troupe.kill_at_random(50);
    eventually(|| {
        troupe.check();
        orders("cancelled") > 0
    });
    close(&path("buyer"))?;
    let ends = || ["done", "refunded", "cancelled"].map(orders);
    eventually(|| {
        troupe.check();
        ends().iter().sum::<i64>() == orders("%")
    });

    let total = |what| {
        [&buyer, &seller]
            .iter()
            .map(|party| number(party, "SELECT amount FROM holdings WHERE name = ?", [what]))
            .sum::<Result<i64, _>>()
    };
    assert_eq!([total("goods")?, total("money")?, total("set aside")?], [STOCK, FUNDS, 0]);
    let [done, refunded, cancelled] = ends();
    assert!(done > 0 && refunded > 0);
    println!(
        "{done} orders done, {refunded} refunded and {cancelled} cancelled, with all {STOCK} goods and all money accounted for"
    );
    Ok(())
}
