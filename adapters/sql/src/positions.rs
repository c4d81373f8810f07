//! The table `oncewire_clock`: each consumer's checkpoint, a row for each entry.

use std::collections::{BTreeMap, BTreeSet};

use oncewire::{Advance, Checkpoint, Epoch, Fault, Filter, Group, Position, Seq};

use crate::database::{Database, Row, Value};
use crate::session::Tx;

/// What a row says of its producer.
const POSITION: i64 = 0;
const INHERITED: i64 = 1;
const RETIRED: i64 = 2;

const INSERT: &str = "INSERT INTO oncewire_clock (consumer, producer, kind, term, ordinal, seq) \
    VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (consumer, producer, kind) DO";

fn entry(row: &dyn Row) -> Result<(String, i64, Position), Fault> {
    let epoch = Epoch { term: row.int(2)?.try_into()?, ordinal: row.int(3)? as u64 };
    Ok((row.text(0)?.into(), row.int(1)?, Position { epoch, seq: Seq(row.int(4)? as u64) }))
}

fn numbers(Position { epoch, seq }: Position) -> [Value<'static>; 3] {
    [epoch.term.into(), epoch.ordinal, seq.0].map(Value::count)
}

fn row<'a>(consumer: &'a str, producer: &'a str, kind: i64, position: Position) -> [Value<'a>; 6] {
    let [term, ordinal, seq] = numbers(position);
    [Value::Text(consumer), Value::Text(producer), Value::Int(kind), term, ordinal, seq]
}

/// Returns the stored filter too.
pub(crate) fn load<D: Database>(
    tx: &mut Tx<'_, '_, D>,
    consumer: &str,
) -> Result<(Checkpoint, Filter), Fault> {
    let (mut positions, mut inherited, mut retired, mut filter) =
        (Vec::new(), Vec::new(), Vec::new(), Filter::new());
    let name = [Value::Text(consumer)];
    tx.query(
        "SELECT producer, kind, term, ordinal, seq FROM oncewire_clock WHERE consumer = $1",
        &name,
        |row| {
            match entry(row)? {
                (producer, POSITION, position) => positions.push((producer, position)),
                (producer, INHERITED, position) => inherited.push((producer, position)),
                (producer, ..) => retired.push(producer),
            }
            Ok(true)
        },
    )?;
    tx.query(
        "SELECT filter FROM oncewire_consumers WHERE consumer = $1 AND filter IS NOT NULL",
        &name,
        |row| {
            filter = row
                .bytes(0)?
                .and_then(Filter::from_bytes)
                .ok_or("the consumer's stored filter is damaged")?;
            Ok(false)
        },
    )?;
    Ok((Checkpoint::from_parts(positions, inherited, retired, &filter)?, filter))
}

/// Moves a position only from where it is believed to be. Coming first in its transaction, this
/// locks out a second copy of the consumer before any effect.
pub(crate) fn advance<D: Database>(
    tx: &mut Tx<'_, '_, D>,
    consumer: &str,
    advance: &Advance,
) -> Result<(), Fault> {
    let new = row(consumer, advance.producer(), POSITION, advance.to());
    let changed = if advance.from() == Position::START {
        tx.execute(const_format::concatcp!(INSERT, " NOTHING"), &new)?
    } else {
        let sql = "UPDATE oncewire_clock SET term = $4, ordinal = $5, seq = $6 WHERE consumer = $1 \
            AND producer = $2 AND kind = $3 AND term = $7 AND ordinal = $8 AND seq = $9";
        tx.execute(sql, &[&new[..], &numbers(advance.from())].concat())?
    };
    if changed != 1 {
        return Err(format!(
            "its position in {:?} has moved: another copy of it may be running",
            advance.producer()
        )
        .into());
    }
    Ok(())
}

/// Stores the rest of what a group changes. `known` is this sink's view once it is committed.
pub(crate) fn note<D: Database>(
    tx: &mut Tx<'_, '_, D>,
    consumer: &str,
    group: &Group<'_>,
    known: &Checkpoint,
) -> Result<(), Fault> {
    const RAISE: &str = const_format::concatcp!(
        INSERT,
        " UPDATE SET term = excluded.term, ordinal = excluded.ordinal, seq = excluded.seq \
         WHERE (excluded.term, excluded.ordinal, excluded.seq) \
         > (oncewire_clock.term, oncewire_clock.ordinal, oncewire_clock.seq)"
    );
    for (producer, position) in
        group.inherited().filter(|&(producer, position)| position > known.position(producer))
    {
        tx.execute(RAISE, &row(consumer, producer, INHERITED, position))?;
    }
    for producer in group.forgotten() {
        let sql = "DELETE FROM oncewire_clock WHERE consumer = $1 AND producer = $2";
        tx.execute(sql, &[Value::Text(consumer), Value::Text(producer)])?;
    }
    for producer in group.retired() {
        tx.execute(RAISE, &row(consumer, producer, RETIRED, Position::START))?;
    }
    for producer in group.reinstated() {
        let sql = "DELETE FROM oncewire_clock WHERE consumer = $1 AND producer = $2 AND kind = $3";
        tx.execute(sql, &[Value::Text(consumer), Value::Text(producer), Value::Int(RETIRED)])?;
    }
    Ok(())
}

/// What the database's consumers have committed, and all that those ops depend on.
pub(crate) fn merged<D: Database>(
    tx: &mut Tx<'_, '_, D>,
) -> Result<BTreeMap<String, Position>, Fault> {
    let (mut clock, mut retired) = (BTreeMap::<String, Position>::new(), BTreeSet::new());
    tx.query("SELECT producer, kind, term, ordinal, seq FROM oncewire_clock", &[], |row| {
        match entry(row)? {
            (producer, RETIRED, _) => _ = retired.insert(producer),
            (producer, _, position) => {
                _ = clock
                    .entry(producer)
                    .and_modify(|old| *old = position.max(*old))
                    .or_insert(position)
            }
        }
        Ok(true)
    })?;
    clock.retain(|producer, position| position.seq > Seq(0) && !retired.contains(producer));
    Ok(clock)
}
