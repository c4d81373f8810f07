//! The key that `--key-before` takes from the start of a line.

use std::borrow::Cow;
use std::cell::Cell;

use crate::console::say;

/// The separators that spreadsheets write. Before these, a key may be in quotes.
const OF_SPREADSHEETS: [&str; 3] = [",", ";", "\t"];

pub struct KeyBefore {
    separator: String,
    has_warned: Cell<bool>,
}

impl KeyBefore {
    pub fn new(separator: &str) -> Self {
        Self { separator: separator.into(), has_warned: Cell::new(false) }
    }

    /// A line without the separator is all key.
    pub fn key<'a>(&self, line: &'a [u8]) -> Cow<'a, [u8]> {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if OF_SPREADSHEETS.contains(&&*self.separator)
            && let Some((field, rest)) = unquote(line)
            && (rest.is_empty() || rest.starts_with(self.separator.as_bytes()))
        {
            return field.into();
        }
        let end = memchr::memmem::find(line, self.separator.as_bytes());
        if end.is_none() && !line.is_empty() && !self.has_warned.replace(true) {
            say(format_args!(
                "a line has no {:?}, so all of it is its key: check --key-before if that is not meant",
                self.separator
            ));
        }
        line[..end.unwrap_or(line.len())].into()
    }
}

/// The quoted CSV field with which `line` begins, if it does, and what follows that.
fn unquote(line: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (mut field, mut rest) = (Vec::new(), line.strip_prefix(b"\"")?);
    loop {
        let quote = memchr::memchr(b'"', rest)?;
        field.extend_from_slice(&rest[..quote]);
        rest = &rest[quote + 1..];
        let Some(after_doubled_quote) = rest.strip_prefix(b"\"") else {
            return Some((field, rest));
        };
        field.push(b'"');
        rest = after_doubled_quote;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_quoted_field_before_a_spreadsheets_separator_loses_its_quotes() {
        for (separator, line, key) in [
            (",", r#""eu","tea""#, "eu"),
            (";", r#""a;""b""";c"#, r#"a;"b""#),
            (",", r#""eu"x,tea"#, r#""eu"x"#),
            (",", r#""open,tea"#, r#""open"#),
            (":", r#""eu":1"#, r#""eu""#),
        ] {
            assert_eq!(KeyBefore::new(separator).key(line.as_bytes()), key.as_bytes());
        }
    }
}
