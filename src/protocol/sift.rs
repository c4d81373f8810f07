//! Applies a consumer's filter to the records that would be sent to it.

use crate::wire::record::{self, Kind, Records};
use crate::wire::{Clock, Filter, Ops, Position, put_thinned_group};

/// Checked records from `from`, with a skip mark for each run that has no wanted op.
///
/// A mark carries what its ops depend on, as the ops after them do not say it again. A group with
/// some wanted ops stays one record, so that they are still committed together.
pub(crate) fn sift(filter: &Filter, bytes: &[u8], from: Position) -> Vec<u8> {
    let (mut out, mut records) = (Vec::new(), Records::new(bytes, from));
    let (mut sent, mut folded, mut wanted) = (from, Clock::default(), Vec::new());
    loop {
        let rest = records.rest;
        let Some(record) = records.next() else { break };
        let whole = &rest[..record.len()];
        wanted.clear();
        wanted
            .extend(Ops::new("", Records::new(whole, record.before)).map(|op| filter.passes(&op)));
        if record.has_ops() && !wanted.contains(&true) {
            folded.fold(record.clock);
            continue;
        }
        if sent < record.before {
            record::put_skip(&mut out, &folded, sent, record.before);
            folded.clear();
        }
        if wanted.contains(&false) {
            let mut own = Clock::default();
            own.fold(record.clock);
            record::put(&mut out, Kind::Group, &own, record.before, record.appended_us(), |body| {
                put_thinned_group(body, record.body, wanted.iter().copied());
            });
        } else {
            out.extend_from_slice(whole);
        }
        sent = record.after;
    }
    if sent < records.position {
        record::put_skip(&mut out, &folded, sent, records.position);
    }
    out
}
