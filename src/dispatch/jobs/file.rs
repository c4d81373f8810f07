//! The files of a queue's store, and the check that no synced commit is missing from them.
//!
//! After a crash, redb assumes that a last commit with bad checksums was torn, and silently rolls back
//! to the one before. If the commit had been synced and was damaged later, that would lose data. So
//! each synced commit is also recorded in a second file, and a store that opens at an earlier commit
//! is reported as damaged.
//!
//! redb repairs a file while opening it. The check therefore runs on a copy-on-write view, which
//! leaves a damaged file as it was found.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use redb::{Builder, Database, StorageBackend};

use super::copy_on_write::CopyOnWrite;
use super::storage::Storage;
use super::store_state::StoreState;
use crate::Fault;
use crate::base::fault::guarded;
use crate::base::file::ExpectedFile;
use crate::wire::{fields, seal, unknown_version, unseal};

/// The format version. It is part of the file's name, because redb cannot open a file without
/// writing to it, and a store of a later version must be left untouched.
const VERSION: u32 = 1;
const LAST_COMMIT_FILE: &str = "queue.last-commit";
const CACHE_BYTES: usize = 8 << 20;

/// Identifies a commit. The queue's clock never goes back, so it orders the commits of one store.
#[derive(Clone, Copy)]
struct CommitId {
    store_id: u64,
    clock_us: u64,
}

fields!(CommitId { store_id, clock_us });

pub(super) struct StoreFile {
    dir: PathBuf,
    locked_dir: File,
    /// The last commit that is known to have been synced.
    last_synced: Option<CommitId>,
    open: Option<OpenFiles>,
}

struct OpenFiles {
    store: ExpectedFile,
    last_commit: File,
}

impl StoreFile {
    /// Locks `dir`, and creates it first if it is missing.
    pub fn claim(dir: &Path) -> Result<Self, Fault> {
        let locked_dir = crate::base::dir::claim(dir)?;
        refuse_later_version(dir)?;
        Ok(Self {
            dir: std::path::absolute(dir)?,
            locked_dir,
            last_synced: read_last_commit(dir),
            open: None,
        })
    }

    pub fn exists(dir: &Path) -> bool {
        highest_version(dir).is_some()
    }

    /// Checks a store that is not in use for damage, without changing it.
    pub fn verify(dir: &Path) -> Result<(), Fault> {
        if !dir.exists() {
            return Ok(());
        }
        let claimed = Self::claim(dir)?;
        check_store(dir, claimed.last_synced)
    }
}

impl Storage for StoreFile {
    fn open(&mut self) -> Result<Database, Fault> {
        let path = store_path(&self.dir);
        check_store(&self.dir, self.last_synced)?;
        if !path.try_exists()? {
            // Create and then rename, so that a crash leaves either no file or a complete one.
            let new = path.with_extension("new");
            File::create(&new)?;
            builder().create(&new)?.close()?;
            fs::rename(new, &path)?;
            self.locked_dir.sync_all()?;
        }
        let database = builder().open(&path)?;
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        self.open = Some(OpenFiles {
            store: ExpectedFile::new(&File::open(&path)?, &path)?,
            last_commit: options.open(self.dir.join(LAST_COMMIT_FILE))?,
        });
        Ok(database)
    }

    /// The record is not synced. After a power loss it may name an older commit, which weakens the
    /// check but cannot cause a false alarm.
    fn record_commit(&mut self, store_id: u64, clock_us: u64) -> Result<(), Fault> {
        let open = self.open.as_ref().expect("a commit follows an opening");
        open.store.check(1)?;
        let commit = CommitId { store_id, clock_us };
        self.last_synced = Some(commit);
        let mut bytes = Vec::new();
        seal(&commit, &mut bytes);
        Ok(open.last_commit.write_all_at(&bytes, 0)?)
    }
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

fn store_path(dir: &Path) -> PathBuf {
    dir.join(format!("queue.{VERSION}.redb"))
}

/// The highest format version among the store files in `dir`.
fn highest_version(dir: &Path) -> Option<u32> {
    let version = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix("queue.")?.strip_suffix(".redb")?.parse().ok()
    };
    fs::read_dir(dir).ok()?.flatten().filter_map(version).max()
}

fn refuse_later_version(dir: &Path) -> Result<(), Fault> {
    match highest_version(dir) {
        None | Some(VERSION) => Ok(()),
        Some(version) => Err(format!("it {}", unknown_version(version, VERSION)).into()),
    }
}

fn read_last_commit(dir: &Path) -> Option<CommitId> {
    let mut bytes = Vec::new();
    File::open(dir.join(LAST_COMMIT_FILE)).ok()?.take(64).read_to_end(&mut bytes).ok()?;
    unseal(&mut &bytes[..]).ok()
}

/// Fails unless the store is intact and includes the commit `last`.
fn check_store(dir: &Path, last: Option<CommitId>) -> Result<(), Fault> {
    let path = store_path(dir);
    let state = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        file => {
            let view = CopyOnWrite::new(file?)?;
            guarded(|| read_state(view)).map_err(|fault| {
                format!(
                    "{path:?} is damaged: {fault}. Restore the directory, or choose an empty one"
                )
            })?
        }
    };
    let includes = |last: CommitId| {
        state
            .as_ref()
            .is_some_and(|state| state.id == last.store_id && state.clock_us >= last.clock_us)
    };
    if last.is_none_or(includes) {
        return Ok(());
    }
    Err(format!(
        "{path:?} is damaged, missing or an older copy: it lacks jobs or outcomes that were synced. Restore \
         the directory; or move it away, which keeps what is left, and start an empty queue"
    )
    .into())
}

/// Checks every page, and reads the state from the commit that redb would recover to.
fn read_state(view: CopyOnWrite) -> Result<Option<StoreState>, Fault> {
    if view.len()? == 0 {
        return Err("it is empty".into());
    }
    StoreState::read(&builder().set_check_integrity_on_open(true).create_with_backend(view)?)
}
