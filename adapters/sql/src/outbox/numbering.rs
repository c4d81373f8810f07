//! Gives rows of the outbox their seqs, and keeps a producer's row of `oncewire_producers`.

use std::time::{SystemTime, UNIX_EPOCH};

use oncewire::Fault;

use super::packing::{self, Packed};
use crate::database::{Database, Row, Value};
use crate::session::Tx;
use crate::{headers, positions};

/// The most that one transaction numbers.
const MAX_ROWS: u64 = 16_384;
const MAX_BYTES: usize = 4 << 20;

const CHANGED: &str = "another node has taken it over, or its tables have been restored";

pub(crate) fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

/// The ids that a pass over the outbox has yet to look at.
///
/// A row that is inserted after another's commit has an id beyond any pass that could have
/// missed that one, so it is never numbered first.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub after: i64,
    pub last: i64,
}

impl Ids {
    /// The ids of the producer's committed rows, if it has any.
    pub fn committed<D: Database>(
        tx: &mut Tx<'_, '_, D>,
        producer: &str,
    ) -> Result<Option<Self>, Fault> {
        let sql = "SELECT id FROM oncewire_outbox WHERE producer = $1 ORDER BY id DESC LIMIT 1";
        Ok(tx.int(sql, &[Value::Text(producer)])?.map(|last| Self { after: i64::MIN, last }))
    }
}

/// The rows that one transaction has added to `oncewire_log`.
#[derive(Default)]
pub(super) struct Numbered {
    /// The seq before their first op.
    pub after: u64,
    pub at_us: i64,
    pub clock: Vec<u8>,
    pub rows: Vec<Packed>,
}

impl Numbered {
    /// The seq of their last op.
    pub fn last(&self) -> u64 {
        self.after + self.rows.iter().map(|packed| packed.count).sum::<u64>()
    }

    /// Each row's `after_seq` and `last_seq`, and its ops.
    pub fn rows(&self) -> impl Iterator<Item = ([u64; 2], &[u8])> {
        self.rows.iter().scan(self.after, |head, packed| {
            let after = std::mem::replace(head, *head + packed.count);
            Some(([after, *head], &packed.bytes[..]))
        })
    }
}

/// A producer's row as this node last read or wrote it.
///
/// Every write is a compare-and-set on it. A node that takes over begins by changing the state, so
/// from then on its predecessor can write nothing. A restored backup is found in the same way.
#[derive(Default)]
pub(super) struct ProducerRow {
    pub name: String,
    pub head: u64,
    pub state: Vec<u8>,
    /// Whether the tables are known to have the latest revision. They may get it at any time.
    is_current: bool,
}

impl ProducerRow {
    pub fn read<D: Database>(tx: &mut Tx<'_, '_, D>, name: &str) -> Result<Self, Fault> {
        let mut stored = Self { name: name.into(), ..Self::default() };
        let sql = "SELECT head, state FROM oncewire_producers WHERE producer = $1";
        tx.query(sql, &[Value::Text(name)], |row| {
            stored.head = row.int(0)?.try_into()?;
            stored.state = row.bytes(1)?.unwrap_or_default().into();
            Ok(false)
        })?;
        Ok(stored)
    }

    pub fn check<D: Database>(&self, tx: &mut Tx<'_, '_, D>) -> Result<(), Fault> {
        let stored = Self::read(tx, &self.name)?;
        let is_same = stored.head == self.head && stored.state == self.state;
        if is_same { Ok(()) } else { Err(CHANGED.into()) }
    }

    fn is_current<D: Database>(&mut self, tx: &mut Tx<'_, '_, D>) -> Result<bool, Fault> {
        self.is_current = self.is_current || tx.is_current()?;
        Ok(self.is_current)
    }

    /// The caller notes the new values once the transaction has committed.
    fn write<D: Database>(
        &mut self,
        tx: &mut Tx<'_, '_, D>,
        head: u64,
        state: Option<&[u8]>,
    ) -> Result<(), Fault> {
        const SET: &str = "UPDATE oncewire_producers SET head = $4, state = coalesce($5, state)";
        const WHERE: &str = " WHERE producer = $1 AND head = $2 AND state = $3";
        // Raising `writes` tells the table's trigger that this node knows of headers.
        let sql = if self.is_current(tx)? {
            const_format::concatcp!(SET, ", writes = writes + 1", WHERE)
        } else {
            const_format::concatcp!(SET, WHERE)
        };
        let values = [
            Value::Text(&self.name),
            Value::count(self.head),
            Value::bytes(&self.state),
            Value::count(head),
            Value::Bytes(state),
        ];
        if tx.execute(sql, &values)? == 1 { Ok(()) } else { Err(CHANGED.into()) }
    }

    pub fn write_state<D: Database>(
        &mut self,
        tx: &mut Tx<'_, '_, D>,
        state: &[u8],
    ) -> Result<(), Fault> {
        if self.state.is_empty() {
            let sql = "INSERT INTO oncewire_producers (producer, head, state) VALUES ($1, 0, $2) \
                ON CONFLICT (producer) DO NOTHING";
            tx.execute(sql, &[Value::Text(&self.name), Value::bytes(&[])])?;
        }
        self.write(tx, self.head, Some(state))
    }

    /// Numbers the next rows of a pass. Returns them, and what is left of the pass.
    pub fn number<D: Database>(
        &mut self,
        tx: &mut Tx<'_, '_, D>,
        ids: Ids,
        is_causal: bool,
    ) -> Result<(Numbered, Option<Ids>), Fault> {
        let has_headers = self.is_current(tx)?;
        let (producer, after) = (Value::Text(&self.name), Value::Int(ids.after));
        let (mut rows, mut last_id, mut len) = (Vec::<Packed>::new(), ids.after, 0);
        let sql = if has_headers { D::NEXT_ROWS_WITH_HEADERS } else { D::NEXT_ROWS };
        tx.query(sql, &[producer, after, Value::Int(ids.last), Value::count(MAX_ROWS)], |row| {
            let (key, payload) = (row.bytes(1)?, row.bytes(2)?.unwrap_or_default());
            let headers = if has_headers { headers_of(row)? } else { Vec::new() };
            while !rows.last_mut().is_some_and(|packed| packed.push(key, &headers, payload)) {
                rows.push(Packed::default());
            }
            last_id = row.int(0)?;
            len += key.map_or(0, <[u8]>::len) + headers.len() + payload.len();
            Ok(len < MAX_BYTES)
        })?;
        let delete = "DELETE FROM oncewire_outbox WHERE producer = $1 AND id > $2 AND id <= $3";
        let deleted = tx.execute(delete, &[producer, after, Value::Int(last_id)])?;
        if deleted != rows.iter().map(|packed| packed.count).sum::<u64>() {
            return Err(CHANGED.into());
        }
        self.write(tx, self.head + deleted, None)?;

        let clock =
            if is_causal { packing::pack_clock(&positions::merged(tx)?) } else { Vec::new() };
        let numbered = Numbered { after: self.head, at_us: micros(SystemTime::now()), clock, rows };
        for (seqs, ops) in numbered.rows() {
            let insert = "INSERT INTO oncewire_log (producer, after_seq, last_seq, numbered_us, clock, ops) \
                VALUES ($1, $2, $3, $4, $5, $6)";
            let ([after, last], now) = (seqs.map(Value::count), Value::Int(numbered.at_us));
            let [clock, ops] = [&numbered.clock, ops].map(Value::bytes);
            tx.execute(insert, &[Value::Text(&self.name), after, last, now, clock, ops])?;
        }
        Ok((numbered, (deleted > 0 && last_id < ids.last).then_some(Ids { after: last_id, ..ids })))
    }
}

/// The table refuses headers that cannot be sent, but its checks can be got round.
fn headers_of(row: &dyn Row) -> Result<Vec<u8>, Fault> {
    let id = row.int(0)?;
    headers::of_outbox_row(row.bytes(3)?, row.int(4)?, row.int(5)?).map_err(|reason| {
        format!(
            "the headers of row {id} in oncewire_outbox cannot be sent ({reason}): correct that row"
        )
        .into()
    })
}
