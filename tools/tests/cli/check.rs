//! `run --check`, and values from the environment.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use crate::support::*;

fn files_below(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let contents = |path: PathBuf| {
        if path.is_dir() {
            files_below(&path)
        } else {
            [(path.clone(), fs::read(path).unwrap())].into()
        }
    };
    paths.flat_map(contents).collect()
}

#[test]
fn it_refuses_all_that_run_would() {
    let producer = "[[producer]]\nname = 'p'\nring_size = '64KiB'";
    let cases = [
        ("cert = 'certs/office.pem'".into(), "office"),
        ("timeout = 0.001".into(), "timeout"),
        ("cluster = '*'".into(), "cannot be a name"),
        ("metrics = '@'".into(), "in use"),
        ("rules = 'missing.toml'".into(), "missing.toml"),
        (format!("{producer}\nring = 'r'\ninput = 'missing'"), "missing"),
        (format!("{producer}\nring = 'r'\ninput = 'unix:notes'"), "not a socket"),
        (format!("{producer}\nring = 'r'\nfollow = 'certs'"), "regular file"),
        (format!("{producer}\nring = 'r'\nrelease = 'replicated'"), "--standby"),
        (format!("{producer}\nring = 'r'\nexpect = ''"), "name"),
        (format!("{producer}\nring = 'notes'"), "notes"),
        (format!("{producer}\nring = 'of-q'"), "belongs to producer \"q\""),
        (format!("{producer}\nring = 'r'\n{producer}\nring = 's'"), "\"p\""),
        (format!("{producer}\nring = 'r'\n[[producer]]\nname = 'q'\nring = './r'"), "r\""),
        ("[[producer]]\nname = 'p'\nring = 'r'\nring_size = 10".into(), "4 KiB"),
        ("[[producer]]\nname = 'p'\nsqlite = 'missing.db'".into(), "oncewire init"),
        ("[[consumer]]\nname = 'c'\nout = 'notes'".into(), "not empty"),
        ("[[consumer]]\nname = 'c'\nout = 'missing/out'".into(), "missing/out"),
        ("[[consumer]]\nname = 'c'\nout = 'o'\nfrom = ''".into(), "name"),
        ("[[consumer]]\nname = 'c'\nout = 'of-c'\nkey_prefix = 'eu'".into(), "filter"),
        (
            "[[consumer]]\nname = 'c'\nout = 'a'\n[[consumer]]\nname = 'c'\nout = 'b'".into(),
            "\"c\"",
        ),
        ("[[consumer]]\nname = 'c'\nsqlite = 'missing.db'".into(), "oncewire init"),
        ("[[consumer]]\ngroup = 'g'\nsqlite = 'a.db'\nlease = 0.01".into(), "lease"),
        ("[[relay]]\nname = 'r'\ndir = 'd'\nexpect = 'r'".into(), "cannot expect itself"),
        ("[[queue]]\nname = 'q'\ndir = 'd'\nattempts = 0".into(), "attempts"),
        ("[[worker]]\nqueue = 'q'\ncommand = ['./missing']".into(), "cannot run"),
    ];
    for (tables, cause) in cases {
        let site = Site::new();
        site.write("notes", "mine\n");
        site.start("cert office").ends(0, "");
        site.start("init --sqlite a.db").ends(0, "");
        let recv = site.start("recv --consumer c --out of-c --connect @");
        site.start("send --producer q --ring of-q --ring-size 4KiB --listen @ notes").ends(0, "");
        drop(recv);
        site.configure(&tables.replace('@', &site.address));
        for args in ["run --check node.toml", "run node.toml"] {
            let mut run = site.start(args);
            eventually(|| run.has_ended() || run.stderr().contains("is running"));
            let has_failed = run.child.try_wait().unwrap().is_some_and(|status| !status.success());
            assert!(
                has_failed && run.stderr().contains(cause),
                "{args} with {tables}: {}",
                run.stderr()
            );
        }
    }
}

#[test]
fn it_says_what_it_found_changes_nothing_and_works_beside_the_running_node() {
    let site = Site::new();
    site.write("in", "tea\n");
    site.configure(
        "[[producer]]\nname = 'p'\nring = 'r'\nring_size = '64KiB'\ninput = 'in'\nqueue = 'jobs'\n\
         [[producer]]\nname = 's'\nring = 's'\nring_size = '64KiB'\ninput = 'unix:in.sock'\n\
         [[consumer]]\nname = 'c'\nout = 'out'\nfrom = 'p'\n[[relay]]\nname = 'hub'\ndir = 'copies'\n[[queue]]\nname = 'q'\ndir = 'q'",
    );
    let check = |finding: &str| {
        let before = files_below(&site.path(""));
        site.start("run --check node.toml")
            .ends(0, finding)
            .ends(0, r#"consumer "c" appends to "out""#);
        assert!(files_below(&site.path("")) == before);
    };
    check(r#"producer "p" reads the file "in"; its ring would be made in "r""#);
    let mut run = site.start("run node.toml");
    eventually(|| site.status().contains("appended 1, synced 1"));
    site.start("run --check node.toml").ends(0, "which is running now");
    run.signal(Signal::TERM).ends(0, "");
    check(r#"its ring in "r" is intact up to op 1"#);

    site.write("in", "cake\n");
    site.start("run --check node.toml").ends(1, "cannot resume");
    site.write("in", "tea\n");
    let other = site.start("queue --queue other --dir q --verbose --listen 127.0.0.1:0");
    eventually(|| {
        fs::read_dir(format!("/proc/{}/fd", other.child.id()))
            .unwrap()
            .flatten()
            .any(|link| link.path().read_link().is_ok_and(|path| path.ends_with("queue.1.redb")))
    });
    site.start("run --check node.toml").ends(1, "is in use");
}

#[test]
fn a_config_takes_values_from_the_environment() {
    let site = Site::new();
    site.write(
        "node.toml",
        "connect = [{ env = 'PEER' }, { env = 'SECOND', default = '127.0.0.1:2' }]\n\
         [[consumer]]\nname = { env = 'NAME' }\nout = '${NAME}'\nlabel = { env = 'LABEL', default = false }\n\
         [[rule]]\npeer = { env = 'NAME' }",
    );
    let check = |variables: &[(&str, &str)]| {
        site.start_with("run --check node.toml", |command| command.envs(variables.iter().copied()))
    };
    let (peer, name) = (("PEER", "127.0.0.1:1"), ("NAME", "c\"\n[[producer]]"));
    check(&[peer, ("NAME", "true"), ("LABEL", "true")])
        .ends(0, "dials 127.0.0.1:1, 127.0.0.1:2")
        .ends(0, r#"consumer "true" appends to "${NAME}""#);
    check(&[peer]).ends(2, "node.toml:3: the variable NAME is unset");
    check(&[peer, name, ("LABEL", "yes")]).ends(2, "LABEL must be true or false");
    check(&[peer, name]).ends(2, "cannot be a name");
}
