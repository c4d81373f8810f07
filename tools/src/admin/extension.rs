//! What the command's nodes tell operators beyond what the library does, and their answers over links.

use std::collections::BTreeMap;
use std::path::Path;

use oncewire::Node;
use oncewire::admin::{Extension, Reply, Report, StoreId, store_id};
use oncewire::calls::Service;
use oncewire::jobs::Queue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::console::say;
use crate::{advice, dead};

pub const SERVICE: &str = "oncewire-admin";

/// A process has one node, so what the node does not know of itself is kept for the process.
static QUEUES: Mutex<BTreeMap<StoreId, Queue>> = Mutex::new(BTreeMap::new());
static PROBLEMS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// Lets `oncewire dead` reach a queue while it runs.
pub fn add_queue(queue: &Queue, dir: &Path) {
    QUEUES.lock().extend(store_id(dir).map(|store| (store, queue.clone())));
}

/// Sets or clears what is wrong with `subject`. Returns whether that is a new problem.
pub fn set_problem(subject: &str, problem: Option<&str>) -> bool {
    let mut problems = PROBLEMS.lock();
    match problem {
        Some(text) => problems.insert(subject.into(), text.into()).as_deref() != Some(text),
        None => {
            problems.remove(subject);
            false
        }
    }
}

/// Dead letters hold payloads, which the right to administer over a link does not give.
#[derive(Serialize, Deserialize)]
pub(super) enum LocalRequest {
    /// Its answer is a page of dead letters.
    Dead { store: StoreId, order: dead::Order },
}

pub struct CommandExtension;

impl Extension for CommandExtension {
    fn amend(&self, report: &mut Report) {
        advice::add_to_report(report);
        report.problems.extend(PROBLEMS.lock().values().cloned());
    }

    fn answer_local(&self, request: &[u8]) -> Option<Vec<u8>> {
        let LocalRequest::Dead { store, order } = serde_json::from_slice(request).ok()?;
        let queue = QUEUES.lock().get(&store).cloned().ok_or("it runs no such queue".to_owned());
        let page: Reply<_> = queue.and_then(|queue| {
            order.carry_out(&queue.dead_letters()).map_err(|error| error.to_string())
        });
        serde_json::to_vec(&page).ok()
    }

    fn log(&self, line: &str) {
        say(line);
    }
}

/// Answers operators' calls over the node's links, as far as its rules allow them.
pub fn serve_remotely(node: &Node) -> Result<(), oncewire::Error> {
    let lent = node.lend();
    let service = Service::builder(SERVICE).threads(1).backlog(16).run(node, move |request| {
        Ok(oncewire::admin::answer(&lent, request.payload(), &CommandExtension))
    });
    service.map(drop)
}
