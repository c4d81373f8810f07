//! Measures what waits in the outbox and what the log holds, at a bounded cost for each look.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use oncewire::Fault;

use crate::database::{Database, Value};
use crate::session::Tx;

/// The most rows that one look counts.
const MAX_COUNTED: i64 = 20_000;
/// A producer whose rows wait, and of which nothing has been numbered for so long, has no server.
const UNSERVED_AFTER: Duration = Duration::from_secs(5);

/// Each producer that has rows in the outbox, with its head. It leaps through the index from name to name.
const WAITING_PRODUCERS: &str = "WITH RECURSIVE names (name) AS (\
        SELECT min(producer) FROM oncewire_outbox UNION ALL \
        SELECT (SELECT min(producer) FROM oncewire_outbox WHERE producer > name) FROM names WHERE name IS NOT NULL) \
    SELECT name, coalesce((SELECT head FROM oncewire_producers WHERE producer = name), 0) \
    FROM names WHERE name IS NOT NULL LIMIT 32";

#[derive(Default)]
pub(super) struct Gauges {
    /// The bytes of the log's ops up to the seq `measured_to`.
    log_bytes: u64,
    measured_to: u64,
    /// The head of each other producer whose rows wait, and since when it has stood there.
    others: BTreeMap<String, (i64, Instant)>,
}

/// Beyond [`MAX_COUNTED`] it gives the span of the rows' ids, which may count other producers' too.
pub(super) fn waiting_rows<D: Database>(
    tx: &mut Tx<'_, '_, D>,
    producer: &str,
) -> Result<u64, Fault> {
    let count = "SELECT count(*) FROM (SELECT 1 FROM oncewire_outbox WHERE producer = $1 LIMIT $2) AS waiting";
    let span = "SELECT (SELECT max(id) FROM oncewire_outbox WHERE producer = $1) \
        - (SELECT min(id) FROM oncewire_outbox WHERE producer = $1) + 1";
    let rows = match tx.int(count, &[Value::Text(producer), Value::Int(MAX_COUNTED)])? {
        Some(MAX_COUNTED) => tx.int(span, &[Value::Text(producer)])?,
        rows => rows,
    };
    Ok(rows.unwrap_or(0) as u64)
}

impl Gauges {
    /// A long log takes several looks to add up.
    pub fn log_bytes<D: Database>(
        &mut self,
        tx: &mut Tx<'_, '_, D>,
        producer: &str,
    ) -> Result<u64, Fault> {
        let sql = "SELECT coalesce(sum(len), 0), coalesce(max(last_seq), $2) FROM (\
            SELECT length(ops) AS len, last_seq FROM oncewire_log \
            WHERE producer = $1 AND last_seq > $2 ORDER BY last_seq LIMIT $3) AS unmeasured";
        let values =
            [Value::Text(producer), Value::count(self.measured_to), Value::Int(MAX_COUNTED)];
        tx.query(sql, &values, |row| {
            self.log_bytes += row.int(0)? as u64;
            self.measured_to = row.int(1)? as u64;
            Ok(false)
        })?;
        Ok(self.log_bytes)
    }

    pub fn note_trimmed(&mut self, last_seq: u64, bytes: u64) {
        if last_seq <= self.measured_to {
            self.log_bytes = self.log_bytes.saturating_sub(bytes);
        }
    }

    /// The other producers whose rows nobody numbers, each with the count of its rows.
    pub fn unserved<D: Database>(
        &mut self,
        tx: &mut Tx<'_, '_, D>,
        own: &str,
    ) -> Result<Vec<(String, u64)>, Fault> {
        let before = std::mem::take(&mut self.others);
        tx.query(WAITING_PRODUCERS, &[], |row| {
            let (name, head) = (row.text(0)?, row.int(1)?);
            let unmoved = before.get(name).filter(|(old_head, _)| *old_head == head);
            self.others.insert(name.into(), unmoved.copied().unwrap_or((head, Instant::now())));
            Ok(true)
        })?;
        self.others
            .iter()
            .filter(|(name, (_, since))| *name != own && since.elapsed() >= UNSERVED_AFTER)
            .map(|(name, _)| Ok((name.clone(), waiting_rows(tx, name)?)))
            .collect()
    }
}
