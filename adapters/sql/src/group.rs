//! The table `oncewire_groups`, and the sinks of a group's partitions.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use oncewire::groups::{GroupStore, MAX_PARTITIONS, consumer_name};
use oncewire::{Consumer, ConsumerBuilder, Fault, Op, Seq, Sink, Start};
use xxhash_rust::xxh3::xxh3_64;

use crate::DatabaseError;
use crate::TableSink;
use crate::database::{Database, Mode, Role, Row, Value, apart};
use crate::external::{self, External, Processor};
use crate::outbox::micros;
use crate::positions;
use crate::session::{Session, Tx};

type MakeSink = Box<dyn FnMut(u16, Run) -> Result<Box<dyn Sink>, Fault> + Send>;

/// A consumer group's members and positions, in the database that its members share.
///
/// Hand it to [`MemberBuilder::run`](oncewire::groups::MemberBuilder::run). It takes a connection,
/// and one more for each partition that the member has.
pub struct TableGroup<D: Database> {
    session: Session<D>,
    make_sink: MakeSink,
    /// As of the last read: how often the group has been reset, and where it then began in which producers.
    resets: u64,
    start: Start,
    producers: String,
}

/// One member's run of a partition.
pub(crate) struct Run {
    group: String,
    member: u64,
    resets: u64,
}

impl Run {
    pub fn label(&self) -> String {
        format!("{}{:016x}", label_prefix(&self.group), self.member)
    }

    /// A run from before a reset would find no position, and begin at the wrong place.
    pub fn check<D: Database>(&self, tx: &mut Tx<'_, '_, D>) -> Result<(), Fault> {
        let resets = tx.int(
            "SELECT resets FROM oncewire_groups WHERE name = $1",
            &[Value::Text(&self.group)],
        )?;
        if resets.unwrap_or(0) as u64 == self.resets {
            Ok(())
        } else {
            Err("its group has been set to replay".into())
        }
    }
}

fn label_prefix(group: &str) -> String {
    format!("oncewire {:016x} ", xxh3_64(group.as_bytes()))
}

impl<D: Database> TableGroup<D> {
    /// Connects, with a handler as for [`TableSink::open`], which is cloned for each partition.
    ///
    /// # Errors
    /// If the database cannot be reached, or lacks the tables that `init` makes.
    pub fn open(
        database: impl Into<D>,
        handler: impl FnMut(&mut D::Transaction<'_>, Op<'_>) -> Result<(), Fault>
        + Clone
        + Send
        + 'static,
    ) -> Result<Self, DatabaseError> {
        Self::with_sinks(database, move |database, _| {
            Ok(TableSink::open(database, handler.clone())?)
        })
    }

    /// As [`open`](Self::open), with a handler that inserts each op in `oncewire_inbox`. It cannot roll back.
    ///
    /// # Errors
    /// As for `open`.
    pub fn inbox(database: impl Into<D>) -> Result<Self, DatabaseError> {
        Self::with_sinks(database, |database, _| Ok(TableSink::inbox_without_rollback(database)?))
    }

    /// As [`open`](Self::open), but `make` opens the sink whenever the member takes a partition.
    ///
    /// # Errors
    /// As for `open`.
    pub fn with_sinks(
        database: impl Into<D>,
        mut make: impl FnMut(D, u16) -> Result<TableSink<D>, Fault> + Send + 'static,
    ) -> Result<Self, DatabaseError> {
        let database = database.into();
        Self::new(
            database.clone(),
            Box::new(move |partition, run| {
                Ok(Box::new(make(database.clone(), partition)?.join(run)))
            }),
        )
    }

    /// For effects outside the database, which are *at least* once. `make` is called whenever the
    /// member takes a partition.
    ///
    /// # Errors
    /// As for `open`.
    pub fn external<P: Processor>(
        database: impl Into<D>,
        mut make: impl FnMut(u16) -> Result<P, Fault> + Send + 'static,
    ) -> Result<Self, DatabaseError> {
        let database = database.into();
        Self::new(
            database.clone(),
            Box::new(move |partition, run| {
                Ok(Box::new(External::open(database.clone(), make(partition)?, run)?))
            }),
        )
    }

    fn new(database: D, make_sink: MakeSink) -> Result<Self, DatabaseError> {
        Ok(Self {
            session: Session::open(database, Role::Group)?,
            make_sink,
            resets: 0,
            start: Start::First,
            producers: String::new(),
        })
    }

    /// Has a group begin again at `start` in every producer that it has met, whether or not it is running.
    ///
    /// The ops from there on take effect once more, and their holders must still have them.
    ///
    /// # Errors
    /// If there is no such group, the time has not come yet, or the database fails.
    pub fn replay(database: impl Into<D>, group: &str, start: Start) -> Result<(), DatabaseError> {
        let (seq, time) = match start {
            Start::First => (1, UNIX_EPOCH),
            Start::Seq(seq) => (seq.0.clamp(1, i64::MAX as u64), UNIX_EPOCH),
            Start::Earliest => (0, UNIX_EPOCH),
            Start::Latest => (0, SystemTime::now()),
            Start::Time(time) if time <= SystemTime::now() => (0, time),
            _ => {
                return Err(Fault::from(
                    "the time to replay from has not come yet: choose a past one",
                )
                .into());
            }
        };
        let mut session = Session::<D>::open(database.into(), Role::Sink)?;
        let reset = |tx: &mut Tx<'_, '_, D>| {
            D::LOCK_POSITIONS.map(|sql| tx.execute(sql, &[])).transpose()?;
            let mut met = BTreeSet::<String>::new();
            tx.query(
                "SELECT producers FROM oncewire_groups WHERE name = $1",
                &[Value::Text(group)],
                |row| {
                    met.extend(row.text(0)?.lines().map(String::from));
                    Ok(false)
                },
            )?;
            for consumer in (0..MAX_PARTITIONS).map(|partition| consumer_name(group, partition)) {
                for checkpoint in
                    [positions::load(tx, &consumer)?.0, external::load(tx, &consumer)?]
                {
                    met.extend(checkpoint.positions().map(|(producer, _)| producer.into()));
                }
                tx.execute(
                    "DELETE FROM oncewire_clock WHERE consumer = $1",
                    &[Value::Text(&consumer)],
                )?;
                tx.execute(
                    "DELETE FROM oncewire_checkpoints WHERE consumer = $1",
                    &[Value::Text(&consumer)],
                )?;
            }
            let sql = "UPDATE oncewire_groups SET resets = resets + 1, start_seq = $2, start_us = $3, producers = $4 WHERE name = $1";
            let met = Vec::from_iter(met).join("\n");
            match tx.execute(
                sql,
                &[
                    Value::Text(group),
                    Value::count(seq),
                    Value::Int(micros(time)),
                    Value::Text(&met),
                ],
            )? {
                0 => Err(format!("the database has no group {group:?}: check the name").into()),
                _ => Ok(()),
            }
        };
        Ok(apart(|| session.transact(Mode::Durable, reset))?)
    }
}

impl<D: Database> GroupStore for TableGroup<D> {
    fn read(&mut self, group: &str) -> Result<(Vec<u8>, u64), Fault> {
        let (mut roll, sql) = (
            Vec::new(),
            "SELECT roll, resets, start_seq, start_us, producers FROM oncewire_groups WHERE name = $1",
        );
        (self.resets, self.producers) = (0, String::new());
        let Self { session, resets, start, producers, .. } = self;
        let visit = |row: &dyn Row| {
            (roll, *resets) = (row.bytes(0)?.unwrap_or_default().into(), row.int(1)? as u64);
            *producers = row.text(4)?.into();
            let time = UNIX_EPOCH + Duration::from_micros(row.int(3)?.try_into()?);
            *start = match row.int(2)? {
                // The clock of whoever asked for it may be ahead of this one.
                0 => Start::Time(time.min(SystemTime::now())),
                seq => Start::Seq(Seq(seq as u64)),
            };
            Ok(false)
        };
        apart(|| {
            session.transact_afresh(Mode::Read, |tx| tx.query(sql, &[Value::Text(group)], visit))
        })?;
        Ok((roll, self.resets))
    }

    fn swap(&mut self, group: &str, old: &[u8], new: &[u8]) -> Result<bool, Fault> {
        let sql = "INSERT INTO oncewire_groups (name, roll) VALUES ($1, $3) \
                   ON CONFLICT (name) DO UPDATE SET roll = excluded.roll WHERE oncewire_groups.roll = $2";
        let values = [Value::Text(group), Value::bytes(old), Value::bytes(new)];
        Ok(self.session.transact_afresh(Mode::Write, |tx| tx.execute(sql, &values))? == 1)
    }

    fn run(
        &mut self,
        group: &str,
        member: u64,
        partition: u16,
        consumer: ConsumerBuilder,
    ) -> Result<Consumer, Fault> {
        let sink =
            (self.make_sink)(partition, Run { group: group.into(), member, resets: self.resets })?;
        Ok(self
            .producers
            .lines()
            .fold(consumer, |consumer, producer| consumer.start_in(producer, self.start))
            .run(sink)?)
    }

    fn fence(&mut self, group: &str, members: &[u64]) -> Result<(), Fault> {
        let Some(sql) = D::FENCE else { return Ok(()) };
        let (prefix, members) = (
            label_prefix(group),
            String::from_iter(members.iter().map(|member| format!("{member:016x} "))),
        );
        self.session.transact_afresh(Mode::Read, |tx| {
            tx.execute(sql, &[Value::Text(&prefix), Value::Text(&members)]).map(drop)
        })
    }
}

impl<D: Database> fmt::Debug for TableGroup<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableGroup").finish_non_exhaustive()
    }
}
