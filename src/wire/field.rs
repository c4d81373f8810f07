//! The encoding of variable-length structures: fields in order, with no padding.

use std::collections::BTreeSet;

use bytes::Buf;

/// Bytes that do not have the layout they claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

/// A value with one encoding.
pub(crate) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Decodes a value from the front of `input`, and leaves the rest there.
    fn take(input: &mut &[u8]) -> Result<Self, Malformed>;
}

macro_rules! integers {
    ($($int:ty => $get:ident),*) => {$(
        impl Field for $int {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            #[inline]
            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                input.$get().map_err(|_| Malformed)
            }
        }
    )*};
}
integers!(u8 => try_get_u8, u16 => try_get_u16_le, u32 => try_get_u32_le, u64 => try_get_u64_le);

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        u8::from(*self).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        u8::take(input).map(|byte| byte != 0)
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

impl<T: Field> Field for Box<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (**self).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        T::take(input).map(Self::new)
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    /// The count reserves nothing, so a false one costs no more than the input is long.
    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        (0..u32::take(input)?).map(|_| T::take(input)).collect()
    }
}

impl<T: Field + Ord> Field for BTreeSet<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Vec::take(input).map(Self::from_iter)
    }
}

/// Text for people. It is cut to length when sent, and made printable when it arrives.
impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        const MAX_LEN: usize = 1024;
        let text = &self[..self.floor_char_boundary(MAX_LEN)];
        (text.len() as u16).put(out);
        out.extend_from_slice(text.as_bytes());
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let len = u16::take(input)?;
        Ok(take_str(input, len.into())?.replace(char::is_control, " "))
    }
}

/// Takes `len` bytes of UTF-8.
pub(super) fn take_str<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a str, Malformed> {
    str::from_utf8(input.split_off(..len).ok_or(Malformed)?).map_err(|_| Malformed)
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Takes a field that an earlier release does not write.
pub(crate) fn take_added<T: Field + Default>(input: &mut &[u8]) -> Result<T, Malformed> {
    if input.is_empty() { Ok(T::default()) } else { T::take(input) }
}

/// Encodes a struct as the listed fields.
///
/// Those after `added` came with a later release than the format, and suit only a struct that ends its
/// message or seal. They have their defaults if the input ends before them, and are left out if all do.
macro_rules! fields {
    ($name:ident { $($field:tt),* $(,)? } $(added { $($added:ident),* })?) => {
        impl $crate::wire::Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::wire::Field::put(&self.$field, out);)*
                $(if $(!$crate::wire::is_default(&self.$added))||* {
                    $($crate::wire::Field::put(&self.$added, out);)*
                })?
            }

            fn take(input: &mut &[u8]) -> Result<Self, $crate::wire::Malformed> {
                Ok(Self {
                    $($field: $crate::wire::Field::take(input)?,)*
                    $($($added: $crate::wire::take_added(input)?,)*)?
                })
            }
        }
    };
}
pub(crate) use fields;

/// Encodes an enum as a tag byte, then the fields of that variant.
macro_rules! tagged {
    ($name:ident { $($tag:literal => $variant:ident { $($field:ident),* }),* $(,)? }) => {
        impl $crate::wire::Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$variant { $($field),* } => {
                        out.push($tag);
                        $($crate::wire::Field::put($field, out);)*
                    }
                )*}
            }

            fn take(input: &mut &[u8]) -> Result<Self, $crate::wire::Malformed> {
                match <u8 as $crate::wire::Field>::take(input)? {
                    $($tag => Ok(Self::$variant { $($field: $crate::wire::Field::take(input)?),* }),)*
                    _ => Err($crate::wire::Malformed),
                }
            }
        }
    };
}
pub(crate) use tagged;

/// Appends a value for storage: its length, its checksum, then its fields.
pub(crate) fn seal(value: &impl Field, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; 8]);
    value.put(out);
    let (prefix, body) = out[start..].split_at_mut(8);
    prefix[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    prefix[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
}

/// Takes what [`seal`] wrote, if all of it is intact.
pub(crate) fn unseal<T: Field>(input: &mut &[u8]) -> Result<T, Malformed> {
    let (len, check) = <(u32, u32)>::take(input)?;
    let mut body = input.split_off(..len as usize).ok_or(Malformed)?;
    if crc32fast::hash(body) != check {
        return Err(Malformed);
    }
    T::take(&mut body)
}

/// How every stored format is refused when a later release has written it.
pub(crate) fn unknown_version(found: impl Into<u32>, known: impl Into<u32>) -> String {
    let (found, known) = (found.into(), known.into());
    format!("has format version {found}, and this oncewire reads version {known}: upgrade it")
}
