//! All that differs between operating systems. Each has a module with the same items.
//!
//! Syncs are not among them: on macOS, the standard library's already use `F_FULLFSYNC`.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;

#[cfg(target_os = "linux")]
pub(crate) use self::linux::{alarm, clock, fence, file, memory, socket};
#[cfg(target_os = "macos")]
pub(crate) use self::macos::{alarm, clock, fence, file, memory, socket};
