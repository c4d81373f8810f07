//! A source that numbers the committed rows of `oncewire_outbox`.
//!
//! Numbering moves rows out of the outbox and into `oncewire_log`, thousands to a row. So what is
//! left in the outbox is just what has no number yet, whenever its transaction committed, and no
//! cursor can skip a row.

mod gauges;
mod numbering;
mod packing;

use std::fmt;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use oncewire::source::{Opened, Page, Source};
use oncewire::status::Backlog;
use oncewire::{Fault, Seq};

use self::gauges::Gauges;
pub(crate) use self::numbering::micros;
use self::numbering::{Ids, Numbered, ProducerRow};
use self::packing::LogRow;
use crate::DatabaseError;
use crate::database::{Database, Lock, Mode, Role, Value, apart};
use crate::session::{Session, Tx};

/// About what a batch holds.
const READ_LEN: i64 = 256 << 10;
/// The most rows of the log that one call trims.
const MAX_TRIMMED: i64 = 4096;
/// Beside a busy application, rows gather for so long between passes. A pass takes several statements
/// and a sync, however few rows it finds.
const BUSY_GAP: Duration = Duration::from_millis(20);

/// Serves the rows that any connection commits to `oncewire_outbox` under one producer's name.
///
/// Hand it to [`Node::source`](oncewire::Node::source). Every replica of a service may run one: the
/// holder of the producer's lock serves it, and another takes over when that has gone. Its ops depend
/// on all that the database's consumers had committed when they were numbered.
pub struct Outbox<D: Database> {
    session: Session<D>,
    retention: Duration,
    is_causal: bool,
    lock: Option<Box<dyn Lock>>,
    row: ProducerRow,
    /// What is left of the pass under way, and when the last pass began.
    pass: Option<Ids>,
    pass_began: Option<Instant>,
    /// Consumers that keep up are served from this, with no query.
    latest: Numbered,
    /// Since when another writer has kept it from numbering rows.
    blocked_since: Option<Instant>,
    gauges: Gauges,
}

impl<D: Database> Outbox<D> {
    /// Connects.
    ///
    /// # Errors
    /// If the database cannot be reached, or lacks the tables that `init` makes.
    pub fn open(database: impl Into<D>) -> Result<Self, DatabaseError> {
        Ok(Self {
            session: Session::open(database.into(), Role::Outbox)?,
            retention: Duration::from_secs(60),
            is_causal: true,
            lock: None,
            row: ProducerRow::default(),
            pass: None,
            pass_began: None,
            latest: Numbered::default(),
            blocked_since: None,
            gauges: Gauges::default(),
        })
    }

    /// Whether the tables are as an earlier release made them. They work, but `upgrade` would improve them.
    ///
    /// # Errors
    /// If the database cannot be read.
    pub fn is_outdated(&mut self) -> Result<bool, DatabaseError> {
        Ok(!apart(|| self.session.transact_afresh(Mode::Read, |tx| tx.is_current()))?)
    }

    /// Keeps every op for at least this long, whoever has it: a minute by default.
    #[must_use]
    pub fn retain_for(mut self, minimum: Duration) -> Self {
        self.retention = minimum;
        self
    }

    /// Has its ops wait for nothing but its own earlier ones.
    #[must_use]
    pub fn depend_on_nothing(mut self) -> Self {
        self.is_causal = false;
        self
    }

    /// Whether rows are to gather for longer before the next pass.
    fn is_gathering(&self) -> bool {
        let is_polled = self.lock.as_ref().is_some_and(|lock| lock.is_polled());
        is_polled && self.pass_began.is_some_and(|began| began.elapsed() < BUSY_GAP)
    }
}

impl<D: Database> Source for Outbox<D> {
    fn open(&mut self, producer: &str, waker: Waker) -> Result<Option<Opened>, Fault> {
        self.lock = self.session.lock(producer, waker)?;
        let Some(lock) = &self.lock else { return Ok(None) };
        self.row = self.session.transact(Mode::Read, |tx| ProducerRow::read(tx, producer))?;
        (self.pass, self.blocked_since, self.gauges) = (None, None, Gauges::default());
        self.latest = Numbered::default();
        Ok(Some(lock.explain_waits(Opened::new(self.row.state.clone(), Seq(self.row.head)))))
    }

    fn advance(&mut self) -> Result<Seq, Fault> {
        if self.pass.is_none() && self.is_gathering() {
            return Ok(Seq(self.row.head));
        }
        let began = Instant::now();
        let Self { session, row, pass, pass_began, is_causal, latest, .. } = self;
        let mut find_rows = |tx: &mut Tx<'_, '_, D>, producer: &str| {
            if pass.is_none() {
                *pass = Ids::committed(tx, producer)?;
                *pass_began = pass.map(|_| began).or(*pass_began);
            }
            Ok(*pass)
        };
        // SQLite's write lock shuts out the application, so it is taken only if there are rows.
        if D::IS_EXCLUSIVE
            && session.try_transact(Mode::Read, |tx| find_rows(tx, &row.name))?.flatten().is_none()
        {
            return Ok(Seq(row.head));
        }
        let outcome = session.try_transact(Mode::Durable, |tx| {
            let Some(ids) = find_rows(tx, &row.name)? else { return Ok(None) };
            // The rows before go first, so that only one transaction's are ever in memory.
            *latest = Numbered::default();
            row.number(tx, ids, *is_causal).map(Some)
        })?;
        self.blocked_since = outcome.is_none().then(|| self.blocked_since.unwrap_or(began));
        if let Some(Some(numbered)) = outcome {
            (self.latest, self.pass) = numbered;
            self.row.head = self.latest.last();
            // The application's writers only look now and then whether the lock is free.
            if D::IS_EXCLUSIVE && self.pass.is_some() {
                std::thread::sleep(began.elapsed().min(Duration::from_millis(100)) / 8);
            }
        }
        Ok(Seq(self.row.head))
    }

    fn read(&mut self, after: Seq, page: &mut Page<'_>) -> Result<(), Fault> {
        let (producer, mut next) = (Value::Text(&self.row.name), after.0 + 1);
        if (self.latest.after..self.latest.last()).contains(&after.0) {
            let Numbered { at_us, ref clock, .. } = self.latest;
            for ([after, _], ops) in self.latest.rows().filter(|([_, last], _)| *last > after.0) {
                if !(LogRow { after, at_us, clock, ops }).fill(page, &mut next)? {
                    break;
                }
            }
            return Ok(());
        }
        self.session.transact(Mode::Read, |tx| {
            let (mut last, mut len) = (0, 0);
            let sizes = "SELECT last_seq, length(ops) + length(clock) + 20 * (last_seq - after_seq) FROM oncewire_log \
                WHERE producer = $1 AND last_seq > $2 ORDER BY last_seq LIMIT 256";
            tx.query(sizes, &[producer, Value::count(after.0)], |row| {
                len += row.int(1)?;
                if last == 0 || len <= READ_LEN {
                    last = row.int(0)?;
                }
                Ok(len < READ_LEN)
            })?;
            let rows = "SELECT after_seq, numbered_us, clock, ops FROM oncewire_log \
                WHERE producer = $1 AND last_seq > $2 AND last_seq <= $3 ORDER BY last_seq";
            tx.query(rows, &[producer, Value::count(after.0), Value::Int(last)], |row| {
                let (clock, ops) = (row.bytes(2)?.unwrap_or_default(), row.bytes(3)?.unwrap_or_default());
                LogRow { after: row.int(0)? as u64, at_us: row.int(1)?, clock, ops }.fill(page, &mut next)
            })
        })
    }

    fn save(&mut self, state: &[u8]) -> Result<bool, Fault> {
        let saved =
            self.session.try_transact(Mode::Durable, |tx| self.row.write_state(tx, state))?;
        if saved.is_some() {
            self.row.state = state.into();
        }
        Ok(saved.is_some())
    }

    fn trim(&mut self, freed: Seq) -> Result<Seq, Fault> {
        self.lock.iter_mut().try_for_each(|lock| lock.renew())?;
        let producer = Value::Text(&self.row.name);
        let cutoff = SystemTime::now().checked_sub(self.retention).map_or(0, micros);
        // The last seq and the size of each row that is due.
        let (mut base, mut due) = (None, Vec::new());
        let sql = "SELECT after_seq, last_seq, numbered_us, CAST(length(ops) AS BIGINT) FROM oncewire_log \
            WHERE producer = $1 ORDER BY last_seq LIMIT $2";
        self.session.transact(Mode::Read, |tx| {
            self.row.check(tx)?;
            tx.query(sql, &[producer, Value::Int(MAX_TRIMMED)], |row| {
                base.get_or_insert(row.int(0)? as u64);
                let is_due = row.int(1)? as u64 <= freed.0 && row.int(2)? <= cutoff;
                if is_due {
                    due.push((row.int(1)? as u64, row.int(3)? as u64));
                }
                Ok(is_due)
            })
        })?;
        if let Some(&(goal, _)) = due.last() {
            let sql = "DELETE FROM oncewire_log WHERE producer = $1 AND last_seq <= $2";
            let trimmed = self.session.try_transact(Mode::Write, |tx| {
                self.row.check(tx)?;
                tx.execute(sql, &[producer, Value::count(goal)])
            })?;
            if trimmed.is_some() {
                due.iter().for_each(|&(last_seq, bytes)| self.gauges.note_trimmed(last_seq, bytes));
                base = Some(goal);
            }
        }
        Ok(Seq(base.unwrap_or(self.row.head)))
    }

    fn measure(&mut self) -> Result<Backlog, Fault> {
        let (mut backlog, producer) = (Backlog::default(), &self.row.name);
        let waiting_since = self.pass.and(self.pass_began);
        backlog.waited_s = waiting_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
        backlog.blocked_s = self.blocked_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
        self.session.try_transact(Mode::Read, |tx| {
            backlog.rows = gauges::waiting_rows(tx, producer)?;
            backlog.log_bytes = self.gauges.log_bytes(tx, producer)?;
            backlog.unserved = self.gauges.unserved(tx, producer)?;
            Ok(())
        })?;
        Ok(backlog)
    }

    /// A replica that only waits for the lock keeps its connection.
    fn close(&mut self) {
        if self.lock.take().is_some() {
            self.session.disconnect();
        }
    }
}

impl<D: Database> fmt::Debug for Outbox<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox")
            .field("producer", &self.row.name)
            .field("head", &self.row.head)
            .finish_non_exhaustive()
    }
}
