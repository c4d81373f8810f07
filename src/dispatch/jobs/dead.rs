//! Jobs that have been given up on.

use std::fmt;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;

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
        self.remove(ids, |books, row| {
            let (head, reason, entry) = parse(row)?;
            if entry.payload.len() > MAX_PAYLOAD {
                return books.bury(&head, entry, &reason).map(|()| false);
            }
            books
                .add(
                    &Head { due_us: books.open.state.clock_us, ..head },
                    Entry { failures: 0, ..entry },
                )
                .map(|()| true)
        })
    }

    /// Drops these for good. Returns how many were dead.
    ///
    /// # Errors
    /// If the store fails.
    pub fn discard<'a>(&self, ids: impl IntoIterator<Item = &'a JobId>) -> Result<u64, JobError> {
        self.remove(ids, |_, _| Ok(true))
    }

    fn remove<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a JobId>,
        then: impl Fn(&mut Books<'_>, &[u8]) -> Result<bool, Fault>,
    ) -> Result<u64, JobError> {
        let ids = Vec::from_iter(ids);
        let mut store = self.0.store.lock();
        let removed = store.write(Durability::Immediate, |books| {
            ids.iter().try_fold(0, |count, id| {
                let row = books.exhume(id)?;
                Ok(count + u64::from(row.map_or(Ok(false), |row| then(books, &row))?))
            })
        });
        self.0.has_changed(store);
        removed.map_err(JobError::Store)
    }
}

fn parse(row: &[u8]) -> Result<(Head, String, Entry<'_>), Fault> {
    let ((head, reason), mut rest) = decode(row).ok_or(DAMAGED)?;
    Ok((head, reason, Entry::take(&mut rest).ok_or(DAMAGED)?))
}

fn letter(row: &[u8]) -> Result<DeadLetter, Fault> {
    let (head, reason, entry) = parse(row)?;
    Ok(DeadLetter {
        id: head.id(entry.seq),
        attempts: entry.failures,
        reason,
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
