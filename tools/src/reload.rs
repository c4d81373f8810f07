//! The rules that a running node goes by, which SIGHUP has it read again.

use std::sync::Arc;
use std::thread;

use anyhow::bail;
use oncewire::{Node, NodeBuilder};
use parking_lot::RwLock;

use crate::config::{RuleSource, Rules};
use crate::console::say;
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
        let rules = self.rules.clone();
        builder.authorise(move |peer, action| {
            rules.read().as_ref().is_none_or(|rules| rules.allow(peer, action))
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
