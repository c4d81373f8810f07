//! The little HTTP that a scrape and a health check need.

use std::io::{self, Read};
use std::net::Shutdown;
use std::time::Duration;

use socket2::Socket;

use super::acceptor::send_all;
use super::exposition::Samples;
use super::metrics;
use super::report::{Extension, Report};
use crate::node::handle::Node;

/// Only the start of the request is looked at, and a caller that dawdles is dropped.
pub(super) fn answer(
    mut caller: &Socket,
    node: &Node,
    extension: &dyn Extension,
    last_scrape: &mut Samples,
) -> io::Result<()> {
    let mut request = [0; 8192];
    caller.set_read_timeout(Some(Duration::from_millis(500)))?;
    caller.set_write_timeout(Some(Duration::from_secs(1)))?;
    let len = caller.read(&mut request)?;
    let mut words = request[..len].split(|byte| b" ?".contains(byte));
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (status, body) = match (method, path) {
        (b"GET" | b"HEAD", b"/metrics") => {
            let earlier =
                std::mem::replace(last_scrape, metrics::collect(&[Report::of(node, extension)]));
            last_scrape.keep(earlier);
            ("200 OK", last_scrape.to_string())
        }
        (b"GET" | b"HEAD", b"/healthz") => match &Report::of(node, extension).problems[..] {
            [] => ("200 OK", "ok\n".into()),
            problems => {
                let lines = problems.iter().map(|line| line.replace(char::is_control, " ") + "\n");
                ("503 Service Unavailable", lines.collect())
            }
        },
        _ => (
            "404 Not Found",
            "The metrics are at /metrics, and the verdict is at /healthz.\n".into(),
        ),
    };
    let head = format!(
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    let body = if method == b"HEAD" { "" } else { &body };
    send_all(caller, format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes())?;
    // Closing with some of the request unread would reset the connection, and could cut the answer short.
    caller.shutdown(Shutdown::Write).and_then(|()| caller.read(&mut request)).map(drop)
}
