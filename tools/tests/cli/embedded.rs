//! The command as the operator's tool for a node that another program embeds.

use std::io::{Read, Write};
use std::net::TcpStream;

use oncewire::jobs::Queue;
use oncewire::{Error, MIB, MemorySink, Node, OnFailure, Ring, Seq};

use crate::support::*;

fn get(node: &Node, path: &str) -> String {
    let (mut stream, mut answer) =
        (TcpStream::connect(node.metrics_addr().unwrap()).unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut answer).map(|_| answer).unwrap()
}

#[test]
fn one_builder_call_shows_a_halt_with_its_command_and_that_command_mends_it() {
    let site = Site::new();
    let node = Node::builder(&site.node()).admin(Some("127.0.0.1:0")).spawn().unwrap();
    let mut orders = node.producer("orders", Ring::memory(MIB).unwrap()).unwrap();
    let sink = MemorySink::new(|op| if op.seq() == Seq(2) { Err("no tea".into()) } else { Ok(()) });
    let billing = node.consumer("billing").on_failure(OnFailure::Halt).run(sink).unwrap();
    orders.append_each(["1", "2", "3"]).unwrap();

    eventually(|| site.status().contains("`oncewire skip --producer orders --through 2`"));
    assert!(get(&node, "/healthz").starts_with("HTTP/1.1 503"));
    site.start(&format!("status --check --node {}", site.node())).ends(1, "not healthy");
    site.start(&format!("skip --producer orders --through 2 --node {}", site.node())).ends(0, "");
    eventually(|| matches!(billing.try_wait("orders", Seq(3)), Ok(true)));
    eventually(|| get(&node, "/healthz").starts_with("HTTP/1.1 200"));
    let healthy = format!("oncewire_healthy{{node=\"{}\"}} 1", site.node());
    assert!(get(&node, "/metrics").contains(&healthy));
}

#[test]
fn an_embedded_queue_is_shown_for_as_long_as_it_runs() {
    let site = Site::new();
    let node = Node::builder(&site.node()).admin(Some("127.0.0.1:0")).spawn().unwrap();
    let queue = Queue::builder("mail").run(&node, site.path("mail")).unwrap();
    node.producer("letters", Ring::memory(MIB).unwrap()).unwrap().append("hello").unwrap();
    eventually(|| site.status().contains(r#"queue "mail" has no worker"#));
    assert!(get(&node, "/metrics").contains(r#"queue="mail""#));
    site.start("dead mail").ends(1, "embeds the library");
    queue.close().unwrap();
    eventually(|| !site.status().contains(r#"queue "mail""#));
}

#[test]
fn a_node_that_is_dropped_frees_its_port_and_one_that_was_not_asked_to_answers_nobody() {
    let site = Site::new();
    let start = |metrics| Node::builder(&site.node()).admin(Some(metrics)).spawn();
    let node = start(&site.address).unwrap();
    assert!(matches!(start(&site.address), Err(Error::Listen { .. })));
    assert!(start("192.0.2.1:9400").unwrap_err().to_string().contains("plaintext"));
    assert!(get(&node, "/healthz").ends_with("ok\n"));
    drop(node);
    drop(start(&site.address).unwrap());

    let _plain = Node::builder(&site.node()).spawn().unwrap();
    site.start(&format!("status --node {}", site.node())).ends(1, "no node called");
}
