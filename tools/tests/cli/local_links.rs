//! Addresses within one host: `unix:` and `shm:`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

const SCHEMES: [&str; 2] = ["unix", "shm"];

#[test]
fn a_config_file_names_a_socket_beside_itself_and_its_check_knows_who_has_that() {
    for scheme in SCHEMES {
        let site = Site::new();
        fs::create_dir(site.path("etc")).unwrap();
        let config = |node: &str| {
            let text = format!(
                "node = '{node}'\nlisten = '{scheme}:link'\n[[consumer]]\nname = 'c'\nout = '{}.txt'",
                &node[..2]
            );
            site.write("etc/node.toml", text);
        };
        config(&site.node());
        site.write("etc/link", "precious");
        site.start("run --check etc/node.toml").ends(1, "not a socket");
        fs::remove_file(site.path("etc/link")).unwrap();
        site.start("run --check etc/node.toml").ends(0, "in order");

        let _node = site.start("run etc/node.toml");
        site.write("in", numbered(1000));
        site.start(&format!("send --producer p --ring r --connect {scheme}:etc/link in"))
            .ends(0, "");
        assert_eq!(site.read("etc/at.txt"), numbered(1000).as_bytes());
        site.start("run --check etc/node.toml").ends(0, "running now");
        config("rival");
        site.start("run --check etc/node.toml").ends(1, "is in use");
    }
}

#[test]
fn an_address_that_cannot_be_used_is_refused_with_the_way_out() {
    let site = Site::new();
    site.start("recv --consumer c --listen @ --metrics unix:m").ends(2, "write HOST:PORT");
    site.start("serve --listen shm:link --listen @").ends(2, "no other address");
    site.start(&format!("serve --listen shm:{}", "a".repeat(100))).ends(2, "at most 96 bytes");
    site.write("in", "precious");
    for command in ["serve", "recv --consumer c"] {
        site.start(&format!("{command} --listen unix:in")).ends(1, "not a socket");
    }
    assert!(!site.path("in.lock").exists());
    let _serve = site.start("serve --listen unix:link");
    site.start("load --connect shm:link").ends(1, "give both unix:, or both shm:");
    site.start("recv --consumer c --listen unix:").ends(2, "unix:PATH or shm:PATH");
    site.start("recv --consumer c --listen shm:no/such/dir")
        .ends(1, "cannot listen on shm:no/such/dir");
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn two_containers_that_share_only_the_sockets_directory_are_linked() {
    const PRIVATE_MEMORY: &str = r#"mount -t tmpfs none /dev/shm && exec "$0" "$@""#;
    for scheme in SCHEMES {
        let site = Site::new();
        let contained = |args: &str| {
            let mut command = Command::new("unshare");
            command.args(["--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
            command.args(["sh", "-c", PRIVATE_MEMORY, ONCEWIRE]);
            site.spawn(command, args, |command| command)
        };
        site.write("in", numbered(100_000));
        let _recv = contained(&format!("recv --consumer c --out out --listen {scheme}:link"));
        contained(&format!("send --producer p --ring r --connect {scheme}:link in")).ends(0, "");
        assert_eq!(site.read("out"), numbered(100_000).as_bytes());
    }
}

#[test]
#[ignore = "needs root, to run as another user"]
fn under_rules_another_user_is_known_by_its_number() {
    const USER: u32 = 54321;
    for scheme in SCHEMES {
        let site = Site::new();
        let open_to_all =
            |name| fs::set_permissions(site.path(name), Permissions::from_mode(0o777));
        // That user may not be able to reach the build directory. A process of its own makes the copy,
        // as a file that any thread here had open for writing could not be run.
        assert!(
            Command::new("cp").arg(ONCEWIRE).arg(site.path("oncewire")).status().unwrap().success()
        );
        site.write("in", numbered(10));
        site.write(
            "rules",
            format!("[[rule]]\npeer = ['office', 'uid-{USER}']\nread = 'p'\nregister = 'c'"),
        );
        let mut send = site
            .start(&format!("send --producer p --ring r --rules rules --listen {scheme}:link in"));
        eventually(|| open_to_all("link").is_ok());
        open_to_all(".").unwrap();
        let recv = |node: &str| {
            let args =
                format!("recv --consumer c --out {node}.txt --node {node} --connect {scheme}:link");
            site.spawn(Command::new(site.path("oncewire")), &args, |it| it.uid(USER).gid(USER))
        };
        recv("office").says(&format!("call it \"uid-{USER}\""));
        let _admitted = recv(&format!("uid-{USER}"));
        send.ends(0, "");
        assert_eq!(site.read("office.txt"), b"");
        assert_eq!(site.read(&format!("uid-{USER}.txt")), numbered(10).as_bytes());
    }
}
