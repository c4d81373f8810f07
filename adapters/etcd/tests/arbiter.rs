//! etcd as the arbiter of replica sets.

use std::path::Path;
use std::process::Command;

use oncewire::replica::Arbiter;
use oncewire_etcd::{Etcd, EtcdArbiter};
use oncewire_testkit::arbiters::conforms;
use oncewire_testkit::{EtcdCluster, LONG, eventually, lasting_address, run};

/// Waits for the cluster to have a leader.
fn ready(etcd: Etcd) -> EtcdArbiter {
    let mut arbiter = etcd.timeout(LONG / 20).connect().unwrap();
    eventually(|| arbiter.read("s").is_ok());
    arbiter
}

fn refusal(etcd: Etcd) -> String {
    etcd.connect().and_then(|mut arbiter| arbiter.read("s")).unwrap_err().to_string()
}

#[test]
#[ignore = "needs etcd"]
fn it_passes_the_suite_of_every_arbiter_and_outlives_the_endpoint_in_use() {
    let mut cluster = EtcdCluster::start(3);
    conforms(|| ready(Etcd::new(&cluster.endpoints)));
    let mut arbiter = ready(Etcd::new(&cluster.endpoints).prefix("other/"));
    assert!(arbiter.compare_and_set("s", None, b"1").unwrap());
    cluster.kill(0);
    eventually(|| arbiter.read("s").is_ok_and(|record| record.unwrap() == b"1"));
    assert!(arbiter.compare_and_set("s", Some(b"1"), b"2").unwrap());
}

#[test]
#[ignore = "needs etcd"]
fn it_logs_in_and_does_so_again_when_its_token_is_refused() {
    let cluster = EtcdCluster::start(1);
    let etcd = || Etcd::new(&cluster.endpoints);
    ready(etcd());
    let etcdctl = |args: &str| {
        run(Command::new("etcdctl")
            .args(["--endpoints", &cluster.endpoints[0]])
            .args(args.split(' ')));
    };
    ["user add root:secret", "user grant-role root root", "auth enable"]
        .into_iter()
        .for_each(etcdctl);
    assert!(refusal(etcd()).contains("user name is empty"));
    let wrong = refusal(etcd().user("root", "guess"));
    assert!(wrong.contains("authentication failed") && !wrong.contains("guess"), "{wrong}");
    let mut arbiter = ready(etcd().user("root", "secret"));
    // That ends every token.
    ["--user root:secret auth disable", "auth enable"].into_iter().for_each(etcdctl);
    assert!(arbiter.compare_and_set("s", None, b"1").unwrap());
}

fn make_certificate(dir: &Path, name: &str, more: &str) {
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /O={name} \
        -keyout {name}.key -out {name}.crt {more}"
    );
    run(Command::new("openssl").args(request.split_whitespace()).current_dir(dir));
}

#[test]
#[ignore = "needs etcd"]
fn under_tls_each_end_checks_the_other() {
    let (dir, endpoint) = (tempfile::tempdir().unwrap(), lasting_address());
    let (host, path) = (endpoint.split(':').next().unwrap(), |name| dir.path().join(name));
    let issued = format!(
        "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{host}"
    );
    for (name, more) in [("ca", ""), ("stranger", ""), ("server", &issued), ("client", &issued)] {
        make_certificate(dir.path(), name, more);
    }
    let cluster = EtcdCluster::start_with(vec![endpoint.clone()], Some(dir.path()));
    let etcd = || Etcd::new(&cluster.endpoints);
    let client = || etcd().certificate(path("client.crt"), path("client.key"));
    assert!(ready(client().authority(path("ca.crt"))).compare_and_set("s", None, b"1").unwrap());
    assert!(refusal(client().authority(path("stranger.crt"))).contains("UnknownIssuer"));
    assert!(refusal(etcd().authority(path("ca.crt"))).contains(&endpoint));
    assert!(refusal(etcd().authority(path("client.key"))).contains("has no certificate"));
}

#[test]
fn an_endpoint_that_is_not_a_host_and_a_port_is_refused() {
    for endpoints in
        [&[][..], &["localhost"], &["http://localhost:1"], &["user:secret@localhost:1"]]
    {
        let refusal = Etcd::new(endpoints).connect().unwrap_err().to_string();
        assert!(refusal.contains("HOST:PORT") && !refusal.contains("secret"), "{refusal}");
    }
}
