//! C's arguments as Rust's, and the guard that every call runs within.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use crate::status::{Failure, Status};

/// As a timeout, it never runs out.
pub const ONCEWIRE_FOREVER: i64 = -1;

pub type Outcome<T = ()> = Result<T, Failure>;

/// Bytes that belong to somebody else. `data` may be NULL if `len` is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Bytes {
    pub data: *const u8,
    pub len: usize,
}

impl Bytes {
    pub fn of(bytes: Option<&[u8]>) -> Self {
        let data = bytes.map_or(std::ptr::null(), <[u8]>::as_ptr);
        Self { data, len: bytes.map_or(0, <[u8]>::len) }
    }
}

/// Runs the body of a call, and turns its failure or its panic into a status.
#[inline]
pub fn guard(body: impl FnOnce() -> Outcome) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or(panic.downcast_ref().copied()).unwrap_or("no message");
        Err(Failure::new(Status::OncewirePanicked, format_args!("oncewire has a bug: {text}")))
    });
    outcome.map_or_else(Failure::report, |()| Status::OncewireOk)
}

/// Drops a handle, which may be null.
pub fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

pub fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| Failure::invalid(format_args!("`{name}` may not be NULL")))
}

/// The place for a new handle. It holds null unless the call succeeds.
pub fn output<'a, T>(
    place: Option<&'a mut MaybeUninit<Option<Box<T>>>>,
    name: &str,
) -> Outcome<&'a mut Option<Box<T>>> {
    required(place, name).map(|place| place.write(None))
}

/// Stores a result that the caller need not ask for.
pub fn store<T>(place: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

pub fn timeout(milliseconds: i64) -> Duration {
    milliseconds.try_into().map_or(Duration::MAX, Duration::from_millis)
}

/// # Safety
/// Unless it is null, `pointer` is to bytes that end with a NUL, and stay unchanged for `'a`.
pub unsafe fn path<'a>(pointer: *const c_char) -> Option<&'a Path> {
    // SAFETY: It is not null, and the caller vouches for the rest.
    (!pointer.is_null())
        .then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes()).as_ref())
}

/// # Safety
/// As for [`path`].
pub unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Outcome<Option<&'a str>> {
    let not_text = || Failure::invalid(format_args!("`{name}` is not UTF-8: convert it"));
    // SAFETY: The caller vouches for it.
    unsafe { path(pointer) }.map(|bytes| bytes.to_str().ok_or_else(not_text)).transpose()
}

/// # Safety
/// As for [`path`].
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: The caller vouches for it.
    required(unsafe { optional_text(pointer, name) }?, name)
}

/// # Safety
/// Unless it is null, `data` is to `len` bytes that stay unchanged for `'a`.
#[inline]
pub unsafe fn bytes<'a>(data: *const c_void, len: usize, name: &str) -> Outcome<&'a [u8]> {
    if len == 0 {
        return Ok(&[]);
    }
    required((!data.is_null()).then_some(()), name)?;
    if isize::try_from(len).is_err() {
        return Err(Failure::invalid(format_args!("`{name}` cannot have {len} bytes")));
    }
    // SAFETY: It is not null, its length is possible, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(data.cast(), len) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::oncewire_last_error;

    #[test]
    fn a_panic_becomes_a_code_with_its_message() {
        assert_eq!(guard(|| panic!("two\0{}", "teas")), Status::OncewirePanicked);
        // SAFETY: No other call fails on this thread meanwhile.
        let message = unsafe { CStr::from_ptr(oncewire_last_error()) };
        assert_eq!(message, c"oncewire has a bug: two teas");
    }
}
