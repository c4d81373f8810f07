//! PostgreSQL as the arbiter of replica sets.

use oncewire::replica::Arbiter;
use oncewire_postgres::PostgresArbiter;
use oncewire_testkit::arbiters::conforms;
use oncewire_testkit::{Cluster, eventually};

#[test]
#[ignore = "needs PostgreSQL"]
fn it_passes_the_suite_of_every_arbiter_directly_and_through_a_pooler() {
    let cluster = Cluster::start();
    let (direct, _, pooler) =
        (cluster.database("direct"), cluster.database("pooled"), cluster.pooler());
    conforms(|| PostgresArbiter::new(&direct));
    conforms(|| PostgresArbiter::new(pooler.url("pooled")));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_outlives_a_crash_of_a_server_that_is_set_to_sync_nothing() {
    let cluster = Cluster::start();
    cluster.set("wal_writer_delay", "10s");
    cluster.set("synchronous_commit", "off");
    let mut arbiter = PostgresArbiter::new(cluster.database("sets"));
    assert!(arbiter.compare_and_set("s", None, b"1").unwrap());
    cluster.crash();
    assert!(arbiter.read("s").is_err());
    cluster.restart();
    eventually(|| arbiter.read("s").is_ok());
    assert_eq!(arbiter.read("s").unwrap().unwrap(), b"1");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_is_never_read() {
    let cluster = Cluster::start();
    assert!(
        PostgresArbiter::new(cluster.database("sets")).compare_and_set("s", None, b"1").unwrap()
    );
    let standby = cluster.standby();
    let refusal = PostgresArbiter::new(standby.url("sets")).read("s").unwrap_err().to_string();
    assert!(refusal.contains("standby"), "{refusal}");
}
