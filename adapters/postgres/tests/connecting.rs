//! Finding a server, and checking who it is.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use oncewire_postgres::{Postgres, init};
use oncewire_testkit::{App, Cluster, psql, run};

/// Whether the connection is encrypted, or why there is none.
fn is_encrypted(url: &str) -> Result<bool, String> {
    let mut app = App::<Postgres>::connect(&url.into()).map_err(|fault| fault.to_string())?;
    Ok(app.column("SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()") == ["true"])
}

#[track_caller]
fn assert_refused(url: &str, reason: &str) {
    let outcome = is_encrypted(url);
    assert!(outcome.as_ref().is_err_and(|text| text.contains(reason)), "{url}: {outcome:?}");
}

/// A server with oncewire's tables, and the start of a connection string for it.
fn server() -> (Cluster, String) {
    let cluster = Cluster::start();
    init(cluster.database("db")).unwrap();
    let (address, port) = cluster.address.split_once(':').unwrap();
    let text = format!("hostaddr={address} port={port} user=postgres dbname=db");
    (cluster, text)
}

fn openssl(cluster: &Cluster, args: &str) {
    run(Command::new("openssl").current_dir(&cluster.dir).args(args.split(' ')));
}

/// Restarts the server with `NAME.crt` and `NAME.key`.
fn serve_with(cluster: &Cluster, name: &str) {
    cluster.crash();
    for kind in ["crt", "key"] {
        let bytes = std::fs::read(cluster.path(&format!("{name}.{kind}"))).unwrap();
        std::fs::write(cluster.path(&format!("data/server.{kind}")), bytes).unwrap();
    }
    cluster.restart();
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn tls_is_used_whenever_it_is_offered_and_never_given_up_when_it_is_asked_for() {
    let (cluster, text) = server();
    openssl(&cluster, "req -new -x509 -nodes -out other.crt -keyout other.key -subj /CN=authority");
    let [right, wrong] =
        ["ca.crt", "other.crt"].map(|name| format!("sslrootcert={}", cluster.path(name).display()));
    for settings in [
        "",
        "sslmode=no-verify",
        &right,
        &format!("{right} sslmode=require"),
        &format!("{right} sslmode=verify-full ssl_max_protocol_version=TLSv1.2"),
        &format!("{right} sslmode=verify-ca host=another.name"),
    ] {
        assert_eq!(is_encrypted(&format!("{text} {settings}")), Ok(true), "{settings}");
    }
    assert_eq!(is_encrypted(&format!("{text} sslmode=disable")), Ok(false));
    for (settings, reason) in [
        ("sslmode=require", "UnknownIssuer"),
        ("sslmode=require", "sslmode=no-verify"),
        ("sslmode=verify-ca", "UnknownIssuer"),
        ("sslrootcert=system", "UnknownIssuer"),
        ("sslrootcert=/dev/null", "it has none"),
        (&wrong, "invalid peer certificate"),
        (&format!("{wrong} sslmode=no-verify"), "invalid peer certificate"),
        (&format!("{right} sslmode=verify-full host=another.name"), "not valid for name"),
        (&format!("{right} sslmode=require host=another.name"), "verify-ca"),
        ("sslmode=requier", "sslmode is one of"),
        ("require_auth=scram-sha-256", "cannot enforce"),
    ] {
        assert_refused(&format!("{text} {settings}"), reason);
    }

    cluster.set("ssl", "off");
    assert_eq!(is_encrypted(&text), Ok(false));
    for settings in ["sslmode=no-verify", "sslrootcert=system", "requiressl=1"] {
        assert_refused(&format!("{text} {settings}"), "does not support TLS");
    }
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn the_certificates_that_the_manual_of_postgresql_makes_are_checked_and_accepted() {
    let (cluster, text) = server();
    let trusting = |name: &str, more: &str| {
        format!("{text} sslrootcert={} {more}", cluster.path(name).display())
    };
    for name in ["own", "impostor"] {
        let request =
            format!("req -new -x509 -days 2 -nodes -text -out {name}.crt -keyout {name}.key");
        openssl(&cluster, &format!("{request} -subj /CN=db.example"));
    }
    openssl(&cluster, "req -new -nodes -text -out leaf.csr -keyout leaf.key -subj /CN=db.example");
    for (name, days) in [("expired", -1), ("leaf", 2)] {
        let sign = "x509 -req -in leaf.csr -text -CA own.crt -CAkey own.key -CAcreateserial";
        openssl(&cluster, &format!("{sign} -days {days} -out {name}.crt"));
    }
    std::fs::copy(cluster.path("leaf.key"), cluster.path("expired.key")).unwrap();

    for served in ["own", "leaf"] {
        serve_with(&cluster, served);
        for settings in [
            "",
            "sslmode=verify-ca",
            "sslmode=require host=db.example",
            "sslmode=verify-full host=DB.example ssl_max_protocol_version=TLSv1.2",
        ] {
            assert_eq!(
                is_encrypted(&trusting("own.crt", settings)),
                Ok(true),
                "{served}: {settings}"
            );
        }
        assert_refused(
            &trusting("own.crt", "sslmode=verify-full host=other.example"),
            "not valid for name",
        );
        assert_refused(&trusting("impostor.crt", "sslmode=verify-ca"), "UnknownIssuer");
    }
    serve_with(&cluster, "expired");
    assert_refused(&trusting("own.crt", "sslmode=verify-ca"), "Expired");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_client_certificate_and_a_passfile_log_in() {
    let (cluster, text) = server();
    let path = |name: &str| cluster.path(name).display().to_string();
    openssl(&cluster, "req -new -nodes -out client.csr -keyout client.key -subj /CN=certified");
    openssl(
        &cluster,
        "x509 -req -in client.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out client.crt",
    );
    psql(
        &cluster.url("db"),
        "CREATE USER certified SUPERUSER; CREATE USER keyed SUPERUSER PASSWORD 'a:b'",
    );
    let rules = "hostssl all certified all cert\nhost all keyed all scram-sha-256\nhost all postgres all trust\n";
    std::fs::write(cluster.path("data/pg_hba.conf"), rules).unwrap();
    cluster.set("ssl_ca_file", &path("ca.crt"));

    let certified = format!("{text} user=certified sslmode=no-verify");
    assert_refused(&certified, "requires a valid client certificate");
    let with_key =
        format!("{certified} sslcert={} sslkey={}", path("client.crt"), path("client.key"));
    assert_eq!(is_encrypted(&with_key), Ok(true));

    let keyed = format!("{text} user=keyed channel_binding=require passfile={}", path("pgpass"));
    std::fs::write(path("pgpass"), "*:*:other:keyed:wrong\r\n*:*:db:keyed:a\\:b\r\n").unwrap();
    let set_mode = |mode| std::fs::set_permissions(path("pgpass"), PermissionsExt::from_mode(mode));
    set_mode(0o644).unwrap();
    assert_refused(&keyed, "chmod 600");
    set_mode(0o600).unwrap();
    assert_eq!(is_encrypted(&keyed), Ok(true));
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_host_that_hangs_and_a_standby_are_passed_over() {
    let ((cluster, _), silent) = (server(), TcpListener::bind("127.0.0.1:0").unwrap());
    let standby = cluster.standby();
    let hosts = format!("{},{},{}", silent.local_addr().unwrap(), standby.address, cluster.address);
    let url = format!("postgres://postgres@{hosts}/db?connect_timeout=2");
    let mut app = App::<Postgres>::connect(&url.into()).unwrap();
    assert_eq!(app.column("SELECT pg_is_in_recovery()::text"), ["false"]);
    let refusal = init(standby.url("db")).unwrap_err();
    assert!(refusal.is_unreachable() && refusal.to_string().contains("standby"), "{refusal}");
}

#[test]
fn an_error_never_shows_the_password() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    for url in [
        format!("postgres://u:hunter2@127.0.0.1:{port}/d"),
        "postgres://u:hunter2@127.0.0.1:x/d".into(),
        "postgres://u:x@hunter2@127.0.0.1/d".into(),
        "postgress://u:hunter2@127.0.0.1/d?sslmode=require".into(),
        format!("host=127.0.0.1 port={port} password=x hunter2 user=u"),
    ] {
        assert!(!init(url).unwrap_err().to_string().contains("hunter2"));
    }
}

#[test]
fn a_server_that_never_answers_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://u@{}/d?connect_timeout=1", silent.local_addr().unwrap());
    assert!(init(url).unwrap_err().to_string().contains("does not answer"));
}
