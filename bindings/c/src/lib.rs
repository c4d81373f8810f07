//! oncewire as a C library. `include/oncewire.h` is generated from this, comments included.
//!
//! # Why it is sound
//!
//! - A handle or an output is an `Option` of a reference or a `Box`, which has the layout of a pointer that
//!   may be null. C must give a live one, and keep to the header's rules on threads.
//! - Only [`boundary`] turns other pointers into references, which last no longer than the call.
//! - Every call runs within [`boundary::guard`], so no panic reaches C.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod boundary;
mod consumer;
mod driver;
mod node;
mod producer;
mod status;

pub use boundary::ONCEWIRE_FOREVER;
