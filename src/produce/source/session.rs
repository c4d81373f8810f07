//! What is done with a source while it is open: looking for ops, answering fetches, saving and trimming.

use std::collections::BTreeMap;
use std::sync::Weak;

use super::interface::Source;
use super::page::Page;
use crate::base::fault::Fault;
use crate::base::time::Now;
use crate::log::{Fetch, Fetched, LagSample, SourcedLog};
use crate::wire::record::put_skip;
use crate::wire::{Cause, Clock, History, Position, Seq};

/// An open source with its log. After any error the source has to be opened again.
pub(super) struct Session<'a> {
    pub source: &'a mut dyn Source,
    pub log: &'a mut SourcedLog,
}

/// Whether any fetch has been answered, and whether any answer reached the head.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Answered {
    Nobody,
    Behind,
    AtHead,
}

impl Session<'_> {
    /// Returns whether there are new ops.
    pub fn advance(&mut self) -> Result<bool, Fault> {
        let (old, head) = (self.log.head(), self.source.advance()?);
        if head < old {
            return Err(format!("it has gone back from op {old} to op {head}").into());
        }
        self.log.extend(head);
        Ok(head > old)
    }

    pub fn trim(&mut self, freed: Seq) -> Result<(), Fault> {
        self.source.trim(freed).map(|gone| self.log.note_trimmed(gone))
    }

    /// Returns whether the store could take it.
    pub fn save(&mut self) -> Result<bool, Fault> {
        self.log.save(|state| self.source.save(state))
    }

    pub fn answer_fetches(&mut self) -> Result<Answered, Fault> {
        let (fetches, mut answered) = (self.log.take_fetches(), Answered::Nobody);
        if !fetches.is_empty() {
            let history = self.log.log().history();
            for fetch in fetches.iter().filter_map(Weak::upgrade) {
                let answer = self.answer(&fetch, &history)?;
                let is_at_head = answer.as_ref().is_ok_and(|&(_, end)| end >= history.head);
                answered =
                    answered.max(if is_at_head { Answered::AtHead } else { Answered::Behind });
                self.log.answer(&fetch, answer);
            }
        }
        Ok(answered)
    }

    /// Looks up when the next op of each consumer that lags was appended. One that has not moved
    /// costs no read, and nor does one that stands where another does.
    pub fn sample_lags(&mut self) -> Result<(), Fault> {
        let log = self.log.log().clone();
        let (history, taken_us) = (log.history(), Now::read().wall_us);
        let (mut times, mut positions) = (BTreeMap::new(), Vec::new());
        for (name, known) in &log.lock().registry.consumers {
            times.extend(known.lag_sample.map(|old| (old.committed, old.next_appended_us)));
            positions.push((name.clone(), known.progress.committed.seq));
        }
        for (name, committed) in positions {
            let is_behind = (history.base.seq..history.head.seq).contains(&committed);
            if is_behind && !times.contains_key(&committed) {
                let (_, _, first_us) =
                    self.read(&history, history.at(committed), committed.plus(1))?;
                times.insert(committed, first_us.unwrap_or(0));
            }
            if let Some(known) = log.lock().registry.consumers.get_mut(&name) {
                known.lag_sample = is_behind.then(|| LagSample {
                    committed,
                    next_appended_us: times[&committed],
                    taken_us,
                });
            }
        }
        Ok(())
    }

    fn answer(&mut self, fetch: &Fetch, history: &History) -> Result<Fetched, Fault> {
        if let Some(since_us) = fetch.since_us {
            let (mut records, start) = (Vec::new(), self.find(since_us, history)?);
            put_skip(&mut records, &Clock::default(), fetch.after, start);
            return Ok(Ok((records, start)));
        }
        if fetch.after < history.base {
            return Ok(Err(Cause::Gap { position: fetch.after, base: history.base }));
        }
        self.read(history, fetch.after, history.head.seq).map(|(records, to, _)| Ok((records, to)))
    }

    /// Returns the records, the position after them, and when the first op was appended.
    fn read(
        &mut self,
        history: &History,
        after: Position,
        limit: Seq,
    ) -> Result<(Vec<u8>, Position, Option<u64>), Fault> {
        let mut page = Page::new(self.log.log().producer(), history, after, limit);
        if page.wants_ops() {
            self.source.read(after.seq, &mut page)?;
            page.first_us.ok_or_else(|| {
                format!("it has no op {}, which it has not trimmed", after.seq.plus(1))
            })?;
        }
        Ok((page.records, page.position, page.first_us))
    }

    /// The position before the first op that was appended at or after a time.
    fn find(&mut self, since_us: u64, history: &History) -> Result<Position, Fault> {
        let (mut low, mut high) = (history.base.seq.0, history.head.seq.0);
        while low < high {
            let middle = Seq(low.midpoint(high));
            if self.read(history, history.at(middle), middle.plus(1))?.2 < Some(since_us) {
                low = middle.0 + 1;
            } else {
                high = middle.0;
            }
        }
        Ok(history.at(Seq(low)))
    }
}
