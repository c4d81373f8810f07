//! Measures a running queue for operators.

use std::sync::Arc;

use super::queue_shared::QueueShared;
use crate::channel::Channel;
use crate::status::queue::{QueueProbe, QueueStatus, StoreId};

/// A job that has been due for so many seconds with no worker is not merely on its way to one.
const LONG_WAIT_S: f64 = 1.0;

pub(super) struct Probe {
    pub name: String,
    pub shared: Arc<QueueShared>,
    pub channel: Channel,
    pub store: Option<StoreId>,
}

impl QueueProbe for Probe {
    fn measure(&self, problems: &mut Vec<String>) -> QueueStatus {
        let (name, workers) = (self.name.clone(), self.channel.senders().len());
        let mut store = self.shared.store.lock();
        let (tally, oldest) = (store.tally(), store.longest_wait());
        drop(store);
        let oldest = oldest.unwrap_or_else(|error| {
            problems.push(format!("queue {name:?} cannot be read: {error}"));
            None
        });
        let oldest_s = oldest.unwrap_or_default().as_secs_f64();
        if workers == 0 && oldest_s >= LONG_WAIT_S {
            problems.push(format!(
                "queue {name:?} has no worker, and jobs wait ({}): run one, such as `oncewire work`",
                tally.waiting
            ));
        }
        QueueStatus {
            name,
            waiting: tally.waiting,
            leased: tally.leased,
            completed: tally.completed,
            dead: tally.dead,
            oldest_s,
            workers,
            store: self.store,
        }
    }
}
