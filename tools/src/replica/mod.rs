//! The commands for replica sets: `replica`, `members` and `handover`.

pub mod arbiter;
mod member;
mod operate;

pub use self::member::{Member, builder, check_args, run};
pub use self::operate::{hand_over, members};
