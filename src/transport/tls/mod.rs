//! Mutual TLS, as a socket that wraps another.

mod certificate;
mod config;
mod socket;
mod verifier;

pub use config::{Tls, Trust};
