//! Turning the application's values into payloads, and back.

use std::marker::PhantomData;

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::base::fault::Fault;

/// One type of value, and its encoding as a payload.
///
/// A codec is only ever named, as in [`Producer::append_as`](crate::Producer::append_as) and
/// [`Op::decode`](crate::Op::decode). Both ends must name the same, as ops do not say what they are.
pub trait Codec {
    /// What is encoded.
    type Value: ?Sized;
    /// What is decoded, which may borrow from the payload.
    type Decoded<'a>;

    /// Adds the payload of `value` to `out`.
    ///
    /// # Errors
    /// If the value has no encoding.
    fn encode(value: &Self::Value, out: &mut Vec<u8>) -> Result<(), Fault>;

    /// Saves an append one copy, for a value that already holds the bytes which [`encode`](Self::encode) would give.
    fn as_bytes(_value: &Self::Value) -> Option<&[u8]> {
        None
    }

    /// Reads a payload, which may have come from any peer.
    ///
    /// # Errors
    /// If it is not that of any value.
    fn decode(payload: &[u8]) -> Result<Self::Decoded<'_>, Fault>;

    /// The payload of `value`, for a call that takes bytes, such as a job's or a reply's.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    fn to_vec(value: &Self::Value) -> Result<Vec<u8>, Fault> {
        let mut out = Vec::new();
        Self::encode(value, &mut out).map(|()| out)
    }
}

/// A [`zerocopy`] type, whose bytes are its payload. It is checked and read where it arrived, with no copy.
///
/// A payload may lie at any address, so `T` must be [`Unaligned`]. Make its numbers of
/// [`zerocopy::little_endian`]'s types, which also mean the same on every machine.
#[derive(Debug)]
pub struct InPlace<T: ?Sized>(PhantomData<T>);

impl<T> Codec for InPlace<T>
where
    T: TryFromBytes + IntoBytes + KnownLayout + Immutable + Unaligned + ?Sized + 'static,
{
    type Value = T;
    type Decoded<'a> = &'a T;

    #[inline]
    fn encode(value: &T, out: &mut Vec<u8>) -> Result<(), Fault> {
        out.extend_from_slice(value.as_bytes());
        Ok(())
    }

    #[inline]
    fn as_bytes(value: &T) -> Option<&[u8]> {
        Some(value.as_bytes())
    }

    #[inline]
    fn decode(payload: &[u8]) -> Result<&T, Fault> {
        T::try_ref_from_bytes(payload).map_err(|_| {
            let (len, name) = (payload.len(), std::any::type_name::<T>());
            format!("a payload of {len} bytes is no valid {name}: use the producer's type").into()
        })
    }
}

/// A serde type as JSON, which other languages and `oncewire recv` can read too. It needs the feature `json`.
#[cfg(feature = "json")]
#[derive(Debug)]
pub struct Json<T>(PhantomData<T>);

#[cfg(feature = "json")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Codec for Json<T> {
    type Value = T;
    type Decoded<'a> = T;

    fn encode(value: &T, out: &mut Vec<u8>) -> Result<(), Fault> {
        Ok(serde_json::to_writer(out, value)?)
    }

    fn decode(payload: &[u8]) -> Result<T, Fault> {
        Ok(serde_json::from_slice(payload)?)
    }
}
