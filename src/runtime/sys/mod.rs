//! What the runtime needs of one operating system in particular.

mod alarm;

pub(super) use alarm::Alarm;
