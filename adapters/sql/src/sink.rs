//! A sink whose effects and positions are rows in one database.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use oncewire::{Checkpoint, Fault, Filter, Group, Op, Piece, Seq, Sink};

use crate::database::{Database, MAX_SILENCE, Mode, Role, Value, apart};
use crate::group::Run;
use crate::session::{Session, Tx};
use crate::{DatabaseError, headers, positions, transient};

type Native<'a, D> = <D as Database>::Transaction<'a>;
type Handler<D> = Box<dyn FnMut(&mut Native<'_, D>, &Group<'_>) -> Result<(), Fault> + Send>;
type OnRestore<D> =
    Box<dyn FnMut(&mut Native<'_, D>, &str, &mut dyn Read) -> Result<(), Fault> + Send>;
type OnRollback<D> =
    Box<dyn FnMut(&mut Tx<'_, '_, D>, &str, &str, Seq) -> Result<(), Fault> + Send>;

/// Commits a handler's effects and the consumer's positions in one transaction, many ops at a time.
///
/// A second copy of the consumer cannot commit what the first has. The handler may insert in
/// `oncewire_outbox`, which makes a chain exactly once; it must not commit or roll back. Under
/// [`OnFailure::Park`](oncewire::OnFailure::Park), ops that keep failing go to `oncewire_parked`.
/// A lost connection is made again, with pauses that grow to a second. That is never counted against
/// an op, and nor is a deadlock, a lock's timeout or a full disk that the handler passes on with `?`.
pub struct TableSink<D: Database> {
    store: Store<D>,
    handler: Handler<D>,
    on_rollback: Option<OnRollback<D>>,
    on_restore: Option<OnRestore<D>>,
    /// The pieces so far of each producer's snapshot.
    staged: BTreeMap<String, File>,
}

/// All of a sink but the application's code.
struct Store<D: Database> {
    session: Session<D>,
    consumer: String,
    /// As this sink last stored or loaded them.
    known: Checkpoint,
    filter: Filter,
    run: Option<Run>,
    fills_inbox: bool,
    /// How long another copy of the consumer may be silent in a transaction before it is evicted.
    max_silence: Duration,
}

impl<D: Database> TableSink<D> {
    /// Connects, with a handler that is called for each op.
    ///
    /// # Errors
    /// If the database cannot be reached, or lacks the tables that `init` makes.
    pub fn open(
        database: impl Into<D>,
        mut handler: impl FnMut(&mut Native<'_, D>, Op<'_>) -> Result<(), Fault> + Send + 'static,
    ) -> Result<Self, DatabaseError> {
        Self::open_bulk(database, move |tx, group| group.ops().try_for_each(|op| handler(tx, op)))
    }

    /// As [`open`](Self::open), with a handler that is called once in each transaction, and so can batch its statements.
    ///
    /// # Errors
    /// As for `open`.
    pub fn open_bulk(
        database: impl Into<D>,
        handler: impl FnMut(&mut Native<'_, D>, &Group<'_>) -> Result<(), Fault> + Send + 'static,
    ) -> Result<Self, DatabaseError> {
        let store = Store {
            session: Session::open(database.into(), Role::Sink)?,
            consumer: String::new(),
            known: Checkpoint::default(),
            filter: Filter::new(),
            run: None,
            fills_inbox: false,
            max_silence: MAX_SILENCE,
        };
        let (handler, staged) = (Box::new(handler), BTreeMap::new());
        Ok(Self { store, handler, on_rollback: None, on_restore: None, staged })
    }

    /// Makes it the sink of a group's partition.
    pub(crate) fn join(mut self, run: Run) -> Self {
        self.store.session.change_owner(|owner| owner.label = Some(run.label()));
        self.store.run = Some(run);
        self
    }

    pub(crate) fn inbox_without_rollback(database: impl Into<D>) -> Result<Self, DatabaseError> {
        let mut sink = Self::open_bulk(database, |tx, group| D::fill_inbox(tx, group))?;
        sink.store.fills_inbox = true;
        Ok(sink)
    }

    /// As [`open`](Self::open), with a handler that inserts each op in `oncewire_inbox`.
    ///
    /// Rolling back moves the losing ops that are still there to `oncewire_parked`.
    ///
    /// # Errors
    /// As for `open`.
    pub fn inbox(database: impl Into<D>) -> Result<Self, DatabaseError> {
        const SAVE: &str = "INSERT INTO oncewire_parked (consumer, producer, seq, key, payload, fault) \
            SELECT $3, producer, seq, key, payload, 'rolled back'";
        const HEADERS: &str = " || coalesce(', with the headers ' || CAST(headers AS TEXT), '')";
        const LOSERS: &str = " FROM oncewire_inbox WHERE producer = $1 AND seq > $2 ORDER BY id";
        let mut sink = Self::inbox_without_rollback(database)?;
        sink.on_rollback = Some(Box::new(|tx, consumer, producer, common| {
            let values = [Value::Text(producer), Value::count(common.0), Value::Text(consumer)];
            let save = if tx.is_current()? {
                const_format::concatcp!(SAVE, HEADERS, LOSERS)
            } else {
                const_format::concatcp!(SAVE, LOSERS)
            };
            tx.execute(save, &values)?;
            tx.execute("DELETE FROM oncewire_inbox WHERE producer = $1 AND seq > $2", &values[..2])
                .map(drop)
        }));
        Ok(sink)
    }

    /// The names of the consumers that have positions in a database.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn consumers(database: impl Into<D>) -> Result<Vec<String>, DatabaseError> {
        let (mut session, mut names) =
            (Session::<D>::open(database.into(), Role::Sink)?, Vec::new());
        let list = |tx: &mut Tx<'_, '_, D>| {
            tx.query("SELECT DISTINCT consumer FROM oncewire_clock ORDER BY consumer", &[], |row| {
                names.push(row.text(0)?.into());
                Ok(true)
            })
        };
        apart(|| session.transact(Mode::Read, list))?;
        Ok(names)
    }

    /// Whether the tables are as an earlier release made them, so that an inbox has no column for headers.
    ///
    /// # Errors
    /// If the database cannot be read.
    pub fn is_outdated(&mut self) -> Result<bool, DatabaseError> {
        Ok(!apart(|| self.store.session.transact_afresh(Mode::Read, |tx| tx.is_current()))?)
    }

    /// Lets it roll back a fork: `undo` removes the effects of a producer's ops after a seq.
    #[must_use]
    pub fn on_rollback(
        mut self,
        mut undo: impl FnMut(&mut Native<'_, D>, &str, Seq) -> Result<(), Fault> + Send + 'static,
    ) -> Self {
        self.on_rollback =
            Some(Box::new(move |tx, _, producer, common| undo(tx.native, producer, common)));
        self
    }

    /// Lets it take a snapshot: `replace` is given a producer's name and the whole snapshot, which
    /// waits in a temporary file, and replaces all of that producer's effects.
    #[must_use]
    pub fn on_restore(
        mut self,
        replace: impl FnMut(&mut Native<'_, D>, &str, &mut dyn Read) -> Result<(), Fault>
        + Send
        + 'static,
    ) -> Self {
        self.on_restore = Some(Box::new(replace));
        self
    }
}

impl<D: Database> Store<D> {
    /// Stores `effects` with all that `group` changes.
    fn commit(
        &mut self,
        group: &Group<'_>,
        effects: impl FnOnce(&mut Tx<'_, '_, D>, &str) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Self { session, consumer, known, filter, run, .. } = self;
        // After a failure the sink is loaded, which puts these right.
        known.apply(group);
        let old_filter = std::mem::replace(filter, group.filter().clone());
        session.transact(Mode::Write, |tx| {
            // In one order, so that two copies of the consumer cannot deadlock.
            let mut advances = Vec::from_iter(group.advances());
            advances.sort_by_key(|advance| advance.producer());
            for advance in advances {
                positions::advance(tx, consumer, advance).map_err(transient)?;
            }
            run.iter().try_for_each(|run| run.check(tx)).map_err(transient)?;
            effects(tx, consumer)?;
            if old_filter != *filter {
                let sql = "UPDATE oncewire_consumers SET filter = $2 WHERE consumer = $1";
                tx.execute(sql, &[Value::Text(consumer), Value::bytes(&filter.to_bytes())])?;
            }
            positions::note(tx, consumer, group, known)
        })?;
        self.max_silence = MAX_SILENCE;
        if self.fills_inbox && group.ops().next().is_some() {
            self.session.database.announce_inbox();
        }
        Ok(())
    }
}

impl<D: Database> Sink for TableSink<D> {
    fn attach(&mut self, consumer: &str) {
        self.store.consumer = consumer.into();
        self.store.session.change_owner(|owner| owner.consumer = Some(consumer.into()));
    }

    /// It writes nothing, but as a writer, so that no op is blamed while the database is locked.
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        let Store { session, consumer, known, filter, run, max_silence, .. } = &mut self.store;
        (*known, *filter) = apart(|| {
            let mut load = || {
                session.transact_afresh(Mode::Write, |tx| {
                    run.iter().try_for_each(|run| run.check(tx))?;
                    // Two copies whose handlers are merely slow must not evict each other for ever.
                    if D::evict(tx.native, consumer, *max_silence)? {
                        *max_silence = max_silence.saturating_mul(2);
                    }
                    positions::load(tx, consumer)
                })
            };
            // The first try may find that the old connection has died.
            load().or_else(|_| load())
        })?;
        Ok(self.store.known.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.store.commit(&group, |tx, _| {
            if group.ops().next().is_some() { (self.handler)(tx.native, &group) } else { Ok(()) }
        })
    }

    /// A durable write of anything makes the log durable up to there.
    fn sync(&mut self) -> Result<(), Fault> {
        let sql = "INSERT INTO oncewire_consumers (consumer, syncs) VALUES ($1, 1) \
            ON CONFLICT (consumer) DO UPDATE SET syncs = oncewire_consumers.syncs + 1";
        let Store { session, consumer, known, .. } = &mut self.store;
        let mut sync = |must_check: bool| {
            session.transact(Mode::Durable, |tx| {
                if must_check && !positions::load(tx, consumer)?.0.positions().eq(known.positions())
                {
                    return Err("its positions have moved".into());
                }
                tx.execute(sql, &[Value::Text(consumer)]).map(drop)
            })
        };
        // The first try fails when a pooler shows itself, as that may have hidden a restart which lost
        // the earlier commits. The second try checks the stored positions to rule that out.
        apart(|| sync(false).or_else(|fault| sync(true).map_err(|_| fault)))
    }

    fn park(&mut self, group: Group<'_>, fault: &str) -> Result<(), Fault> {
        let sql = "INSERT INTO oncewire_parked (consumer, producer, seq, key, headers, payload, fault) \
            VALUES ($1, $2, $3, $4, $5, $6, $7)";
        self.store.commit(&group, |tx, consumer| {
            group.ops().try_for_each(|op| {
                let mut headers = Vec::new();
                op.headers().for_each(|(name, value)| headers::pack(&mut headers, name, value));
                let (headers, payload) = (
                    Value::Bytes((!headers.is_empty()).then_some(&headers)),
                    Value::bytes(op.payload()),
                );
                let values = [
                    Value::Text(consumer),
                    Value::Text(op.producer()),
                    Value::count(op.seq().0),
                    Value::Bytes(op.key()),
                    headers,
                    payload,
                    Value::Text(fault),
                ];
                tx.execute(sql, &values).map(drop)
            })
        })
    }

    fn count_parked(&mut self) -> Result<Option<u64>, Fault> {
        let sql = "SELECT count(*) FROM (SELECT 1 FROM oncewire_parked WHERE consumer = $1 LIMIT 100000) AS parked";
        let (session, name) = (&mut self.store.session, [Value::Text(&self.store.consumer)]);
        let count = apart(|| session.transact(Mode::Read, |tx| tx.int(sql, &name)))?;
        Ok(count.map(|count| count as u64))
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        let replace = self
            .on_restore
            .as_mut()
            .ok_or("this sink cannot take a snapshot: give it `on_restore`")?;
        let mut file = self
            .staged
            .remove(piece.producer)
            .filter(|_| piece.offset > 0)
            .map_or_else(tempfile::tempfile, Ok)?;
        file.write_all_at(piece.bytes, piece.offset)?;
        let Some(end) = piece.end else {
            self.staged.insert(piece.producer.into(), file);
            return Ok(());
        };
        file.rewind()?;
        self.store
            .commit(&end, |tx, _| replace(tx.native, piece.producer, &mut BufReader::new(file)))
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let undo = self
            .on_rollback
            .as_mut()
            .ok_or("this sink cannot roll back: give it `on_rollback`, or choose another policy")?;
        let advance = &group.advances()[0];
        self.store
            .commit(&group, |tx, consumer| undo(tx, consumer, advance.producer(), advance.to().seq))
    }
}

impl<D: Database> fmt::Debug for TableSink<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableSink").field("consumer", &self.store.consumer).finish_non_exhaustive()
    }
}
