//! Names of nodes, clusters, producers, consumers and channels.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use smol_str::SmolStr;

use super::field::{Field, Malformed, take_str};

/// A checked name: cheap to clone, and safe to print on a terminal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(SmolStr);

/// Text that cannot serve as a name, or as a pattern of names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} cannot be a name: use 1 to 255 bytes of text with no control characters, \
     and `*` only in a pattern"
)]
pub struct InvalidName(String);

impl Name {
    const MAX_LEN: usize = u8::MAX as usize;

    pub fn new(text: &str) -> Result<Self, InvalidName> {
        if Self::is_valid(text) { Ok(Self(text.into())) } else { Err(InvalidName::of(text)) }
    }

    #[inline]
    pub fn is_valid(text: &str) -> bool {
        let is_plain = |byte| matches!(byte, b' '..=b'~') && byte != b'*';
        (1..=Self::MAX_LEN).contains(&text.len()) && text.bytes().all(is_plain)
            || Self::is_pattern(text) && !text.contains('*')
    }

    fn is_pattern(text: &str) -> bool {
        (1..=Self::MAX_LEN).contains(&text.len()) && !text.contains(char::is_control)
    }

    /// A name in which `*` may stand.
    pub fn pattern(text: &str) -> Result<Self, InvalidName> {
        if !Self::is_pattern(text) {
            return Err(InvalidName::of(text));
        }
        Ok(Self(text.into()))
    }
}

/// Checks the name of a node, a cluster, a producer, a consumer or a channel, before it is used.
///
/// # Errors
/// Unless it is 1 to 255 bytes long, with no control character and no `*`.
pub fn check_name(text: &str) -> Result<(), InvalidName> {
    Name::new(text).map(drop)
}

impl InvalidName {
    fn of(text: &str) -> Self {
        Self(text.chars().take(Name::MAX_LEN + 1).collect())
    }
}

impl Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    #[inline]
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&**self, f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Name {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Field for Name {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.len() as u8);
        out.extend_from_slice(self.as_bytes());
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let len = u8::take(input)?;
        Self::new(take_str(input, len.into())?).map_err(|_| Malformed)
    }
}
