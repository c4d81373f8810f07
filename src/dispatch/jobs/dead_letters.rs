//! Listing, replaying and discarding the jobs that a queue has given up on.

use std::fmt;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redb::{Durability, ReadTransaction, ReadableTable};

use super::entry::{ChunkHeader, Entry, MAX_PAYLOAD};
use super::error::JobError;
use super::file::StoreFile;
use super::id::JobId;
use super::queue_shared::QueueShared;
use super::settings::QueueSettings;
use super::store::Store;
use super::tables::{DAMAGED, DEAD};
use super::transaction::Transaction;
use crate::Fault;
use crate::dispatch::codec::decode;

/// A page of [`DeadLetters::list`] ends with the letter that takes it to this size.
const PAGE_BYTES: usize = 4 << 20;
/// Added to each letter's size, so that the limit also bounds the number of letters on a page.
const LETTER_OVERHEAD_BYTES: usize = 1024;

/// A job that was rejected, or has used up its attempts, or an op that was not a valid job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The job's id.
    pub id: JobId,
    /// How many attempts were made.
    pub attempts: u32,
    /// Why the last attempt failed.
    pub reason: String,
    /// When it became a dead letter. `None` if it was stored by the first release of oncewire.
    pub died_at: Option<SystemTime>,
    /// Its key, if it has one.
    pub key: Option<Vec<u8>>,
    /// Its headers, as names and values.
    pub headers: Vec<(String, Vec<u8>)>,
    /// The application's bytes.
    pub payload: Vec<u8>,
}

/// A queue's dead letters, from [`Queue::dead_letters`](super::Queue::dead_letters). They stay until
/// they are replayed or discarded.
pub struct DeadLetters(Arc<QueueShared>);

impl DeadLetters {
    pub(super) fn new(shared: Arc<QueueShared>) -> Self {
        Self(shared)
    }

    /// Opens the dead letters of a queue that is not running.
    ///
    /// # Errors
    /// If `dir` holds no queue, or the queue is in use or damaged.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, JobError> {
        let dir = dir.as_ref();
        if !StoreFile::exists(dir) {
            return Err(JobError::Store(format!("there is no queue in {dir:?}: check the path")));
        }
        let store = Store::in_dir(dir).map_err(JobError::Store)?;
        let shared = QueueShared::new(store, QueueSettings::default(), Waker::noop().clone(), None);
        Ok(Self::new(Arc::new(shared)))
    }

    /// Returns one page of dead letters, ordered by id. Pass `None` for the first page, and the last id
    /// of a page for the next. An empty page means that there are no more.
    ///
    /// # Errors
    /// If the store fails.
    pub fn list(&self, after: Option<&JobId>) -> Result<Vec<DeadLetter>, JobError> {
        let start = after.map_or(Bound::Unbounded, |id| Bound::Excluded(id.key()));
        let page = self.0.store.lock().read(|tx| {
            let table = tx.open_table(DEAD)?;
            let mut page = Vec::new();
            let mut page_bytes = 0;
            let mut rows = table.range((start, Bound::Unbounded))?;
            while page_bytes < PAGE_BYTES
                && let Some((_, row)) = rows.next().transpose()?
            {
                page_bytes += row.value().len() + LETTER_OVERHEAD_BYTES;
                page.push(decode_dead_letter(row.value())?);
            }
            Ok(page)
        });
        page.map_err(JobError::Store)
    }

    /// Requeues these dead letters. Each keeps its id, and its count of attempts starts again. Returns
    /// how many were requeued.
    ///
    /// A dead letter that is too large to be a job stays where it is.
    ///
    /// # Errors
    /// If the store fails.
    pub fn replay<'a>(&self, ids: impl IntoIterator<Item = &'a JobId>) -> Result<u64, JobError> {
        self.remove(
            ids,
            |entry| entry.payload.len() <= MAX_PAYLOAD,
            |tx, header, entry| {
                let header = ChunkHeader { due_us: tx.due_after(Duration::ZERO), ..header };
                tx.enqueue(&header, Entry { failures: 0, ..entry })
            },
        )
    }

    /// Deletes these dead letters permanently. Returns how many existed.
    ///
    /// # Errors
    /// If the store fails.
    pub fn discard<'a>(&self, ids: impl IntoIterator<Item = &'a JobId>) -> Result<u64, JobError> {
        self.remove(ids, |_| true, |_, _, _| Ok(()))
    }

    /// In one synced transaction, removes each dead letter for which `should_remove` returns `true`,
    /// and passes it to `on_removed`. Returns how many were removed.
    fn remove<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a JobId>,
        should_remove: impl Fn(&Entry<'_>) -> bool,
        on_removed: impl Fn(&mut Transaction<'_>, ChunkHeader, Entry<'_>) -> Result<(), Fault>,
    ) -> Result<u64, JobError> {
        let ids = Vec::from_iter(ids);
        let mut store = self.0.store.lock();
        let removed = store.write(Durability::Immediate, |tx| {
            let mut count = 0;
            for id in ids {
                let Some(bytes) = tx.dead_letter_row(id)? else { continue };
                let DeadLetterRow { header, entry, .. } = DeadLetterRow::parse(&bytes)?;
                if should_remove(&entry) {
                    tx.remove_dead_letter(id)?;
                    on_removed(tx, header, entry)?;
                    count += 1;
                }
            }
            Ok(count)
        });
        self.0.after_commit(store);
        removed.map_err(JobError::Store)
    }
}

/// A dead letter as it is stored.
struct DeadLetterRow<'a> {
    header: ChunkHeader,
    reason: String,
    entry: Entry<'a>,
    died_us: Option<u64>,
}

impl<'a> DeadLetterRow<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, Fault> {
        let ((header, reason), mut rest) = decode(bytes).ok_or(DAMAGED)?;
        let entry = Entry::take(&mut rest).ok_or(DAMAGED)?;
        Ok(Self { header, reason, entry, died_us: decode(rest).map(|(us, _)| us) })
    }
}

fn decode_dead_letter(row: &[u8]) -> Result<DeadLetter, Fault> {
    let DeadLetterRow { header, reason, entry, died_us } = DeadLetterRow::parse(row)?;
    Ok(DeadLetter {
        id: header.job_id(entry.seq),
        attempts: entry.failures,
        reason,
        died_at: died_us.and_then(|us| UNIX_EPOCH.checked_add(Duration::from_micros(us))),
        key: entry.key.map(Vec::from),
        headers: entry.headers().map(|(name, value)| (name.into(), value.into())).collect(),
        payload: entry.payload.into(),
    })
}

pub(super) fn find_dead_letter(
    tx: &ReadTransaction,
    id: &JobId,
) -> Result<Option<DeadLetter>, Fault> {
    tx.open_table(DEAD)?.get(id.key())?.map(|row| decode_dead_letter(row.value())).transpose()
}

impl fmt::Debug for DeadLetters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetters").finish_non_exhaustive()
    }
}
