//! An operator's end of administration: finding nodes, and asking them.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use oncewire::admin::{LocalNode, Reply, Report, Request, StoreId, local_nodes, store_id};
use oncewire::calls::{Call, Caller};
use oncewire::{Event, Node, NodeBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::extension::{LocalRequest, SERVICE};
use crate::args::{Target, Usage};
use crate::console::say;
use crate::opening::replica;
use crate::security::Security;
use crate::signals::{self, TICK};
use crate::{advice, dead};

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Client {
    name: Option<String>,
    remote: Option<(Caller, Node)>,
}

/// The way to one node: its socket, or none for the one at the end of the link.
pub struct Way(Option<LocalNode>);

/// The nodes that answer, each with its report, and how many do not.
pub struct Survey {
    pub found: Vec<(Way, Report)>,
    pub silent: usize,
}

/// Whether a node by this name answers on this host.
pub fn is_running(node: &str) -> bool {
    let survey = Client { name: Some(node.into()), remote: None }.survey();
    survey.is_ok_and(|survey| survey.found.iter().any(|(_, report)| report.node == node))
}

const LOCAL: Client = Client { name: None, remote: None };

/// The report of each node that answers on this host.
pub fn local_reports() -> impl Iterator<Item = Report> {
    LOCAL.survey().into_iter().flat_map(|survey| survey.found).map(|(_, report)| report)
}

/// A queue that a node on this host runs.
pub struct RunningQueue(Way, StoreId);

impl RunningQueue {
    pub fn find(dir: &Path) -> Option<Self> {
        let store = store_id(dir)?;
        let runs_it =
            |report: &Report| report.queues.iter().any(|queue| queue.store == Some(store));
        let (way, _) =
            LOCAL.survey().ok()?.found.into_iter().find(|(_, report)| runs_it(report))?;
        Some(Self(way, store))
    }

    pub fn carry_out(&self, order: &dead::Order) -> anyhow::Result<dead::Page> {
        LOCAL.exchange(&self.0, &LocalRequest::Dead { store: self.1, order: order.clone() })
    }
}

impl Client {
    pub fn new(target: &Target) -> anyhow::Result<Self> {
        let addresses = &target.addresses;
        if !addresses.listen.is_empty() || addresses.connect.len() > 1 {
            bail!(Usage(
                "a running node is reached with one --connect, or with none on its own host".into()
            ));
        }
        let remote = if addresses.is_empty() { None } else { Some(dial(target)?) };
        Ok(Self { name: target.node.clone(), remote })
    }

    /// Every node that is meant, with its report. One that does not answer is told of.
    pub fn survey(&self) -> anyhow::Result<Survey> {
        if self.remote.is_some() {
            let found = vec![(Way(None), self.ask(&Way(None), &Request::Status)?)];
            return Ok(Survey { found, silent: 0 });
        }
        let wanted = self.name.as_deref().unwrap_or_default();
        let is_meant = |name: &str| {
            let rest = name.strip_prefix(wanted);
            rest.is_some_and(|rest| self.name.is_none() || rest.is_empty() || rest.starts_with('#'))
        };
        let (mut found, mut silent) = (Vec::new(), 0);
        for node in local_nodes(wanted).context("cannot list this host's sockets")? {
            let (name, process) = (node.name_start().to_owned(), node.process().to_owned());
            let way = Way(Some(node));
            match self.ask(&way, &Request::Status) {
                Ok(status) => found.push((way, status)),
                Err(error)
                    if error.downcast_ref().is_some_and(|error: &io::Error| {
                        error.kind() == io::ErrorKind::WouldBlock
                    }) =>
                {
                    silent += usize::from(is_meant(&name));
                    say(format_args!(
                        "node {name:?} does not answer: is process {} frozen, or out of descriptors?",
                        process.escape_debug()
                    ));
                }
                // It has just ended, or is another user's.
                Err(_) => {}
            }
        }
        found.retain(|(_, report)| is_meant(&report.node));
        found.sort_by(|a, b| a.1.node.cmp(&b.1.node));
        if found.is_empty() {
            let called =
                self.name.as_ref().map_or(String::new(), |name| format!(" called {name:?}"));
            bail!(
                "no node{called} answers on this host: run this as its user or as root, or reach another host's with --connect"
            );
        }
        Ok(Survey { found, silent })
    }

    pub(super) fn ask(&self, way: &Way, request: &Request) -> anyhow::Result<Report> {
        let mut report: Report = self.exchange(way, request)?;
        advice::add_to_report(&mut report);
        // A node of the first release gives no verdict of its own.
        if report.problems.is_empty() {
            report.problems = report.status.problems();
        }
        Ok(report)
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        way: &Way,
        request: &impl Serialize,
    ) -> anyhow::Result<T> {
        let request = serde_json::to_vec(request)?;
        let reply = match (&way.0, &self.remote) {
            (Some(node), _) => node.ask(&request, PATIENCE / 2)?,
            (None, remote) => remote
                .as_ref()
                .context("there is no link")?
                .0
                .call(Call::new(&request).deadline(PATIENCE))?,
        };
        let reply: Reply<T> = serde_json::from_slice(&reply)
            .context("the node's answer cannot be read: use the same release of oncewire")?;
        reply.map_err(|reason| {
            anyhow!("the node refuses: {}", reason.replace(char::is_control, " "))
        })
    }
}

fn dial(target: &Target) -> anyhow::Result<(Caller, Node)> {
    let builder =
        Security::new(&target.addresses)?.node(None, &replica("admin")).cluster(&target.cluster);
    let node = target.addresses.connect.iter().fold(builder, NodeBuilder::connect).spawn()?;
    let (caller, start) = (Caller::builder(SERVICE).run(&node)?, Instant::now());
    while caller.workers().is_empty() {
        match node.next_event(TICK / 10) {
            Some(
                event @ (Event::LinkFailed { .. } | Event::LinkDown { .. } | Event::Denied { .. }),
            ) => bail!("{event}"),
            _ if start.elapsed() < PATIENCE && !signals::should_stop() => {}
            _ if node.peers().is_empty() => {
                bail!("{} does not answer", target.addresses.connect[0])
            }
            _ => bail!(
                "the node is not administered over its links: run it with --remote-admin, or run this on its host"
            ),
        }
    }
    Ok((caller, node))
}
