//! Three banks move money between their customers while they are killed at random, and the books stay
//! exact: `cargo run -p oncewire-sqlite --example bank`. As root, `--power-cuts` cuts their power instead.
//!
//! Each bank keeps double-entry books, with a clearing account for each of the others. An account
//! belongs to one bank, whose own transaction decides whether it can pay, so two attempts to spend the
//! same funds cannot both succeed, and no consensus is needed. `docs/databases.md` says what that leaves out.

mod common;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::thread;

use oncewire::{Fault, Filter, Node};
use oncewire_sqlite::rusqlite::Transaction;
use oncewire_sqlite::{SqliteOutbox, SqliteSink};
use oncewire_testkit::{Troupe, Volume, eventually};

use self::common::*;

const BANKS: [&str; 3] = ["north", "south", "west"];
const CUSTOMERS: [&str; 2] = ["ada", "bo"];
const SCHEMA: &str = "
    CREATE TABLE accounts (name PRIMARY KEY, balance, is_customer, CHECK (balance >= 0 OR NOT is_customer));
    CREATE TABLE entries (transfer, account, amount);
    CREATE TABLE refusals (amount);
    INSERT INTO accounts VALUES ('ada', 0, 1), ('bo', 0, 1), ('capital', 0, 0), ('north', 0, 0), ('south', 0, 0), ('west', 0, 0)";
const OPENING_BALANCE: i64 = 1000;

fn books(dir: &Path, bank: &str) -> PathBuf {
    dir.join(bank).join("books.db")
}

fn post(
    tx: &Transaction<'_>,
    transfer: &str,
    from: &str,
    to: &str,
    amount: i64,
) -> Result<(), Fault> {
    for (account, amount) in [(from, -amount), (to, amount)] {
        tx.execute("INSERT INTO entries VALUES (?, ?, ?)", (transfer, account, amount))?;
        tx.execute("UPDATE accounts SET balance = balance + ? WHERE name = ?", (amount, account))?;
    }
    Ok(())
}

/// A customer tries to pay somebody at another bank.
fn pay(tx: &Transaction<'_>, bank: &str) -> Result<(), Fault> {
    let [payer, payee] = [(); 2].map(|()| CUSTOMERS[fastrand::usize(..2)]);
    let (other, amount) = (
        BANKS
            .iter()
            .filter(|&&other| other != bank)
            .nth(fastrand::usize(..2))
            .ok_or("no other bank")?,
        fastrand::i64(1..500),
    );
    if number(tx, "SELECT balance FROM accounts WHERE name = ?", [payer])? < amount {
        return Ok(tx.execute("INSERT INTO refusals VALUES (?)", [amount]).map(drop)?);
    }
    let transfer = format!("{:016x}", fastrand::u64(..));
    post(tx, &transfer, payer, other, amount)?;
    send(tx, bank, other, &format!("{transfer} {payee} {amount}"))
}

fn run_bank(number: usize, dir: &Path, addresses: &[String]) -> Result<(), Fault> {
    let (bank, path) = (BANKS[number], books(dir, BANKS[number]));
    let node = addresses[..number]
        .iter()
        .fold(Node::builder(bank).listen(&addresses[number]), |node, other| node.connect(other))
        .spawn()?;
    let others = BANKS.into_iter().filter(|&other| other != bank);
    others
        .clone()
        .fold(node.source(bank), |source, other| source.expect_consumer(other))
        .run(SqliteOutbox::open(&path)?)?;

    // Nothing here looks out for a repeat, so an op that came twice would show in the books.
    let credit = SqliteSink::open(&path, |tx, op| {
        match str::from_utf8(op.payload())?.split(' ').collect::<Vec<_>>()[..] {
            [transfer, payee, amount] => post(tx, transfer, op.producer(), payee, amount.parse()?),
            _ => Err("that is not a transfer".into()),
        }
    })?;
    others
        .fold(node.consumer(bank), |consumer, other| consumer.from(other))
        .filter(Filter::new().key_prefix(bank))
        .run(credit)?;

    // Two tellers race to spend the same funds.
    for path in [path.clone(), path] {
        thread::spawn(move || do_business(&path, |tx| pay(tx, bank)));
    }
    stay(&node)
}

/// Checks the books, and returns the number of transfers and the money in transit.
fn audit(dir: &Path) -> Result<(usize, i64), Fault> {
    let entries = |sign: i64| -> Result<BTreeSet<(String, i64)>, Fault> {
        let mut all = BTreeSet::new();
        for bank in BANKS {
            let sql = "SELECT transfer, abs(amount) FROM entries WHERE account IN ('north', 'south', 'west') AND sign(amount) = ?";
            for entry in connect(&books(dir, bank))?
                .prepare(sql)?
                .query_map([sign], |row| Ok((row.get(0)?, row.get(1)?)))?
            {
                assert!(all.insert(entry?), "a transfer has been posted twice");
            }
        }
        Ok(all)
    };
    let (received, sent) = (entries(-1)?, entries(1)?);
    assert!(received.is_subset(&sent), "money has arrived that was never sent");
    for bank in BANKS {
        let wrong = "SELECT count(*) FROM accounts WHERE balance != (SELECT total(amount) FROM entries WHERE account = name)";
        let connection = connect(&books(dir, bank))?;
        assert_eq!(
            [
                number(&connection, wrong, ())?,
                number(&connection, "SELECT sum(balance) FROM accounts", ())?
            ],
            [0, 0]
        );
    }
    Ok((sent.len(), sent.difference(&received).map(|transfer| transfer.1).sum()))
}

fn main() -> Result<(), Fault> {
    if let Some((number, dir, addresses)) = Troupe::role() {
        return run_bank(number, &dir, &addresses);
    }
    let (dir, cuts_power) =
        (tempfile::tempdir()?, std::env::args().any(|arg| arg == "--power-cuts"));
    let (dir, mut volumes) = (dir.path(), Vec::new());
    for bank in BANKS {
        if cuts_power {
            volumes.push(Volume::new(&dir.join(bank)))
        } else {
            std::fs::create_dir(dir.join(bank))?
        }
        create(&books(dir, bank), SCHEMA)?;
        let mut connection = connect(&books(dir, bank))?;
        let tx = connection.transaction()?;
        CUSTOMERS
            .iter()
            .try_for_each(|customer| post(&tx, "opening", "capital", customer, OPENING_BALANCE))?;
        tx.commit()?;
    }

    let (mut troupe, blows) = (Troupe::start(BANKS.len(), dir), if cuts_power { 50 } else { 200 });
    for blow in 1..=blows {
        let victim = troupe.pick();
        match volumes.get(victim) {
            Some(volume) => troupe.cut_power(victim, volume),
            None => troupe.kill(victim),
        }
        troupe.revive(victim);
        if blow % 25 == 0 {
            audit(dir)?;
        }
    }
    let total = |sql| {
        BANKS
            .iter()
            .map(|bank| number(&connect(&books(dir, bank))?, sql, ()))
            .sum::<Result<i64, _>>()
    };
    eventually(|| total("SELECT count(*) FROM refusals").unwrap() > 0);
    BANKS.iter().try_for_each(|bank| close(&books(dir, bank)))?;
    eventually(|| {
        troupe.check();
        audit(dir).unwrap().1 == 0
    });

    let money = total("SELECT sum(balance) FROM accounts WHERE is_customer")?;
    assert_eq!(money, 6 * OPENING_BALANCE);
    let (transfers, refused) = (audit(dir)?.0, total("SELECT count(*) FROM refusals")?);
    println!(
        "after {blows} {}: {transfers} transfers, {refused} refused for want of funds, and the customers still have {money}",
        if cuts_power { "power cuts" } else { "kills" }
    );
    Ok(())
}
