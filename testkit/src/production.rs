//! The part of the conformance suite that is about headers, upgrades and what an operator sees.

use std::sync::mpsc;

use oncewire::{MemorySink, OnFailure, Seq};
use oncewire_sql::database::{Database, Mode};
use oncewire_sql::{Outbox, TableSink};

use crate::conformance::{Fixture, Site};
use crate::{LONG, eventually};

fn inbox_headers<D: Database>(site: &mut Site<D>) -> Vec<String> {
    let sql =
        "SELECT CAST(headers AS TEXT) FROM oncewire_inbox WHERE headers IS NOT NULL ORDER BY id";
    site.app.column(sql).iter().map(|json| json.replace(' ', "")).collect()
}

pub fn tables_of_version_1_are_upgraded_under_a_running_outbox_and_inbox<F: Fixture>(fixture: &F) {
    let mut site = Site::on(fixture.golden(), "n");
    let mut outbox = Outbox::<F::Database>::open(site.database.clone()).unwrap();
    assert!(outbox.is_outdated().unwrap());
    let _source = site.serve("orders");
    let billing = site.node.consumer("billing").from("orders").run(site.inbox()).unwrap();
    billing.wait("orders", Seq(4), LONG).unwrap();
    let before = site.app.inbox();

    F::upgrade(site.database.clone());
    F::upgrade(site.database.clone());
    assert!(!outbox.is_outdated().unwrap());
    site.app.execute(
        r#"INSERT INTO oncewire_outbox (producer, payload, headers) VALUES ('orders', 'e', '{"to":"eu"}')"#,
    );
    billing.wait("orders", Seq(5), LONG).unwrap();
    assert_eq!(
        (site.app.inbox(), inbox_headers(&mut site)),
        (before + " e", vec![r#"{"to":"eu"}"#.into()])
    );
}

pub fn a_row_carries_headers_a_priority_and_a_delay_and_bad_ones_are_refused<F: Fixture>(
    fixture: &F,
) {
    let mut site = Site::new(fixture, "site");
    let (long, long_name) = (
        format!(r#"'{{"a":"{}"}}'"#, "x".repeat(16_384)),
        format!(r#"'{{"{}":""}}'"#, "n".repeat(64)),
    );
    for (column, value, reason) in [
        ("priority", "128", "from -128 to 127"),
        ("delay_ms", "-1", "from 0 to ten years"),
        ("headers", "'[1]'", "a JSON object"),
        ("headers", &long, "at most 16 KiB"),
        ("headers", &long_name, "at most 63 characters"),
    ] {
        let sql = format!(
            "INSERT INTO oncewire_outbox (producer, payload, {column}) VALUES ('p', 'x', {value})"
        );
        let refusal = site.app.transact(Mode::Write, |run| run(sql.leak(), &[])).unwrap_err();
        assert!(refusal.to_string().contains(reason), "{refusal}");
    }

    site.app.execute(
        r#"INSERT INTO oncewire_outbox (producer, key, payload, headers, priority, delay_ms) VALUES
        ('p', 'k', 'a', '{"b": "thé\n", "a": 7, "c": null}', -5, 250), ('p', NULL, 'b', NULL, NULL, NULL),
        ('p', NULL, 'c', '{"job-priority": "1"}', 2, 0)"#,
    );
    let (_source, (seen, ops)) = (site.serve("p"), mpsc::channel());
    let sink = MemorySink::new(move |op| {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let headers = op.headers().map(|(name, value)| format!(" {name}={}", text(value)));
        Ok(seen.send(
            text(op.key().unwrap_or_default()) + &text(op.payload()) + &String::from_iter(headers),
        )?)
    });
    site.node.consumer("memory").run(sink).unwrap().wait("p", Seq(3), LONG).unwrap();
    assert_eq!(
        Vec::from_iter(ops.try_iter()),
        ["ka job-priority=-5 job-delay-ms=250 a=7 b=thé\n", "b", "c job-priority=2 job-priority=1"]
    );
    site.node.consumer("c").run(site.inbox()).unwrap().wait("p", Seq(3), LONG).unwrap();
    let stored = inbox_headers(&mut site);
    assert!(stored.len() == 2 && stored[0].contains(r#""b":"thé\n""#), "{stored:?}");
    assert_eq!(stored[1], r#"{"job-priority":["2","1"]}"#);
}

pub fn the_status_has_the_backlog_the_log_parked_ops_and_rows_that_nobody_serves<F: Fixture>(
    fixture: &F,
) {
    let mut site = Site::new(fixture, "site");
    let outbox = Outbox::<F::Database>::open(site.database.clone()).unwrap();
    let _source = site.node.source("p").expect_consumer("absent").run(outbox).unwrap();
    let failing =
        || TableSink::<F::Database>::open(site.database.clone(), |_, _| Err("no".into())).unwrap();
    let start =
        |sink| site.node.consumer("c").attempts(1).on_failure(OnFailure::Park).run(sink).unwrap();
    let (consumer, again) = (start(failing()), failing());
    site.app.publish("p", "a b");
    site.app.publish("typo", "x y z");
    consumer.wait("p", Seq(2), LONG).unwrap();
    consumer.close().unwrap();
    let _consumer = start(again);

    eventually(|| site.node.status().sources[0].backlog.unserved == [("typo".into(), 3)]);
    let status = site.node.status();
    let source = &status.sources[0];
    assert!(source.is_served && source.fault.is_none() && source.lag_s > 3.0, "{source:?}");
    assert_eq!((source.log_ops, source.backlog.log_bytes, source.backlog.rows), (2, 20, 0));
    assert_eq!(status.sinks[0].parked, 2);
    assert!(status.problems().iter().any(|line| line.contains(r#"nobody serves producer "typo""#)));
    let _other = site.serve("typo");
    eventually(|| site.node.status().sources[0].backlog.unserved.is_empty());
}

pub fn a_retirement_that_is_undone_stays_undone_in_the_database<F: Fixture>(fixture: &F) {
    let mut site = Site::new(fixture, "site");
    let retired = "SELECT producer FROM oncewire_clock WHERE kind = 2";
    let _consumer = site.node.consumer("c").run(site.inbox()).unwrap();
    site.node.retire("gone").unwrap();
    eventually(|| site.app.column(retired) == ["gone"]);
    assert!(site.node.reinstate("gone") && !site.node.reinstate("gone"));
    eventually(|| site.app.column(retired).is_empty());
}
