//! Brings old records into memory on the pool, so that a reader which replays them never makes the
//! loop wait for the disk.

use std::sync::Arc;

use super::settings::Role;
use super::shared::Log;
use crate::base::pending::Pending;
use crate::base::time::coarse_wall_us;

/// Records are taken to be in memory if they are this near the head, or this young.
const WARM_LEN: u64 = 1 << 20;
const WARM_AGE_US: u64 = 500_000;
/// How much is loaded at a time.
const CHUNK_LEN: u64 = 4 << 20;

/// Whether the records at `offset` may have been dropped from the page cache.
#[inline]
pub(super) fn is_cold(log: &Log, offset: u64) -> bool {
    let index = &log.parts().index;
    let is_old = |appended_us: u64| coarse_wall_us().abs_diff(appended_us) > WARM_AGE_US;
    index.head().saturating_sub(offset) > WARM_LEN.min(index.capacity() / 4)
        && log.is_durable()
        && log.role() != Role::Source
        && index.approximate_time_us(offset).is_some_and(is_old)
}

#[derive(Default)]
pub(super) struct ReadAhead {
    /// The boundary up to which pages have been loaded.
    loaded_to: u64,
    loading: Option<Pending<Option<u64>>>,
}

impl ReadAhead {
    /// How far a reader at `offset` can read now. The loop is notified when that has grown.
    #[inline]
    pub fn limit(&mut self, log: &Arc<Log>, offset: u64) -> u64 {
        if is_cold(log, offset) { self.load_from(log, offset) } else { u64::MAX }
    }

    #[cold]
    fn load_from(&mut self, log: &Arc<Log>, offset: u64) -> u64 {
        let len = CHUNK_LEN.min(log.capacity() / 4);
        let start = self.loaded_to.max(offset);
        if self.loading.is_none() && start < log.parts().index.head().min(offset + len) {
            let load = move |log: &Log| log.parts().index.load_pages(start, len);
            self.loading = Some(log.read_in_background(load));
        }
        match self.loading.as_ref().and_then(Pending::take) {
            None => self.loaded_to,
            Some(Ok(Some(end))) => {
                self.loading = None;
                self.loaded_to = end;
                self.load_from(log, offset)
            }
            // The records are gone, or there is no thread. The reader has to find out by reading.
            Some(_) => {
                self.loading = None;
                self.loaded_to = log.parts().index.head();
                self.loaded_to
            }
        }
    }
}
