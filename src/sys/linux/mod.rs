//! Linux, on which every guarantee is tested.

pub(crate) mod alarm;
pub(crate) mod clock;
pub(crate) mod fence;
pub(crate) mod file;
pub(crate) mod memory;
pub(crate) mod socket;
