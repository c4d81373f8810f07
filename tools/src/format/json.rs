//! The JSON lines of `--format json`.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use oncewire::Seq;
use oncewire::jobs::JobId;
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Decoded;

/// A line that is written. A job has more members than an op.
#[derive(Serialize)]
pub struct Output<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// Which attempt a worker is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// How many attempts a dead letter has had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub died_at: Option<String>,
    producer: &'a str,
    seq: u64,
    #[serde(flatten)]
    contents: Contents<'a>,
}

impl<'a> Output<'a> {
    pub fn new(producer: &'a str, seq: Seq, contents: Contents<'a>) -> Self {
        Self {
            id: None,
            attempt: None,
            attempts: None,
            reason: None,
            died_at: None,
            producer,
            seq: seq.0,
            contents,
        }
    }

    pub fn of_job(id: &'a JobId, contents: Contents<'a>) -> Self {
        Self { id: Some(id.to_string()), ..Self::new(&id.producer, id.seq, contents) }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        write_line(self, out);
    }
}

pub fn write_line(object: &impl Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(&mut *out, object).expect("a vector can be written");
    out.push(b'\n');
}

/// The members that hold an op's key, headers and payload. Bytes that are not UTF-8 go as base64.
pub struct Contents<'a> {
    key: Option<&'a [u8]>,
    headers: Headers,
    payload: &'a [u8],
}

impl<'a> Contents<'a> {
    pub fn new(
        key: Option<&'a [u8]>,
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
        payload: &'a [u8],
    ) -> Self {
        let mut grouped = Vec::<(String, Values)>::new();
        let mut places = std::collections::BTreeMap::new();
        for (name, value) in headers {
            let place = *places.entry(name).or_insert(grouped.len());
            match grouped.get_mut(place) {
                Some((_, values)) => values.push(value.into()),
                None => grouped.push((name.into(), Values::One(value.into()))),
            }
        }
        Self { key, headers: Headers(grouped), payload }
    }
}

impl Serialize for Contents<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let put = |map: &mut S::SerializeMap, [as_text, as_base64]: [&str; 2], bytes| {
            match str::from_utf8(bytes) {
                Ok(text) => map.serialize_entry(as_text, text),
                Err(_) => map.serialize_entry(as_base64, &BASE64_STANDARD.encode(bytes)),
            }
        };
        let mut map = serializer.serialize_map(None)?;
        if let Some(key) = self.key {
            put(&mut map, ["key", "key_base64"], key)?;
        }
        if !self.headers.0.is_empty() {
            map.serialize_entry("headers", &self.headers)?;
        }
        put(&mut map, ["payload", "payload_base64"], self.payload)?;
        map.end()
    }
}

/// An object whose members keep their order.
struct Headers(Vec<(String, Values)>);

/// A name that an op has more than once gets a list.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a header is text, {\"base64\":\"…\"}, or a list of those")]
enum Values {
    Many(Vec<Value>),
    One(Value),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Value {
    Text(String),
    Bytes { base64: String },
}

impl Values {
    fn push(&mut self, value: Value) {
        match self {
            Self::Many(values) => values.push(value),
            Self::One(first) => *self = Self::Many(vec![first.clone(), value]),
        }
    }
}

impl From<&[u8]> for Value {
    fn from(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.into()),
            Err(_) => Self::Bytes { base64: BASE64_STANDARD.encode(bytes) },
        }
    }
}

impl Serialize for Headers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, values)| (name, values)))
    }
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;

        impl<'de> Visitor<'de> for InOrder {
            type Value = Headers;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object of headers")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Headers, A::Error> {
                let members = std::iter::from_fn(|| map.next_entry().transpose());
                members.collect::<Result<_, _>>().map(Headers)
            }
        }
        deserializer.deserialize_map(InOrder)
    }
}

/// A line that is read. Members that only output has are passed over, so that output can be sent again.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    payload: Option<String>,
    payload_base64: Option<String>,
    key: Option<String>,
    key_base64: Option<String>,
    headers: Option<Headers>,
    #[serde(rename = "producer")]
    _producer: Option<IgnoredAny>,
    #[serde(rename = "seq")]
    _seq: Option<IgnoredAny>,
    #[serde(rename = "id")]
    _id: Option<IgnoredAny>,
    #[serde(rename = "attempt", alias = "attempts")]
    _attempt: Option<IgnoredAny>,
    #[serde(rename = "reason")]
    _reason: Option<IgnoredAny>,
    #[serde(rename = "died_at")]
    _died_at: Option<IgnoredAny>,
}

pub(super) fn decode(line: &[u8]) -> Result<Decoded<'static>, String> {
    const EXAMPLE: &str = r#"write one object to a line, such as {"key":"k","payload":"text"}"#;
    let input: Input = parse(line).map_err(|reason| format!("{reason}: {EXAMPLE}"))?;
    let payload = either("payload", input.payload, input.payload_base64)?
        .ok_or_else(|| format!("it has no `payload` or `payload_base64`: {EXAMPLE}"))?;
    let mut headers = Vec::new();
    for (name, values) in input.headers.into_iter().flat_map(|headers| headers.0) {
        let values = match values {
            Values::Many(values) => values,
            Values::One(value) => vec![value],
        };
        for value in values {
            let bytes = match value {
                Value::Text(text) => text.into_bytes(),
                Value::Bytes { base64 } => from_base64("a header", &base64)?,
            };
            headers.push((name.clone(), bytes));
        }
    }
    let key = either("key", input.key, input.key_base64)?;
    Ok(Decoded { payload: payload.into(), key: key.map(Cow::from), headers })
}

/// Reads a line that holds one object. The reason for a failure is short, and safe on a terminal.
pub fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    if line.iter().take(2).any(|&byte| byte == 0) {
        return Err(super::UTF_16.into());
    }
    // Serde would take an array for the members in their order.
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object".into());
    }
    let text = str::from_utf8(line).map_err(|error| {
        format!("byte {} is not UTF-8, which JSON must be", error.valid_up_to() + 1)
    })?;
    serde_json::from_str(text).map_err(|error| {
        let whole = error.to_string();
        let reason = whole.rsplit_once(" at line ").map_or(&*whole, |(reason, _)| reason);
        let reason =
            reason.split_once(", expected one of `payload`").map_or(reason, |parts| parts.0);
        format!("{} at column {}", excerpt(reason.as_bytes()), error.column())
    })
}

/// The start of another program's text, fit for a message.
pub fn excerpt(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(500)]).replace(char::is_control, " ")
}

fn either(
    name: &str,
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Vec<u8>>, String> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(format!("it has both `{name}` and `{name}_base64`: keep one")),
        (_, Some(base64)) => from_base64(&format!("`{name}_base64`"), &base64).map(Some),
        (text, None) => Ok(text.map(String::into_bytes)),
    }
}

fn from_base64(what: &str, text: &str) -> Result<Vec<u8>, String> {
    BASE64_STANDARD_NO_PAD
        .decode(text.trim_end_matches('='))
        .map_err(|error| format!("{what} is not standard base64 ({error})"))
}
