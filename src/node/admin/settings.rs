//! What a builder has been asked to serve to operators, and starting that.

use std::io;
use std::net::ToSocketAddrs;
use std::sync::Arc;

use super::acceptor::Acceptor;
use super::exposition::Samples;
use super::report::{Extension, NoExtension};
use super::{http, local, server};
use crate::error::Error;
use crate::node::handle::Node;

pub(in crate::node) struct Admin {
    pub metrics: Option<String>,
    pub extension: Option<Arc<dyn Extension>>,
}

impl Admin {
    pub fn start(self, mut node: Node, allows_plaintext: bool) -> Result<Node, Error> {
        let extension = self.extension.unwrap_or_else(|| Arc::new(NoExtension));
        let start = |address: String| start_metrics(&node, &address, allows_plaintext, &extension);
        let metrics = self.metrics.map(start).transpose()?;
        let local = start_local(&node, &extension).inspect_err(|error| {
            extension.log(&format!("`oncewire status` will not find this node: {error}"))
        });
        let owner = node.owner_mut();
        owner.metrics_address = metrics.as_ref().and_then(|server| server.address().as_socket());
        owner.servers = metrics.into_iter().chain(local).map(|it| Box::new(it) as _).collect();
        Ok(node)
    }
}

fn start_local(node: &Node, extension: &Arc<dyn Extension>) -> io::Result<Acceptor> {
    let (lent, extension) = (node.lend(), extension.clone());
    let address = local::new_address(node.name())?;
    Acceptor::start(&node.spawner(), "oncewire-admin", &address, move |caller| {
        local::serve(caller, |request| {
            let answer = extension.answer_local(request);
            answer.unwrap_or_else(|| server::answer(&lent, request, &*extension))
        })
    })
}

/// Listens on the first of a name's addresses that can be bound.
fn start_metrics(
    node: &Node,
    text: &str,
    allows_plaintext: bool,
    extension: &Arc<dyn Extension>,
) -> Result<Acceptor, Error> {
    let failed = |error| Error::Listen { address: format!("{text} for metrics"), error };
    let mut started = Err(io::ErrorKind::AddrNotAvailable.into());
    let addresses = text.to_socket_addrs().map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Error::Setting(format!(
            "{text:?} is not an address for metrics: write HOST:PORT, such as 127.0.0.1:9400"
        )),
        _ => failed(error),
    })?;
    for address in addresses {
        if !allows_plaintext && !address.ip().to_canonical().is_loopback() {
            return Err(Error::Setting(format!(
                "metrics have no TLS, and {text} is beyond this host: use a loopback address, or allow plaintext (NodeBuilder::plaintext)"
            )));
        }
        let (lent, extension) = (node.lend(), extension.clone());
        let mut last_scrape = Samples::default();
        started = started.or_else(|_| {
            Acceptor::start(&node.spawner(), "oncewire-metrics", &address.into(), move |caller| {
                http::answer(caller, &lent, &*extension, &mut last_scrape)
            })
        });
    }
    started.map_err(failed)
}
