//! A node's end of administration.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use oncewire::calls::Service;
use oncewire::{Node, OnFork, Seq};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

use super::report::{Report, find_queue};
use super::{Reply, Request, SERVICE, SOCKET_PREFIX, name_start};
use crate::console::say;

const UNKNOWN: &str = "it does not know the request: use the same release of oncewire";

pub fn serve(node: &Node, is_remote: bool) -> anyhow::Result<()> {
    if is_remote {
        let lent = node.lend();
        Service::builder(SERVICE)
            .threads(1)
            .backlog(16)
            .run(node, move |request| Ok(answer(&lent, request.payload(), false)))?;
    }
    let name = format!(
        "{SOCKET_PREFIX}{}.{:08x}/{}",
        std::process::id(),
        fastrand::u32(..),
        name_start(node.name())
    );
    match SocketAddr::from_abstract_name(name).and_then(|address| UnixListener::bind_addr(&address))
    {
        Ok(listener) => {
            let node = node.lend();
            let accept = move || {
                listener.incoming().for_each(|caller| {
                    caller.map_or_else(
                        |_| thread::sleep(Duration::from_millis(100)),
                        |caller| drop(converse(&node, &caller)),
                    )
                })
            };
            thread::Builder::new().name("oncewire-admin".into()).spawn(accept)?;
        }
        Err(error) => say(format_args!("`oncewire status` will not find this node: {error}")),
    }
    Ok(())
}

fn converse(node: &Node, mut caller: &UnixStream) -> std::io::Result<()> {
    let (user, mut request) = (socket_peercred(caller)?.uid, Vec::new());
    if user == geteuid() || user.is_root() {
        caller.set_read_timeout(Some(Duration::from_secs(1)))?;
        caller.set_write_timeout(Some(Duration::from_secs(1)))?;
        caller.take(8 << 20).read_to_end(&mut request)?;
        caller.write_all(&answer(node, &request, true))?;
    }
    Ok(())
}

fn answer(node: &Node, request: &[u8], is_local: bool) -> Vec<u8> {
    let encoded = match serde_json::from_slice(request) {
        // Dead letters hold payloads, which the right to administer does not give.
        Ok(Request::Dead { store, order }) if is_local => {
            let queue = find_queue(store).ok_or("it runs no such queue".to_owned());
            let page = queue.and_then(|queue| {
                order.carry_out(&queue.dead_letters()).map_err(|error| error.to_string())
            });
            serde_json::to_vec(&page)
        }
        request => {
            let done =
                request.map_err(|_| UNKNOWN.into()).and_then(|request| handle(node, request));
            serde_json::to_vec(&done.map(|()| Report::of(node)))
        }
    };
    encoded.expect("an answer has only text for keys")
}

/// Each change is logged, as it may lose ops.
fn handle(node: &Node, request: Request) -> Reply<()> {
    let find = |name: &str| {
        node.find_consumer(name).ok_or_else(|| format!("it runs no consumer called {name:?}"))
    };
    let (outcome, deed) = match &request {
        Request::Status => return Ok(()),
        Request::Forget { producer, consumer } if node.forget(producer, consumer) => {
            (Ok(()), format!("keep no more ops of {producer:?} for {consumer:?}"))
        }
        Request::Forget { producer, consumer } => {
            return Err(format!("it keeps no ops of {producer:?} for {consumer:?}"));
        }
        Request::Retire { producer } => (node.retire(producer), format!("retire {producer:?}")),
        Request::Reinstate { producer } if node.reinstate(producer) => {
            (Ok(()), format!("reinstate {producer:?}"))
        }
        Request::Reinstate { producer } => return Err(format!("{producer:?} is not retired")),
        Request::Dead { .. } => return Err(UNKNOWN.into()),
        Request::Skip { consumer, producer, through } => {
            let deed = format!("have {consumer:?} skip through op {through} of {producer:?}");
            (find(consumer)?.skip(producer, Seq(*through)), deed)
        }
        Request::Resolve { consumer, producer, rolls_back, at } => {
            let (policy, verb) = if *rolls_back {
                (OnFork::RollBack, "roll back")
            } else {
                (OnFork::Continue, "continue")
            };
            let place = at.map_or("its fork".into(), |seq| format!("op {seq}"));
            let deed = format!("have {consumer:?} {verb} at {place} in {producer:?}");
            (find(consumer)?.resolve(producer, policy, at.map(Seq)), deed)
        }
    };
    outcome
        .map(|()| say(format_args!("an operator has asked to {deed}")))
        .map_err(|error| error.to_string())
}
