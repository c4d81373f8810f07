//! The file of a queue's store, and the checks that it has everything that was committed to it.
//!
//! After a kill, redb takes a last commit that fails its checksums for a torn one, and goes back to the
//! commit before. So each synced commit is also noted in a second file, and a store that opens behind
//! that note is damaged. redb repairs a file as it opens it, so it is first tried on a copy-on-write view.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use redb::{Builder, Database, StorageBackend};

use super::copy_on_write::CopyOnWrite;
use super::store::{State, Storage};
use crate::Fault;
use crate::base::fault::guarded;
use crate::base::file::ExpectedFile;
use crate::wire::{fields, seal, unknown_version, unseal};

/// It is in the name of the file, since redb cannot open one without writing to it.
const VERSION: u32 = 1;
const LAST_COMMIT: &str = "queue.last-commit";
const CACHE_LEN: usize = 8 << 20;

/// Names a commit: the store's id, and its clock, which only rises.
#[derive(Clone, Copy)]
struct Commit {
    store: u64,
    clock_us: u64,
}

fields!(Commit { store, clock_us });

pub(super) struct StoreFile {
    dir: PathBuf,
    locked_dir: File,
    /// The last synced commit that is known of.
    last: Option<Commit>,
    open: Option<OpenFiles>,
}

struct OpenFiles {
    store: ExpectedFile,
    last_commit: File,
}

impl StoreFile {
    /// Locks `dir`, after making it if it is missing.
    pub fn claim(dir: &Path) -> Result<Self, Fault> {
        let locked_dir = crate::base::dir::claim(dir)?;
        refuse_later_version(dir)?;
        Ok(Self { dir: std::path::absolute(dir)?, locked_dir, last: read_note(dir), open: None })
    }

    pub fn exists(dir: &Path) -> bool {
        version_in(dir).is_some()
    }

    /// Finds any damage to a store that is not in use, and changes nothing.
    pub fn verify(dir: &Path) -> Result<(), Fault> {
        if !dir.exists() {
            return Ok(());
        }
        let claimed = Self::claim(dir)?;
        check(dir, claimed.last)
    }
}

impl Storage for StoreFile {
    fn open(&mut self) -> Result<Database, Fault> {
        let path = store_path(&self.dir);
        check(&self.dir, self.last)?;
        if !path.try_exists()? {
            // So that a crash leaves either no file or a whole one.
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
            last_commit: options.open(self.dir.join(LAST_COMMIT))?,
        });
        Ok(database)
    }

    /// The note is not synced: one that a power loss has left behind only says less.
    fn note_commit(&mut self, store: u64, clock_us: u64) -> Result<(), Fault> {
        let open = self.open.as_ref().expect("a commit follows an opening");
        open.store.check(1)?;
        let (commit, mut note) = (Commit { store, clock_us }, Vec::new());
        self.last = Some(commit);
        seal(&commit, &mut note);
        Ok(open.last_commit.write_all_at(&note, 0)?)
    }
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_LEN);
    builder
}

fn store_path(dir: &Path) -> PathBuf {
    dir.join(format!("queue.{VERSION}.redb"))
}

/// The highest version of which `dir` holds a store.
fn version_in(dir: &Path) -> Option<u32> {
    let version = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix("queue.")?.strip_suffix(".redb")?.parse().ok()
    };
    fs::read_dir(dir).ok()?.flatten().filter_map(version).max()
}

fn refuse_later_version(dir: &Path) -> Result<(), Fault> {
    match version_in(dir) {
        None | Some(VERSION) => Ok(()),
        Some(version) => Err(format!("it {}", unknown_version(version, VERSION)).into()),
    }
}

fn read_note(dir: &Path) -> Option<Commit> {
    let mut note = Vec::new();
    File::open(dir.join(LAST_COMMIT)).ok()?.take(64).read_to_end(&mut note).ok()?;
    unseal(&mut &note[..]).ok()
}

/// Fails unless the store is intact, and has the commit `last`.
fn check(dir: &Path, last: Option<Commit>) -> Result<(), Fault> {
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
    let has = |last: Commit| {
        state
            .as_ref()
            .is_some_and(|state| state.id == last.store && state.clock_us >= last.clock_us)
    };
    if last.is_none_or(has) {
        return Ok(());
    }
    Err(format!(
        "{path:?} is damaged, missing or an older copy: it lacks jobs or outcomes that were synced. Restore \
         the directory; or move it away, which keeps what is left, and start an empty queue"
    )
    .into())
}

/// Checks every page, and reads the state of the commit that redb would go on from.
fn read_state(view: CopyOnWrite) -> Result<Option<State>, Fault> {
    if view.len()? == 0 {
        return Err("it is empty".into());
    }
    State::read(&builder().set_check_integrity_on_open(true).create_with_backend(view)?)
}
