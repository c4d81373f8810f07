//! SQLite as the arbiter of replica sets.

use oncewire::replica::{Arbiter, MemoryArbiter};
use oncewire_sqlite::SqliteArbiter;
use oncewire_testkit::arbiters::conforms;

#[test]
fn it_passes_the_suite_of_every_arbiter() {
    let dir = tempfile::tempdir().unwrap();
    conforms(|| SqliteArbiter::open(dir.path().join("arbiter.db")).unwrap());
}

#[test]
fn so_does_the_arbiter_in_memory() {
    let arbiter = MemoryArbiter::default();
    conforms(|| arbiter.clone());
}

#[test]
fn a_database_that_has_been_deleted_is_not_gone_on_with() {
    let dir = tempfile::tempdir().unwrap();
    let mut arbiter = SqliteArbiter::open(dir.path().join("arbiter.db")).unwrap();
    assert!(arbiter.compare_and_set("s", None, b"1").unwrap());
    dir.path()
        .read_dir()
        .unwrap()
        .for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
    assert_eq!(arbiter.read("s").unwrap(), None);
}

#[test]
fn a_file_that_is_no_database_is_named_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "some notes, and long enough for a header".repeat(9)).unwrap();
    let refusal = SqliteArbiter::open(&file).unwrap_err().to_string();
    assert!(
        refusal.contains("not a database") && refusal.contains(file.path().to_str().unwrap()),
        "{refusal}"
    );
    assert!(std::fs::read_to_string(&file).unwrap().starts_with("some notes"));
}
