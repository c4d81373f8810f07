//! An operator's requests, and a node's answers to them.

use serde::{Deserialize, Serialize};

use super::report::{Extension, Report};
use crate::consume::OnFork;
use crate::node::handle::Node;
use crate::wire::Seq;

/// Each but the first stands for the method of its name, on [`Node`] or on [`Consumer`](crate::Consumer).
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, clippy::exhaustive_enums)]
pub enum Request {
    Status,
    Forget { producer: String, consumer: String },
    Retire { producer: String },
    Reinstate { producer: String },
    Skip { consumer: String, producer: String, through: u64 },
    Resolve { consumer: String, producer: String, rolls_back: bool, at: Option<u64> },
}

/// An answer, or why the request was refused.
pub type Reply<T> = Result<T, String>;

const UNKNOWN: &str = "it does not know the request, as it is another release of oncewire, or is a program that embeds the library";

/// Carries out a [`Request`], and returns a [`Reply`] with the node's report afterwards. Both are JSON.
pub fn answer(node: &Node, request: &[u8], extension: &dyn Extension) -> Vec<u8> {
    let request = serde_json::from_slice(request).map_err(|_| UNKNOWN.into());
    let done = request.and_then(|request| handle(node, request, extension));
    serde_json::to_vec(&done.map(|()| Report::of(node, extension)))
        .expect("an answer has only text for keys")
}

/// Each change is logged, as it may lose ops.
fn handle(node: &Node, request: Request, extension: &dyn Extension) -> Reply<()> {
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
        .map(|()| extension.log(&format!("an operator has asked to {deed}")))
        .map_err(|error| error.to_string())
}
