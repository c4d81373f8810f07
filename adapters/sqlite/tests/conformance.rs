//! The suite that every adapter passes, and what is peculiar to SQLite.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::mpsc;

use oncewire::{OnFailure, Seq};
use oncewire_sqlite::rusqlite::Connection;
use oncewire_sqlite::{Sqlite, SqliteOutbox, SqliteSink, init};
use oncewire_testkit::LONG;
use oncewire_testkit::conformance::{Fixture, Site};

struct Files(tempfile::TempDir);

impl Default for Files {
    fn default() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Fixture for Files {
    type Database = Sqlite;

    fn make(&self, name: &str, backup_of: Option<&str>) -> Sqlite {
        let path = self.0.path().join(name);
        if let Some(original) = backup_of {
            Connection::open(self.0.path().join(original))
                .unwrap()
                .execute("VACUUM INTO ?", [path.to_str()])
                .unwrap();
        }
        init(&path).map(|()| path.into()).unwrap()
    }

    fn golden(&self) -> Sqlite {
        let path = self.0.path().join("golden");
        std::fs::write(&path, include_bytes!("golden/v1/shop.db")).map(|()| path.into()).unwrap()
    }

    fn upgrade(database: Sqlite) {
        init(database).unwrap();
    }
}

oncewire_testkit::conformance!(Files);

#[test]
fn text_and_numbers_are_sent_as_utf8_even_from_a_database_in_utf16() {
    let files = Files::default();
    let connection = Connection::open(files.0.path().join("wide")).unwrap();
    connection.execute_batch("PRAGMA encoding = 'UTF-16'; CREATE TABLE own (x)").unwrap();
    let mut site = Site::new(&files, "wide");
    connection.execute("INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'thé'), ('p', 42), ('p', x'41')", ()).unwrap();
    let _source = site.serve("p");
    site.node.consumer("c").run(site.inbox()).unwrap().wait("p", Seq(3), LONG).unwrap();
    assert_eq!(site.app.inbox(), "thé 42 A");
}

#[test]
fn a_file_that_is_missing_bare_or_no_database_is_named_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    let refusal = || SqliteOutbox::open(&path).unwrap_err().to_string();
    assert!(refusal().contains("no database at") && !path.exists());
    std::fs::write(&path, "").unwrap();
    assert!(refusal().contains("has no oncewire tables"));
    std::fs::write(&path, "some notes\n".repeat(100)).unwrap();
    assert!(refusal().contains("not a database") && init(&path).is_err());
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "some notes\n".repeat(100));
}

#[test]
fn a_database_that_is_replaced_under_a_sink_is_filled_again() {
    let files = Files::default();
    let (mut near, far) = (Site::new(&files, "near"), Site::new(&files, "far"));
    let (_source, consumer) = (near.serve("p"), near.node.consumer("c").run(far.inbox()).unwrap());
    near.app.publish("p", "a");
    consumer.wait("p", Seq(1), LONG).unwrap();
    ["far", "far-wal", "far-shm"]
        .iter()
        .for_each(|name| std::fs::remove_file(files.0.path().join(name)).unwrap());
    let mut new = Site::new(&files, "far");
    near.app.publish("p", "b");
    oncewire_testkit::eventually(|| new.app.inbox() == "a b");
}

#[test]
fn a_database_of_a_later_version_keeps_every_byte() {
    let (files, later) = (Files::default(), "UPDATE oncewire_schema SET version = 2");
    let (database, path) = (files.golden(), files.0.path().join("golden"));
    Connection::open(&path).unwrap().execute(later, ()).unwrap();
    let before = std::fs::read(&path).unwrap();
    for refusal in [init(&path).unwrap_err(), SqliteOutbox::open(database).unwrap_err()] {
        assert!(refusal.to_string().contains("version 2"), "{refusal}");
    }
    assert!(std::fs::read(&path).unwrap() == before);
}

#[test]
fn a_handler_that_goes_on_after_its_transaction_has_ended_has_no_effect() {
    for (ending, sequel) in [
        ("INSERT OR ROLLBACK INTO seen VALUES (1)", ""),
        ("INSERT OR ROLLBACK INTO seen VALUES (1)", "BEGIN"),
        ("COMMIT", ""),
        ("ROLLBACK", "SAVEPOINT own"),
    ] {
        let files = Files::default();
        let mut site = Site::new(&files, "site");
        site.app.execute("CREATE TABLE seen (id INTEGER PRIMARY KEY)");
        site.app.execute("INSERT INTO seen VALUES (1)");
        site.app.execute("CREATE TABLE effects (payload)");
        let mut tries = 0;
        let sink = SqliteSink::open(site.database.clone(), move |tx, op| {
            tries += 1;
            let _ = tx.execute("INSERT INTO effects VALUES ('before')", ());
            if tries < 3 {
                let _ = (tx.execute_batch(ending), tx.execute_batch(sequel));
            }
            let _ = tx.execute("INSERT INTO effects VALUES (?)", [op.payload()]);
            Ok(())
        });
        let (_source, consumer) =
            (site.serve("p"), site.node.consumer("c").run(sink.unwrap()).unwrap());
        site.app.publish("p", "op");
        consumer.wait("p", Seq(1), LONG).unwrap();
        assert_eq!(site.app.column("SELECT payload FROM effects"), ["before", "op"], "{ending}");
    }
}

#[test]
fn a_locked_database_and_a_full_one_park_no_op() {
    let files = Files::default();
    let (mut near, mut far) = (Site::new(&files, "near"), Site::new(&files, "far"));
    far.app.execute("CREATE TABLE effects (payload)");
    let (mut tries, (tried, all_tries)) = (0, mpsc::channel());
    let sink = SqliteSink::open(far.database.clone(), move |tx, _| {
        tries += 1;
        tried.send(())?;
        tx.pragma_update(None, "max_page_count", if tries < 4 { 1 } else { 1 << 20 })?;
        tx.execute("INSERT INTO effects VALUES (zeroblob(100000))", ())?;
        Ok(())
    });
    let builder = near.node.consumer("c").attempts(1).on_failure(OnFailure::Park);
    let (_source, consumer) = (near.serve("p"), builder.run(sink.unwrap()).unwrap());
    let writer = Connection::open(files.0.path().join("far")).unwrap();
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    near.app.publish("p", "op");
    near.told("locked by another writer");
    drop(writer);
    consumer.wait("p", Seq(1), LONG).unwrap();
    assert_eq!(
        (all_tries.try_iter().count(), far.app.column("SELECT count(*) FROM effects")),
        (4, vec!["1".into()])
    );
}

#[test]
fn the_inbox_touches_a_file_after_a_commit_and_files_get_the_mode_of_the_database() {
    let files = Files::default();
    let (mut site, path) = (Site::new(&files, "site"), |name: &str| files.0.path().join(name));
    std::fs::set_permissions(path("site"), PermissionsExt::from_mode(0o666)).unwrap();
    let (_source, consumer) = (site.serve("p"), site.node.consumer("c").run(site.inbox()).unwrap());
    assert!(!path("site-oncewire-inbox").exists());
    site.app.publish("p", "op");
    consumer.wait("p", Seq(1), LONG).unwrap();
    let all = files.0.path().read_dir().unwrap().map(Result::unwrap);
    let ours = all.filter(|entry| entry.file_name().to_string_lossy().contains("-oncewire-"));
    assert_eq!(
        Vec::from_iter(ours.map(|entry| entry.metadata().unwrap().mode() & 0o777)),
        [0o666; 3]
    );
}

#[test]
fn rows_that_wait_behind_a_long_write_transaction_are_a_problem() {
    let files = Files::default();
    let site = Site::new(&files, "site");
    let (source, writer) =
        (site.serve("p"), Connection::open(files.0.path().join("site")).unwrap());
    oncewire_testkit::eventually(|| source.appended().is_some());
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    // The outbox may get its turn between the two transactions.
    oncewire_testkit::eventually(|| {
        let sql = "INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'op'); \
            COMMIT; BEGIN IMMEDIATE";
        writer.execute_batch(sql).unwrap();
        writer.query_row("SELECT count(*) > 0 FROM oncewire_outbox", [], |row| row.get(0)).unwrap()
    });
    let is_told =
        || site.node.status().problems().iter().any(|line| line.contains("another writer"));
    oncewire_testkit::eventually(is_told);
    drop(writer);
    oncewire_testkit::eventually(|| !is_told());
}
