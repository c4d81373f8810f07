//! Ops on their way into a record.

use super::group::{DETAILED, NO_KEY};

/// An op that is yet to be appended: a payload, with an optional key and optional headers.
///
/// A reference to any bytes or string converts into a draft that has only a payload.
///
/// ```
/// use oncewire::Draft;
///
/// let op = Draft::new("two teas").key("table-4").headers(&[("waiter", b"7")]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    pub(crate) payload: &'a [u8],
    key: Option<&'a [u8]>,
    headers: &'a [(&'a str, &'a [u8])],
}

/// A part of an op that is longer than it may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Oversize {
    pub part: &'static str,
    pub len: usize,
    pub limit: usize,
}

impl Oversize {
    #[inline]
    pub fn check(part: &'static str, len: usize, limit: usize) -> Result<usize, Self> {
        if len <= limit { Ok(len) } else { Err(Self { part, len, limit }) }
    }
}

impl<'a> Draft<'a> {
    const MAX_KEY: usize = 32 << 10;
    const MAX_HEADERS: usize = 32 << 10;

    /// An op with this payload.
    #[inline]
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { payload: payload.as_ref(), key: None, headers: &[] }
    }

    /// Sets the key, of up to 32 KiB. An empty key is not the same as none.
    #[must_use]
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sets the headers, as names and values.
    ///
    /// A name has up to 255 bytes. Together they may take 32 KiB, counting 3 more bytes for each.
    #[must_use]
    pub fn headers(self, headers: &'a [(&'a str, &'a [u8])]) -> Self {
        Self { headers, ..self }
    }

    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.key.is_none() && self.headers.is_empty()
    }

    fn headers_len(&self) -> Result<usize, Oversize> {
        let mut len = 0;
        for (name, value) in self.headers {
            len += 3 + Oversize::check("header name", name.len(), u8::MAX.into())? + value.len();
        }
        Oversize::check("set of headers", len, Self::MAX_HEADERS)
    }

    /// The bytes that this op takes in a group.
    #[inline]
    fn encoded_len(&self) -> Result<usize, Oversize> {
        if self.is_plain() {
            return Ok(4 + self.payload.len());
        }
        let key_len = Oversize::check("key", self.key.map_or(0, <[u8]>::len), Self::MAX_KEY)?;
        Ok(8 + key_len + self.headers_len()? + self.payload.len())
    }

    #[inline]
    fn encode(&self, out: &mut &mut [u8]) -> Option<()> {
        let len = self.payload.len() as u32;
        if self.is_plain() {
            put(out, &len.to_le_bytes())?;
        } else {
            put(out, &(len | DETAILED).to_le_bytes())?;
            self.encode_details(out)?;
        }
        put(out, self.payload)
    }

    fn encode_details(&self, out: &mut &mut [u8]) -> Option<()> {
        put(out, &self.key.map_or(NO_KEY, |key| key.len() as u16).to_le_bytes())?;
        put(out, &(self.headers_len().ok()? as u16).to_le_bytes())?;
        put(out, self.key.unwrap_or_default())?;
        for (name, value) in self.headers {
            put(out, &[name.len() as u8])?;
            put(out, &(value.len() as u16).to_le_bytes())?;
            put(out, name.as_bytes())?;
            put(out, value)?;
        }
        Some(())
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Draft<'a> {
    #[inline]
    fn from(payload: &'a T) -> Self {
        Self::new(payload)
    }
}

#[inline]
fn put(out: &mut &mut [u8], bytes: &[u8]) -> Option<()> {
    out.split_off_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(())
}

/// The length of the body of a group record, which may not exceed `limit`.
#[inline]
pub(crate) fn group_len<'a>(
    mut ops: impl Iterator<Item = Draft<'a>>,
    limit: usize,
) -> Result<usize, Oversize> {
    ops.try_fold(4, |len, op| Oversize::check("record", len + op.encoded_len()?, limit))
}

/// The body of a group record, put together one op at a time.
#[derive(Debug, Default)]
pub(crate) struct GroupBody {
    ops: Vec<u8>,
    count: u32,
}

impl GroupBody {
    pub fn push(&mut self, op: Draft<'_>, limit: usize) -> Result<(), Oversize> {
        let (start, len) = (self.ops.len(), op.encoded_len()?);
        Oversize::check("record", self.encoded_len() + len, limit)?;
        self.ops.resize(start + len, 0);
        op.encode(&mut &mut self.ops[start..]).expect("it has just been measured");
        self.count += 1;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn clear(&mut self) {
        self.ops.clear();
        self.count = 0;
    }

    pub fn encoded_len(&self) -> usize {
        4 + self.ops.len()
    }

    /// `body` must have that length. Returns it, and the count of ops.
    pub fn write(&self, body: &mut [u8]) -> (usize, u32) {
        body[..4].copy_from_slice(&self.count.to_le_bytes());
        body[4..].copy_from_slice(&self.ops);
        (body.len(), self.count)
    }
}

/// Writes the body of a group record. Returns its length and its count of ops, if it fits.
#[inline]
pub(crate) fn encode_group<'a>(
    ops: impl Iterator<Item = Draft<'a>>,
    body: &mut [u8],
) -> Option<(usize, u32)> {
    let capacity = body.len();
    let (prefix, mut out) = body.split_first_chunk_mut()?;
    let mut count = 0u32;
    for op in ops {
        op.encode(&mut out)?;
        count += 1;
    }
    *prefix = count.to_le_bytes();
    Some((capacity - out.len(), count))
}
