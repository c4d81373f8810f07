//! Who may do what: the `[[rule]]` tables of a file. All that no rule allows is denied.

use std::path::PathBuf;

use oncewire::Action;
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::DeTable;
use wildmatch::WildMatchPattern;

use super::Source;
use crate::admin;
use crate::args::Usage;

/// Where a node's rules are written.
pub enum RuleSource {
    Nowhere,
    /// A file that is there for its rules, and so must have some.
    File(PathBuf),
    /// A node's config, which may have some.
    Config(PathBuf),
}

impl RuleSource {
    pub fn read(&self) -> anyhow::Result<Option<Rules>> {
        let (Self::File(path) | Self::Config(path)) = self else { return Ok(None) };
        let source = Source::read(path)?;
        match Rules::parse(&source, source.document()?)? {
            None if matches!(self, Self::File(_)) => {
                Err(source.fault(0..0, "there is no [[rule]] in this file").into())
            }
            rules => Ok(rules),
        }
    }
}

#[derive(Clone, Deserialize)]
pub struct Rules {
    rule: Option<Vec<Rule>>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    peer: Texts,
    #[serde(default)]
    supply: Texts,
    #[serde(default)]
    read: Texts,
    /// Without any, all keys may be read.
    #[serde(alias = "key-prefix")]
    key_prefix: Option<Texts>,
    #[serde(default)]
    register: Texts,
    #[serde(default, alias = "hand-back")]
    hand_back: Texts,
    #[serde(default, alias = "take-jobs")]
    take_jobs: Texts,
    #[serde(default, alias = "give-jobs")]
    give_jobs: Texts,
    #[serde(default)]
    replicate: Texts,
    #[serde(default)]
    administer: bool,
}

/// One text, or a list.
#[derive(Clone, Default, PartialEq)]
struct Texts(Vec<String>);

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "write text in quotes, or a list of texts")]
        enum Written {
            One(String),
            Many(Vec<String>),
        }
        Ok(Self(match Written::deserialize(deserializer)? {
            Written::One(text) => vec![text],
            Written::Many(texts) => texts,
        }))
    }
}

impl Texts {
    /// As patterns, in which `*` is any text.
    fn cover(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| WildMatchPattern::<'*', '\0'>::new(pattern).matches(name))
    }
}

impl Rules {
    pub(super) fn parse(
        source: &Source,
        document: Spanned<DeTable<'_>>,
    ) -> Result<Option<Self>, Usage> {
        let rules = Self::deserialize(toml::de::Deserializer::from(document))
            .map_err(|error| source.explain(&error))?;
        Ok(rules.rule.is_some().then_some(rules))
    }

    fn about(&self, peer: &str) -> impl Iterator<Item = &Rule> {
        self.rule.iter().flatten().filter(move |rule| rule.peer.cover(peer))
    }

    pub fn is_same_for(&self, peer: &str, other: &Self) -> bool {
        let grants = |rule: &Rule| Rule { peer: Texts::default(), ..rule.clone() };
        self.about(peer).map(grants).eq(other.about(peer).map(grants))
    }

    /// The patterns that say which peers the rules are for.
    pub fn peers(&self) -> impl Iterator<Item = &str> {
        self.rule.iter().flatten().flat_map(|rule| &rule.peer.0).map(String::as_str)
    }

    pub fn has_administrator(&self) -> bool {
        self.rule.iter().flatten().any(|rule| rule.administer)
    }

    pub fn allow(&self, peer: &str, action: Action<'_>) -> bool {
        self.about(peer).any(|rule| match action {
            Action::Link => true,
            Action::Replicate { producer, .. } => rule.replicate.cover(producer),
            // A member offers its copy too.
            Action::Supply { producer, .. } => {
                rule.supply.cover(producer) || rule.replicate.cover(producer)
            }
            Action::Read { producer, key_prefix, .. } => {
                let is_within = |allowed: &Texts| {
                    allowed.0.iter().any(|prefix| key_prefix.starts_with(prefix.as_bytes()))
                };
                rule.read.cover(producer) && rule.key_prefix.as_ref().is_none_or(is_within)
            }
            Action::Register { producer, consumer, .. } => {
                rule.read.cover(producer) && rule.register.cover(consumer)
            }
            Action::HandBack { producer, .. } => rule.hand_back.cover(producer),
            Action::Open { channel, .. } => match channel.split_once(':') {
                Some(("worker", queue)) => rule.take_jobs.cover(queue),
                Some(("queue", queue)) => rule.give_jobs.cover(queue),
                Some(("caller", admin::SERVICE)) => rule.administer,
                // That a peer can be administered is nothing to this node.
                Some(("service", admin::SERVICE)) => true,
                _ => false,
            },
            _ => false,
        })
    }
}
