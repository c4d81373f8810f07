//! Jobs that have been given up on.

use std::fmt;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redb::{Durability, ReadTransaction, ReadableTable};

use super::books::{Books, DEAD, Rules};
use super::entry::{Entry, Head};
use super::file::StoreFile;
use super::queue::Shared;
use super::store::{DAMAGED, Store};
use super::{JobError, JobId, MAX_PAYLOAD};
use crate::Fault;
use crate::dispatch::decode;

/// The most that one page of a list holds, beyond its first letter.
const PAGE_LEN: usize = 4 << 20;

/// A job that was rejected, has used up its attempts, or could not be a job at all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Its id.
    pub id: JobId,
    /// How often it was tried.
    pub attempts: u32,
    /// Why the last attempt failed.
    pub reason: String,
    /// When it died. The first release of oncewire did not record that.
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
pub struct DeadLetters(pub(super) Arc<Shared>);

impl DeadLetters {
    /// Those of a queue that is not running.
    ///
    /// # Errors
    /// If `dir` holds no queue, or that is in use or damaged.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, JobError> {
        let dir = dir.as_ref();
        if !StoreFile::exists(dir) {
            return Err(JobError::Store(format!("there is no queue in {dir:?}: check the path")));
        }
        let store = Store::in_dir(dir).map_err(JobError::Store)?;
        Ok(Self(Arc::new(Shared::new(store, Rules::DEFAULT, Waker::noop().clone()))))
    }

    /// The next few, by id: from the first, or after the last of the page before. None are left if it is empty.
    ///
    /// # Errors
    /// If the store fails.
    pub fn list(&self, after: Option<&JobId>) -> Result<Vec<DeadLetter>, JobError> {
        let start = after.map_or(Bound::Unbounded, |id| Bound::Excluded(id.key()));
        let page = self.0.store.lock().read(|tx| {
            let (table, mut page, mut len) = (tx.open_table(DEAD)?, Vec::new(), 0);
            let mut rows = table.range((start, Bound::Unbounded))?;
            while len < PAGE_LEN
                && let Some((_, row)) = rows.next().transpose()?
            {
                len += row.value().len() + 1024;
                page.push(letter(row.value())?);
            }
            Ok(page)
        });
        page.map_err(JobError::Store)
    }

    /// Has these run again, each under its id and with all its attempts. Returns how many were dead.
    ///
    /// One that is too large for a job stays.
    ///
    /// # Errors
    /// If the store fails.
    pub fn replay<'a>(&self, ids: impl IntoIterator<Item = &'a JobId>) -> Result<u64, JobError> {
        self.remove(
            ids,
            |entry| entry.payload.len() <= MAX_PAYLOAD,
            |books, head, entry| {
                let head = Head { due_us: books.open.state.clock_us, ..head };
                books.add(&head, Entry { failures: 0, ..entry })
            },
        )
    }

    /// Drops these for good. Returns how many were dead.
    ///
    /// # Errors
    /// If the store fails.
    pub fn discard<'a>(&self, ids: impl IntoIterator<Item = &'a JobId>) -> Result<u64, JobError> {
        self.remove(ids, |_| true, |_, _, _| Ok(()))
    }

    /// Removes those that `may_go`, and hands each to `then`.
    fn remove<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a JobId>,
        may_go: impl Fn(&Entry<'_>) -> bool,
        then: impl Fn(&mut Books<'_>, Head, Entry<'_>) -> Result<(), Fault>,
    ) -> Result<u64, JobError> {
        let ids = Vec::from_iter(ids);
        let mut store = self.0.store.lock();
        let removed = store.write(Durability::Immediate, |books| {
            let mut count = 0;
            for id in ids {
                let Some(bytes) = books.dead_row(id)? else { continue };
                let Row { head, entry, .. } = Row::parse(&bytes)?;
                if may_go(&entry) {
                    books.exhume(id)?;
                    then(books, head, entry)?;
                    count += 1;
                }
            }
            Ok(count)
        });
        self.0.has_changed(store);
        removed.map_err(JobError::Store)
    }
}

/// A dead letter as it is stored.
struct Row<'a> {
    head: Head,
    reason: String,
    entry: Entry<'a>,
    died_us: Option<u64>,
}

impl<'a> Row<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, Fault> {
        let ((head, reason), mut rest) = decode(bytes).ok_or(DAMAGED)?;
        let entry = Entry::take(&mut rest).ok_or(DAMAGED)?;
        Ok(Self { head, reason, entry, died_us: decode(rest).map(|(us, _)| us) })
    }
}

fn letter(row: &[u8]) -> Result<DeadLetter, Fault> {
    let Row { head, reason, entry, died_us } = Row::parse(row)?;
    Ok(DeadLetter {
        id: head.id(entry.seq),
        attempts: entry.failures,
        reason,
        died_at: died_us.and_then(|us| UNIX_EPOCH.checked_add(Duration::from_micros(us))),
        key: entry.key.map(Vec::from),
        headers: entry.headers().map(|(name, value)| (name.into(), value.into())).collect(),
        payload: entry.payload.into(),
    })
}

pub(super) fn find(tx: &ReadTransaction, id: &JobId) -> Result<Option<DeadLetter>, Fault> {
    tx.open_table(DEAD)?.get(id.key())?.map(|row| letter(row.value())).transpose()
}

impl fmt::Debug for DeadLetters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetters").finish_non_exhaustive()
    }
}
