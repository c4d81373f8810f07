//! Ops as lines, and lines as ops.

pub mod json;
mod key;

use std::borrow::Cow;
use std::io::Write;

use oncewire::Op;

use self::key::KeyBefore;
use crate::args::{Format, Send, Usage};
use crate::console::say;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const UTF_16: &str = "it is in UTF-16: save the file as UTF-8";

/// Writes ops as lines.
pub struct Encoder {
    format: Format,
    has_labels: bool,
    has_warned: bool,
}

impl Encoder {
    /// JSON has the producer and the seq whether or not labels are asked for.
    pub fn new(format: Format, has_labels: bool) -> Self {
        Self { format, has_labels, has_warned: false }
    }

    pub fn encode(&mut self, op: Op<'_>, out: &mut Vec<u8>) {
        if self.format == Format::Json {
            let contents = json::Contents::new(op.key(), op.headers(), op.payload());
            return json::Output::new(op.producer(), op.seq(), contents).write(out);
        }
        if !self.has_warned && memchr::memchr(b'\n', op.payload()).is_some() {
            self.has_warned = true;
            say(format_args!(
                "op {} of {:?} has a newline, so it reads as several lines, and later ops may too: use --format json",
                op.seq(),
                op.producer()
            ));
        }
        if self.has_labels {
            write!(out, "{}\t{}\t", op.producer(), op.seq()).expect("a vector can be written");
        }
        out.extend_from_slice(op.payload());
        out.push(b'\n');
    }
}

/// What a line asks to have appended.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Decoded<'a> {
    pub payload: Cow<'a, [u8]>,
    pub key: Option<Cow<'a, [u8]>>,
    pub headers: Vec<(String, Vec<u8>)>,
}

/// Reads lines as ops.
pub enum Decoder {
    Plain { key_before: Option<KeyBefore> },
    Json,
}

impl Decoder {
    pub fn new(args: &Send) -> Result<Self, Usage> {
        match (args.format, &args.key_before) {
            (Format::Plain, key_before) => {
                Ok(Self::Plain { key_before: key_before.as_deref().map(KeyBefore::new) })
            }
            (Format::Json, None) => Ok(Self::Json),
            (Format::Json, Some(_)) => Err(Usage(
                "--key-before is for plain lines: with --format json, give each object a \"key\""
                    .into(),
            )),
        }
    }

    /// The longest line that can stand for an op with so large a payload.
    pub fn max_line(&self, max_payload: usize) -> usize {
        match self {
            Self::Plain { .. } => max_payload,
            // An escape takes six bytes for one.
            Self::Json => 6 * max_payload + 4096,
        }
    }

    /// Gives `None` for a line that stands for no op, and fails with what is wrong with a line.
    pub fn decode<'a>(
        &self,
        line: &'a [u8],
        is_first: bool,
    ) -> Result<Option<Decoded<'a>>, String> {
        let is_utf_16 = is_first && matches!(line, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        // Any line may have the mark, as saved files are often joined.
        let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        let key = match self {
            Self::Plain { key_before: None } => None,
            _ if is_utf_16 => return Err(UTF_16.into()),
            Self::Json if text.trim_ascii().is_empty() => return Ok(None),
            Self::Json => return json::decode(text).map(Some),
            Self::Plain { key_before: Some(before) } => Some(before.key(text)),
        };
        Ok(Some(Decoded { payload: line.into(), key, headers: Vec::new() }))
    }
}
