//! `--format json`.

use serde_json::{Value, json};

use crate::support::*;

const SEND: &str = "send --producer p --ring ring --ring-size 64KiB --format json";

fn objects(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn samples() -> Vec<Value> {
    vec![
        json!({ "payload": "one\np\t2\tposing as another" }),
        json!({ "payload": "", "key": "" }),
        json!({ "payload_base64": "AP8K", "key_base64": "/w==" }),
        json!({ "payload": "café", "key": "eu", "headers": { "a": "1", "b": ["2", { "base64": "gA==" }] } }),
    ]
}

fn write_samples(site: &Site) {
    site.write("in", String::from_iter(samples().iter().map(|object| format!("{object}\n"))));
}

fn without(mut objects: Vec<Value>, names: &[&str]) -> Vec<Value> {
    for (object, name) in
        objects.iter_mut().flat_map(Value::as_object_mut).zip(std::iter::repeat(names))
    {
        name.iter().for_each(|name| assert!(object.remove(*name).is_some(), "no {name}"));
    }
    objects
}

#[test]
fn keys_headers_and_any_bytes_go_through_send_recv_and_export_and_back() {
    let site = Site::new();
    write_samples(&site);
    let _recv = site.start("recv --consumer c --format json --out out --listen @");
    site.start(&format!("{SEND} --connect @ in")).ends(0, "");
    let out = String::from_utf8(site.read("out")).unwrap();
    assert!(out.starts_with(r#"{"producer":"p","seq":1,"#));
    assert_eq!(without(objects(&out), &["producer", "seq"]), samples());
    assert_eq!(site.export("ring --format json"), out);
    site.start("send --producer p --ring again --ring-size 64KiB --format json --no-wait out")
        .ends(0, "");
    assert_eq!(site.export("again --format json"), out);
    site.start(&format!("{SEND} --resume --no-wait in")).ends(0, "");
    assert_eq!(site.export("ring --format json"), out);
}

#[test]
fn dead_letters_can_be_sent_again() {
    let site = Site::new();
    write_samples(&site);
    site.write("job.sh", "exit 65");
    let _work = site.start("work --queue q --connect @ -- sh job.sh");
    site.start(&format!("{SEND} --queue q --listen @ in")).ends(0, "4 dead");
    let dead = site.start("dead ring --queue q --format json").ends(0, "").stdout();
    assert_eq!(
        without(objects(&dead), &["producer", "seq", "id", "attempts", "reason", "died_at"]),
        samples()
    );
    site.write("dead", dead);
    site.start("send --producer p --ring again --ring-size 64KiB --format json --no-wait dead")
        .ends(0, "");
    assert_eq!(site.export("again --format json"), site.export("ring --format json"));
}

#[test]
fn plain_lines_warn_of_a_payload_with_a_newline() {
    let site = Site::new();
    write_samples(&site);
    let mut recv = site.start("recv --consumer c --label --out out --listen @");
    site.start(&format!("{SEND} --connect @ in")).ends(0, "");
    recv.says("op 1 of \"p\" has a newline");
    assert_eq!(site.start("export ring").ends(0, "--format json").stderr().lines().count(), 1);
}

#[test]
fn a_file_as_an_editor_saves_it_works() {
    let site = Site::new();
    site.write(
        "in",
        "\u{feff}{\"payload\":\"a\"}\r\n\r\n  {\"payload\": \"b\", \"key\": null} \r\n\r\n",
    );
    for _ in 0..2 {
        site.start(&format!("{SEND} --resume --no-wait in")).ends(0, "");
        assert_eq!(site.export("ring"), "a\nb\n");
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause_and_can_be_skipped() {
    let cases: [(&[u8], &str); 10] = [
        (b"plain", "not a JSON object"),
        (br#"["a"]"#, "not a JSON object"),
        (br#"{"payload":"a""#, "EOF while parsing"),
        (br#"{"paylod":"a"}"#, "unknown field `paylod`"),
        (br#"{"key":"a"}"#, "no `payload`"),
        (br#"{"payload":{"a":1}}"#, "expected a string"),
        (br#"{"payload":"a","payload_base64":"YQ=="}"#, "keep one"),
        (br#"{"payload_base64":"*"}"#, "not standard base64"),
        (br#"{"payload":"a","headers":{"n":1}}"#, "a header is text"),
        (b"{\"payload\":\"caf\xe9\"}", "not UTF-8"),
    ];
    for (line, cause) in cases {
        let site = Site::new();
        site.write("in", [br#"{"payload":"good"}"#, line, br#"{"payload":"after"}"#].join(&b'\n'));
        site.start(&format!("{SEND} --no-wait in")).ends(1, "line 2 is not valid").ends(1, cause);
        site.start(&format!("{SEND} --no-wait --skip-bad-lines in")).ends(0, cause);
        assert_eq!(site.export("ring"), "good\ngood\nafter\n");
    }
}
