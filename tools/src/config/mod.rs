//! The TOML file of `oncewire run`.
//!
//! Its keys are the flags of the commands, so each table is turned into arguments and parsed as those.

mod env;
mod rules;

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Args, Command, FromArgMatches};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub use self::rules::{RuleSource, Rules};
use crate::args::{Linking, Queue, Recv, Relay, Replica, Send, Usage, Work};

const MAX_LEN: u64 = 1 << 20;
const TABLES: [&str; 7] = ["producer", "consumer", "relay", "replica", "queue", "worker", "rule"];

/// The keys of a table that are not flags by the same name.
#[derive(Clone, Copy, Default)]
struct Keys {
    /// The flag that `name` stands for, or `None` at the top of the file.
    name: Option<&'static str>,
    /// The key for what follows the flags on a command line.
    operand: Option<&'static str>,
}

/// Each part is given with the place where it begins, as `FILE:LINE`.
pub struct Config {
    pub linking: Linking,
    pub has_rules: bool,
    pub producers: Vec<(String, Send)>,
    pub consumers: Vec<(String, Recv)>,
    pub relays: Vec<(String, Relay)>,
    pub replicas: Vec<(String, Replica)>,
    pub queues: Vec<(String, Queue)>,
    pub workers: Vec<(String, Work)>,
}

struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes));
        if read.with_context(|| format!("cannot read {path:?}"))? as u64 > MAX_LEN {
            return Err(Usage(format!(
                "{path:?} is over the limit of 1 MiB: is it the right file?"
            ))
            .into());
        }
        let source = Self { path: path.into(), text: String::from_utf8_lossy(&bytes).into() };
        match str::from_utf8(&bytes)
            .map_err(|error| error.valid_up_to())
            .and_then(|text| text.find('\0').map_or(Ok(()), Err))
        {
            Ok(()) => Ok(source),
            Err(at) => {
                Err(source.fault(at..at, "this is not text in UTF-8: save the file as that").into())
            }
        }
    }

    /// Its tables, with the values that they take from the environment.
    fn document(&self) -> Result<Spanned<DeTable<'_>>, Usage> {
        let mut document = DeTable::parse(&self.text).map_err(|error| self.explain(&error))?;
        env::substitute(self, document.get_mut())?;
        Ok(document)
    }

    fn place(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}:{line}", self.path.display()).replace(char::is_control, " ")
    }

    fn fault(&self, span: Range<usize>, reason: impl AsRef<str>) -> Usage {
        Usage(format!("{}: {}", self.place(span), reason.as_ref().replace(char::is_control, " ")))
    }

    fn explain(&self, error: &toml::de::Error) -> Usage {
        let span = error.span().unwrap_or_default();
        let number = self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        let odd = self.text.lines().nth(number).and_then(|line| {
            line.chars().find(|c| c.is_whitespace() && !c.is_ascii() || "“”‘’".contains(*c))
        });
        let hint = match odd {
            Some(odd) => format!(
                ". The line has {}, as word processors write: use a plain space or quote",
                odd.escape_unicode()
            ),
            None if error.message().contains("map, expected a sequence") => {
                ". Begin each rule with [[rule]]".into()
            }
            None => String::new(),
        };
        self.fault(span, format!("{}{hint}", error.message()))
    }

    fn parse<T: Args + FromArgMatches>(
        &self,
        table: &DeTable<'_>,
        start: Range<usize>,
        Keys { name, operand }: Keys,
    ) -> Result<T, Usage> {
        let [command, of_node] = [T::augment_args, Linking::augment_args]
            .map(|add| add(Command::new("").no_binary_name(true)));
        let flags = |command: &Command| {
            Vec::from_iter(
                command.get_arguments().filter_map(|arg| arg.get_long().map(String::from)),
            )
        };
        let (known, of_node, mut words, mut spans) =
            (flags(&command), flags(&of_node), Vec::new(), Vec::new());
        let mut operands = Vec::new();
        for (key, value) in
            table.iter().filter(|(key, _)| name.is_some() || !TABLES.contains(&&**key.get_ref()))
        {
            let (fault, text) = (|reason: String| self.fault(key.span(), reason), &**key.get_ref());
            let flag = name
                .filter(|_| text == "name")
                .map_or_else(|| text.replace('_', "-"), String::from);
            match value.get_ref() {
                value if operand == Some(text) => {
                    operands = operands_of(text, value).map_err(|reason| fault(reason.into()))?;
                }
                _ if name.is_some() && of_node.contains(&flag) => {
                    return Err(fault(format!(
                        "`{text}` is a setting of the whole node: move it above the first table"
                    )));
                }
                _ if !known.contains(&flag) => {
                    let own = known.iter().filter(|flag| {
                        name.is_none() || !of_node.contains(flag) && Some(flag.as_str()) != name
                    });
                    let more = match (name, operand) {
                        (None, _) => TABLES.map(|table| format!("[[{table}]]")).join(", "),
                        (Some(_), None) => "name".into(),
                        (Some(_), Some(operand)) => format!("name, {operand}"),
                    };
                    let keys = Vec::from_iter(own.map(|flag| flag.replace('-', "_"))).join(", ");
                    return Err(fault(format!(
                        "there is no key `{text}` here: use {more}, {keys}"
                    )));
                }
                DeValue::Array(values) => {
                    values.iter().try_for_each(|value| self.put(&flag, value, &mut words))?
                }
                _ => self.put(&flag, value, &mut words)?,
            }
            spans.push((flag, key.span()));
        }
        if operand == Some("command") && operands.is_empty() {
            return Err(self.fault(start, "`command` is missing here"));
        }
        words.extend(["--".into()].into_iter().chain(operands));
        let parsed =
            command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches));
        parsed.map_err(|error| {
            let (flag, reason) = reword(&error, name);
            self.fault(
                spans.into_iter().find(|(key, _)| *key == flag).map_or(start, |(_, span)| span),
                reason,
            )
        })
    }

    fn put(
        &self,
        flag: &str,
        value: &Spanned<DeValue<'_>>,
        words: &mut Vec<String>,
    ) -> Result<(), Usage> {
        match value.get_ref() {
            DeValue::Boolean(is_set) => words.extend(is_set.then(|| format!("--{flag}"))),
            DeValue::String(text) => words.push(format!("--{flag}={text}")),
            DeValue::Integer(number) if number.radix() == 10 => {
                words.push(format!("--{flag}={}", number.as_str()))
            }
            DeValue::Float(number) => words.push(format!("--{flag}={}", number.as_str())),
            _ => {
                return Err(self.fault(
                    value.span(),
                    "write text, a decimal number, true or false, or a list of those",
                ));
            }
        }
        Ok(())
    }

    fn tables<T: Args + FromArgMatches>(
        &self,
        top: &DeTable<'_>,
        kind: &str,
        name: &'static str,
        operand: Option<&'static str>,
    ) -> Result<Vec<(String, T)>, Usage> {
        let Some(value) = top.get(kind) else { return Ok(Vec::new()) };
        let parse = |table: &Spanned<DeValue<'_>>| match table.get_ref() {
            DeValue::Table(keys) => Ok((
                self.place(table.span()),
                self.parse(keys, table.span(), Keys { name: Some(name), operand })?,
            )),
            _ => Err(self.fault(
                table.span(),
                format!("write each {kind} as a table that begins with [[{kind}]]"),
            )),
        };
        match value.get_ref() {
            DeValue::Array(tables) => tables.iter().map(parse).collect(),
            _ => parse(value).map(|one| vec![one]),
        }
    }
}

/// A producer's `input` is one word of a command line, and a worker's `command` is several.
fn operands_of(key: &str, value: &DeValue<'_>) -> Result<Vec<String>, &'static str> {
    let text = |value: &DeValue<'_>| value.as_str().map(String::from);
    if key == "input" {
        return text(value).map(|path| vec![path]).ok_or("`input` is one path, in quotes");
    }
    let words =
        value.as_array().and_then(|words| words.iter().map(|word| text(word.get_ref())).collect());
    words.ok_or(
        r#"`command` is a list of a program and its arguments, such as ["python3", "mail.py"]"#,
    )
}

/// The flag that an error is about, and the error in terms of keys.
fn reword(error: &clap::Error, name: Option<&str>) -> (String, String) {
    let flags = |kind| {
        let written = match error.get(kind) {
            Some(ContextValue::String(one)) => vec![one.clone()],
            Some(ContextValue::Strings(many)) => many.clone(),
            _ => Vec::new(),
        };
        Vec::from_iter(
            written
                .iter()
                .flat_map(|text| text.split("--").skip(1))
                .map(|flag| flag.split([' ', '|', '>']).next().unwrap_or_default().to_owned()),
        )
    };
    let keys = |flags: &[String]| {
        let key = |flag: &String| {
            if Some(flag.as_str()) == name {
                "`name`".into()
            } else {
                format!("`{}`", flag.replace('-', "_"))
            }
        };
        Vec::from_iter(flags.iter().map(key)).join(" or ")
    };
    let (own, prior) = (flags(ContextKind::InvalidArg), flags(ContextKind::PriorArg));
    let reason = match (
        error.kind(),
        std::error::Error::source(error),
        error.get(ContextKind::ValidValue),
    ) {
        (ErrorKind::MissingRequiredArgument, ..) => format!("{} is missing here", keys(&own)),
        (ErrorKind::ArgumentConflict, ..) if own == prior => {
            format!("{} takes one value", keys(&own))
        }
        (ErrorKind::ArgumentConflict, ..) => {
            format!("{} cannot go with {}", keys(&own), keys(&prior))
        }
        (ErrorKind::TooManyValues, ..) => {
            format!("{} is true or false, without quotes", keys(&own))
        }
        (_, Some(cause), _) => format!("{}: {cause}", keys(&own)),
        (_, _, Some(ContextValue::Strings(valid))) if !valid.is_empty() => {
            format!("{} is one of {}", keys(&own), valid.join(", "))
        }
        _ => format!("{} needs a value", keys(&own)),
    };
    (own.into_iter().next().unwrap_or_default(), reason)
}

impl Config {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let source = Source::read(path)?;
        let document = source.document()?;
        let top = document.get_ref();
        let mut config = Self {
            linking: source.parse(top, 0..0, Keys::default())?,
            producers: source.tables(top, "producer", "producer", Some("input"))?,
            consumers: source.tables(top, "consumer", "consumer", None)?,
            relays: source.tables(top, "relay", "name", None)?,
            replicas: source.tables(top, "replica", "producer", None)?,
            queues: source.tables(top, "queue", "queue", None)?,
            workers: source.tables(top, "worker", "queue", Some("command"))?,
            has_rules: Rules::parse(&source, document.clone())?.is_some(),
        };
        // These look at the node's links, as they do at their own when each is a command.
        config.producers.iter_mut().for_each(|(_, args)| args.linking = config.linking.clone());
        config.replicas.iter_mut().for_each(|(_, args)| args.linking = config.linking.clone());
        config.workers.iter_mut().for_each(|(_, args)| args.linking = config.linking.clone());
        Ok(config)
    }
}
