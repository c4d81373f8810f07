//! The part of the conformance suite that opens what version 1 wrote.

use std::sync::mpsc;

use oncewire::groups::Member;
use oncewire::{MemorySink, Seq};
use oncewire_sql::TableGroup;

use crate::conformance::{Fixture, Site};
use crate::{LONG, eventually};

/// Its consumer `shelves` took `tea` from `stock`. Then `orders` numbered `a b c`, which it keeps for
/// `archive`, and which `billing` and the group `tills` of two partitions each put in the inbox.
/// Last, `d` was inserted in the outbox.
pub fn tables_of_version_1_go_on_from_where_they_stood<F: Fixture>(fixture: &F) {
    let mut site = Site::on(fixture.golden(), "n");
    let before = site.app.inbox();
    assert_eq!(before.split(' ').count(), 7, "{before}");
    let source = site.serve("orders");
    // Each read of a source restates the dependencies, so all four ops must come in one.
    eventually(|| source.appended() == Some(Seq(4)));

    let (seen, ops) = mpsc::channel();
    let sink = MemorySink::new(move |op| {
        let causes = op.dependencies().map(|(on, at)| format!(" after {on} {}", at.seq));
        let (key, payload) = (op.key().unwrap().escape_ascii(), op.payload().escape_ascii());
        Ok(seen.send(format!("{key}={payload}{}", String::from_iter(causes)))?)
    });
    let archive = site.node.consumer("archive").from("orders").run(sink).unwrap();
    archive.wait("orders", Seq(4), LONG).unwrap();
    assert_eq!(Vec::from_iter(ops.try_iter()), ["a=a after stock 1", "b=b", "c=c", "d=d"]);

    site.node.consumer("billing").from("orders").run(site.inbox()).unwrap();
    let store = TableGroup::<F::Database>::inbox(site.database.clone()).unwrap();
    Member::builder("tills").from("orders").partitions(2).run(&site.node, store).unwrap();
    eventually(|| source.consumers().iter().all(|known| known.progress.durable.seq == Seq(4)));
    assert_eq!((source.consumers().len(), site.app.inbox()), (4, before + " d d"));
}
