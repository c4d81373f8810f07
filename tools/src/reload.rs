//! The rules that a running node goes by, which SIGHUP has it read again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use anyhow::bail;
use oncewire::{Action, Node, NodeBuilder};
use parking_lot::{Mutex, RwLock};

use crate::config::{RuleSource, Rules};
use crate::console::say;
use crate::hints::closest;
use crate::signals::{Hangups, TICK};

pub struct LiveRules {
    source: RuleSource,
    /// Without rules, every peer may do anything.
    rules: Arc<RwLock<Option<Rules>>>,
    hangups: Hangups,
}

impl LiveRules {
    pub fn read(source: RuleSource) -> anyhow::Result<Self> {
        // Watched first, so that a change just after the reading is not missed.
        let hangups = Hangups::watch()?;
        Ok(Self { rules: Arc::new(RwLock::new(source.read()?)), source, hangups })
    }

    pub fn current(&self) -> Option<Rules> {
        self.rules.read().clone()
    }

    pub fn enforce(&self, builder: NodeBuilder) -> NodeBuilder {
        let (rules, doubted) = (self.rules.clone(), Mutex::new(BTreeSet::new()));
        builder.authorise(move |peer, action| {
            let rules = rules.read();
            let Some(rules) = rules.as_ref().filter(|rules| !rules.allow(peer, action)) else {
                return true;
            };
            // Each rule is doubted once, so that no peer can fill the log.
            if let Some(written) = closest(peer, rules.peers()).filter(|_| action == Action::Link)
                && doubted.lock().insert(written.to_owned())
            {
                say(format_args!(
                    "no rule is for the peer {peer:?}. Did you mean that name where a rule has {written:?}?"
                ));
            }
            false
        })
    }

    pub fn reload_at_hangups(self, node: Node) -> std::io::Result<()> {
        let watch = move || {
            loop {
                thread::sleep(TICK);
                if self.hangups.take()
                    && let Err(error) = self.reload(&node)
                {
                    say(format_args!("the old rules stay in force: {error:#}"));
                }
            }
        };
        thread::Builder::new().name("oncewire-rules".into()).spawn(watch).map(drop)
    }

    /// Only the peers whose rules have changed lose their links, to come back under the new ones.
    fn reload(&self, node: &Node) -> anyhow::Result<()> {
        let new = match self.source.read()? {
            Some(rules) => rules,
            None if self.rules.read().is_none() => return Ok(()),
            None => {
                bail!("without any, every peer may do anything: restart the node if that is meant")
            }
        };
        let old = self.rules.write().replace(new.clone());
        for peer in node.peers() {
            let name = peer.name.split('#').next().unwrap_or_default();
            if !old.as_ref().is_some_and(|old| old.is_same_for(name, &new)) {
                node.reauthorise(&peer.name)?;
            }
        }
        say("the rules have been reloaded");
        Ok(())
    }
}
