//! Starts a command's node, with all that an operator needs around it.

use std::sync::Arc;

use anyhow::bail;
use oncewire::{Node, NodeBuilder};

use crate::args::{Linking, Usage};
use crate::config::{RuleSource, Rules};
use crate::console::{Console, say};
use crate::reload::LiveRules;
use crate::security::{Files, Security};
use crate::{admin, units};

impl Linking {
    /// The default name is the same at each run, so that a restart takes its predecessor's place.
    pub fn node(&self, command: &str, member: &str, console: &Console) -> anyhow::Result<Node> {
        let rules = self.rules.clone().map_or(RuleSource::Nowhere, RuleSource::File);
        self.node_with(&format!("{command}:{member}"), rules, console)
    }

    /// All that can be found wrong without opening a port.
    pub fn check(&self, rules: Option<&Rules>) -> anyhow::Result<Security> {
        if self.remote_admin && !rules.is_some_and(Rules::has_administrator) {
            bail!(Usage(
                "--remote-admin needs a rule with `administer = true`, to say who may".into()
            ));
        }
        if let Some(address) = self
            .metrics
            .as_ref()
            .filter(|address| !self.addresses.plaintext && crate::security::leaves_host(address))
        {
            bail!(Usage(format!(
                "metrics have no TLS, and {address} is beyond this host: use a loopback address, or give --plaintext"
            )));
        }
        let peers =
            rules.iter().flat_map(|rules| rules.peers()).filter(|_| self.addresses.cert.is_some());
        for peer in peers.filter(|peer| peer.contains(|c: char| c.is_ascii_uppercase())) {
            say(format_args!(
                "the rule for the peer {peer:?} matches only a certificate whose name has those capitals. Did you mean {:?}?",
                peer.to_ascii_lowercase()
            ));
        }
        Security::new(&self.addresses)
    }

    /// The node without its links.
    pub fn builder(&self, role: &str, security: &Security) -> NodeBuilder {
        security.node(self.node.as_deref(), role).cluster(&self.cluster).timeout(self.timeout)
    }

    pub fn node_with(
        &self,
        role: &str,
        rules: RuleSource,
        console: &Console,
    ) -> anyhow::Result<Node> {
        let watched = Files::of(&self.addresses).map(|files| (files.stamp(), files));
        let rules = LiveRules::read(rules)?;
        let security = self.check(rules.current().as_ref())?;
        let mut addresses = self.addresses.listen.iter().chain(&self.addresses.connect);
        let uses_tcp = addresses.any(|address| units::socket_path(address).is_none());
        if rules.current().is_some() && security.tls.is_none() && uses_tcp {
            say("without TLS a peer can give any name, so the rules guard only against mistakes");
        }
        let builder = rules.enforce(self.builder(role, &security));
        let builder = builder.admin_with(self.metrics.clone(), Arc::new(admin::CommandExtension));
        let builder = self.addresses.listen.iter().fold(builder, NodeBuilder::listen);
        let node = self.addresses.connect.iter().fold(builder, NodeBuilder::connect).spawn()?;
        self.retire.iter().try_for_each(|producer| node.retire(producer))?;
        let (paths, ports): (Vec<_>, Vec<_>) =
            self.addresses.listen.iter().partition(|address| units::socket_path(address).is_some());
        paths.iter().for_each(|address| console.remark(format_args!("listening on {address}")));
        for (address, asked) in node.local_addrs().iter().zip(ports) {
            console.bound(asked, format_args!("listening on {address}"));
        }
        watched.into_iter().try_for_each(|(stamp, files)| files.watch(stamp, node.lend()))?;
        rules.reload_at_hangups(node.lend())?;
        if let (Some(asked), Some(bound)) = (&self.metrics, node.metrics_addr()) {
            console.bound(asked, format_args!("metrics are at http://{bound}/metrics"));
        }
        if self.remote_admin {
            admin::serve_remotely(&node)?;
        }
        Ok(node)
    }
}

/// A node takes several descriptors and a link one, so the usual soft limit allows few of them.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
