//! The keys of the advisory locks, as SQL, and the eviction of holders that have gone silent.
//!
//! Each key depends on a table's oid, so that tables in different schemas have different locks.

use std::time::Duration;

use oncewire::Fault;
use postgres::GenericClient;
use postgres::types::Type;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::explain;

/// Held by the session that serves the producer `$1`.
pub const PRODUCER: &str = "hashtextextended($1, 'oncewire_outbox'::regclass::oid::bigint)";
/// Held by that producer's listener while it sleeps, and shared by the transactions that do not notify it.
pub const ASLEEP: &str = "hashtextextended($1, -1 - 'oncewire_outbox'::regclass::oid::bigint)";
/// Shared by the transactions that do notify it.
pub const NOTIFYING: &str =
    "hashtextextended($1, 4294967296 + 'oncewire_outbox'::regclass::oid::bigint)";
/// Held by the transaction that fills the inbox.
pub const INBOX: &str = "'oncewire_inbox'::regclass::oid::bigint";

/// Shared by the transactions of a consumer's sinks, only so that they can be found.
pub fn consumer(name: &str) -> String {
    format!("('oncewire_clock'::regclass::oid::bigint # {})", xxh3_64(name.as_bytes()) >> 1)
}

/// Ends the connections that hold a lock which meets `condition`, and whose clients have kept the
/// server waiting for `silence`. Returns whether there were any.
///
/// The condition may use the lock's `key` and `mode`, and `name` as `$1`. Connections of roles that
/// this one may not end are left to the server's keepalives.
pub fn evict(
    client: &mut impl GenericClient,
    condition: &str,
    name: &str,
    silence: Duration,
) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() \
         AND pid <> pg_backend_pid() AND wait_event_type = 'Client' \
         AND state_change < clock_timestamp() - make_interval(secs => $2) \
         AND pg_has_role(usesysid, 'USAGE') AND pid IN (\
            SELECT pid FROM (SELECT pid, mode, classid::bigint << 32 | objid::bigint AS key FROM pg_locks \
            WHERE locktype = 'advisory' AND objsubid = 1 AND granted) AS held WHERE {condition})"
    );
    let values = [(&name as _, Type::TEXT), (&silence.as_secs_f64() as _, Type::FLOAT8)];
    Ok(!client.query_typed(&sql, &values).map_err(explain)?.is_empty())
}
