//! The consumer's end of subscriptions: choosing holders, taking batches, and reporting progress.

mod offers;
mod port;
mod route;
mod subscription;
mod table;
mod unsynced;

pub(crate) use port::{
    ConsumerKind, ConsumerPort, ConsumerProfile, Follow, MAX_PRODUCERS, TrackInput, TrackView,
    Updates, Urgency,
};
pub(crate) use route::ConsumerId;
#[cfg(test)]
pub(super) use subscription::Subscription;
pub(super) use table::Subscriber;
