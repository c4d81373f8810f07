//! The body of a group record: a count, and then each op with its key and headers.

/// Set in the length of an op within a group when a key and headers come before its payload.
pub(super) const DETAILED: u32 = 1 << 31;
/// Stands alone within a group for an op that a filter has left out.
const LEFT_OUT: [u8; 4] = (1u32 << 30).to_le_bytes();
/// The key length of an op that has no key.
pub(super) const NO_KEY: u16 = u16::MAX;

/// One op within a group.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Parts<'a> {
    pub key: Option<&'a [u8]>,
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Parts<'a> {
    /// Takes one op from the front of a group's body.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let word = u32::from_le_bytes(take_array(input)?);
        let mut parts = Self::default();
        if word & DETAILED != 0 {
            let key_len = u16::from_le_bytes(take_array(input)?);
            let headers_len = u16::from_le_bytes(take_array(input)?);
            if key_len != NO_KEY {
                parts.key = Some(input.split_off(..key_len.into())?);
            }
            parts.headers = input.split_off(..headers_len.into())?;
        }
        parts.payload = input.split_off(..(word & !DETAILED) as usize)?;
        Some(parts)
    }
}

#[inline]
fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (array, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*array)
}

/// Whether the body of a group record holds just as many well-formed ops as it says.
pub(super) fn is_whole_group(mut body: &[u8]) -> bool {
    let Some(count) = take_array(&mut body).map(u32::from_le_bytes) else { return false };
    let whole = |parts: Parts<'_>| {
        let mut headers = Headers(parts.headers);
        while !headers.0.is_empty() && headers.next().is_some() {}
        headers.0.is_empty()
    };
    (0..count).all(|_| take_left_out(&mut body) || Parts::take(&mut body).is_some_and(whole))
        && body.is_empty()
}

#[inline]
pub(super) fn take_left_out(group: &mut &[u8]) -> bool {
    group.strip_prefix(&LEFT_OUT).map(|rest| *group = rest).is_some()
}

/// Adds the body of a checked group to `out`, with only the ops for which `is_kept` says so.
pub(crate) fn put_thinned_group(
    out: &mut Vec<u8>,
    body: &[u8],
    is_kept: impl Iterator<Item = bool>,
) {
    let (count, mut rest) = body.split_at(4);
    out.extend_from_slice(count);
    for is_kept in is_kept {
        let before = rest;
        Parts::take(&mut rest);
        out.extend_from_slice(if is_kept {
            &before[..before.len() - rest.len()]
        } else {
            &LEFT_OUT
        });
    }
}

/// The names and values of an op's headers.
#[derive(Clone, Debug)]
pub struct Headers<'a>(pub(super) &'a [u8]);

#[cfg(feature = "jobs")]
impl<'a> Headers<'a> {
    pub(crate) fn new(encoded: &'a [u8]) -> Self {
        Self(encoded)
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a str, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let mut input = self.0;
        let [name_len, low, high] = take_array(&mut input)?;
        let name = str::from_utf8(input.split_off(..name_len.into())?).ok()?;
        let value = input.split_off(..u16::from_le_bytes([low, high]).into())?;
        self.0 = input;
        Some((name, value))
    }
}
