//! An op's headers in the tables: as JSON in the outbox and the inbox, and packed elsewhere.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{BufMut, Bytes};
use oncewire::Op;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

/// The most that an op's headers may take when packed.
const MAX_LEN: usize = 32 << 10;

/// Appends a header as a record holds it. The caller has checked the lengths.
pub(crate) fn pack(packed: &mut Vec<u8>, name: &str, value: &[u8]) {
    packed.put_u8(name.len() as u8);
    packed.put_u16_le(value.len() as u16);
    packed.put_slice(name.as_bytes());
    packed.put_slice(value);
}

/// Returns `None` if they are damaged.
pub(crate) fn unpack(mut packed: &[u8]) -> Option<Vec<(&str, &[u8])>> {
    let mut headers = Vec::new();
    while let Some((&[name_len, low, high], mut rest)) = packed.split_first_chunk() {
        let name = str::from_utf8(rest.split_off(..usize::from(name_len))?).ok()?;
        headers.push((name, rest.split_off(..usize::from(u16::from_le_bytes([low, high])))?));
        packed = rest;
    }
    packed.is_empty().then_some(headers)
}

/// Packs the headers of a row of the outbox, with those that a job queue reads in front.
///
/// A value that is not a string is sent as its JSON, and a null is left out.
pub(crate) fn of_outbox_row(
    object: Option<&[u8]>,
    priority: i64,
    delay_ms: i64,
) -> Result<Vec<u8>, String> {
    let mut packed = Vec::new();
    for (name, number) in [("job-priority", priority), ("job-delay-ms", delay_ms)] {
        if number != 0 {
            pack(&mut packed, name, number.to_string().as_bytes());
        }
    }
    let Some(object) = object else { return Ok(packed) };
    // SQLite's JSON may hold what is not Unicode. That is replaced, as an error would stop the producer.
    let object = String::from_utf8_lossy(object);
    let members: BTreeMap<Bytes, Option<&RawValue>> =
        serde_json::from_str(&object).map_err(|error| error.to_string())?;
    for (name, value) in members {
        let Some(value) = value.map(RawValue::get) else { continue };
        let value = serde_json::from_str(value).unwrap_or_else(|_| value.to_owned());
        let name = String::from_utf8_lossy(&name);
        let name = &name[..name.floor_char_boundary(u8::MAX.into())];
        if packed.len() + 3 + name.len() + value.len() > MAX_LEN {
            return Err("they are too long".into());
        }
        pack(&mut packed, name, value.as_bytes());
    }
    Ok(packed)
}

/// An op's headers for the inbox, if it has any: an object with text for each name, or a list if
/// the name is repeated. Bytes that are not text become `{"base64": …}`.
pub fn to_json(op: &Op<'_>) -> Option<String> {
    let mut object = Map::new();
    for (name, bytes) in op.headers() {
        // PostgreSQL's JSON cannot hold a NUL.
        let value = match str::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => json!(text),
            _ => json!({ "base64": BASE64_STANDARD.encode(bytes) }),
        };
        match object.entry(name.replace('\0', "\u{fffd}")).or_insert(Value::Null) {
            slot @ Value::Null => *slot = value,
            Value::Array(values) => values.push(value),
            first => *first = json!([first.take(), value]),
        }
    }
    (!object.is_empty()).then(|| Value::Object(object).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_that_sqlite_accepts_and_that_is_not_unicode_still_gives_headers() {
        let packed = of_outbox_row(Some(b"{\"a\\ud800\": \"\xff\"}"), 0, 0).unwrap();
        let headers = unpack(&packed).unwrap();
        assert_eq!(headers, [("a\u{fffd}\u{fffd}\u{fffd}", "\u{fffd}".as_bytes())]);
    }
}
