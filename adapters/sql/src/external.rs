//! The sink of a partition whose effects lie outside the database, which holds only its checkpoints.

use oncewire::{Checkpoint, Fault, Group, Op, Sink};

use crate::database::{Database, Mode, Role, Value};
use crate::group::Run;
use crate::session::{Session, Tx};

/// Handles one partition's ops, in order, and chooses when its place is stored.
///
/// After a crash or a rebalance, the ops since the last checkpoint come again: delivery is at
/// least once. After a failure, so may the rest of their batch.
pub trait Processor: Send + 'static {
    /// Handles an op.
    ///
    /// # Errors
    /// Any failure is retried.
    fn process(&mut self, op: Op<'_>) -> Result<(), Fault>;

    /// Whether the ops so far need never come again. This is the place to flush.
    ///
    /// It is asked at least every 50 ms while there are such ops, which holders keep meanwhile, and
    /// once more with `is_last` as the partition is given up. The default always agrees.
    ///
    /// # Errors
    /// Any failure is retried.
    fn checkpoint(&mut self, is_last: bool) -> Result<bool, Fault> {
        let _ = is_last;
        Ok(true)
    }
}

pub(crate) struct External<D: Database, P: Processor> {
    session: Session<D>,
    processor: P,
    run: Run,
    consumer: String,
    processed: Checkpoint,
    stored: Checkpoint,
}

pub(crate) fn load<D: Database>(
    tx: &mut Tx<'_, '_, D>,
    consumer: &str,
) -> Result<Checkpoint, Fault> {
    let (mut stored, sql) =
        (Checkpoint::default(), "SELECT checkpoint FROM oncewire_checkpoints WHERE consumer = $1");
    tx.query(sql, &[Value::Text(consumer)], |row| {
        stored = Checkpoint::from_bytes(row.bytes(0)?.unwrap_or_default())?;
        Ok(false)
    })?;
    Ok(stored)
}

impl<D: Database, P: Processor> External<D, P> {
    pub fn open(database: D, processor: P, run: Run) -> Result<Self, Fault> {
        let mut session = Session::open(database, Role::Sink)?;
        session.change_owner(|owner| owner.label = Some(run.label()));
        Ok(Self {
            session,
            processor,
            run,
            consumer: String::new(),
            processed: Checkpoint::default(),
            stored: Checkpoint::default(),
        })
    }

    fn store(&mut self, is_last: bool) -> Result<(), Fault> {
        if self.processed == self.stored || !self.processor.checkpoint(is_last)? {
            return Ok(());
        }
        let sql = "INSERT INTO oncewire_checkpoints (consumer, checkpoint) VALUES ($1, $3) ON CONFLICT (consumer) \
                   DO UPDATE SET checkpoint = excluded.checkpoint WHERE oncewire_checkpoints.checkpoint = $2";
        let (old, new) = (self.stored.to_bytes(), self.processed.to_bytes());
        self.session.transact(Mode::Durable, |tx| {
            match tx.execute(
                sql,
                &[Value::Text(&self.consumer), Value::bytes(&old), Value::bytes(&new)],
            )? {
                1 => self.run.check(tx),
                _ => Err("its checkpoint has moved: another member has the partition".into()),
            }
        })?;
        self.stored = self.processed.clone();
        Ok(())
    }
}

impl<D: Database, P: Processor> Sink for External<D, P> {
    fn attach(&mut self, consumer: &str) {
        self.consumer = consumer.into();
    }

    fn load(&mut self) -> Result<Checkpoint, Fault> {
        let stored = self.session.transact_afresh(Mode::Read, |tx| {
            self.run.check(tx).and_then(|()| load(tx, &self.consumer))
        })?;
        if stored != self.stored {
            (self.processed, self.stored) = (stored.clone(), stored);
        }
        Ok(self.processed.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        group.ops().try_for_each(|op| self.processor.process(op))?;
        self.processed.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.store(false)
    }

    fn synced(&self) -> Option<Checkpoint> {
        Some(self.stored.clone())
    }
}

impl<D: Database, P: Processor> Drop for External<D, P> {
    fn drop(&mut self) {
        // At worst those ops come again.
        let _ = self.store(true);
    }
}
