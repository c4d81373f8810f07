//! Causal order: batches are cut where an op has to wait, and long waits are reported.

use std::mem;
use std::time::Instant;

use super::Schedule;
use crate::consume::Batch;
use crate::consume::lane::{LONG_WAIT, unmet};
use crate::consume::scheduler::Urgency;
use crate::consume::track::{Entry, State};
use crate::event::Event;
use crate::status::{Stall, StallCause};
use crate::wire::record::Kind;
use crate::wire::{Cause, Clock, Halt, MAX_CLOCK, Name, Position, Start};

impl Schedule {
    /// Queues a batch that holds more than ops.
    ///
    /// Only ops wait. What a skip mark, a snapshot or the start of a subscription depends on is
    /// owed by the next op.
    pub(super) fn receive_mixed(&mut self, index: usize, mut batch: Batch, charge: usize) {
        let whole = batch.share();
        let (mut needs, mut clock, mut len) = (Vec::new(), Clock::default(), 0);
        let is_piece = whole.records().next().is_some_and(|first| first.kind == Kind::Piece);
        for record in whole.records() {
            self.tracks[index].owed.fold(record.clock);
            if record.has_ops() && !self.tracks[index].owed.is_empty() {
                let owed = mem::take(&mut self.tracks[index].owed);
                let Some(awaited) = self.awaited(&owed) else { return self.give_up(index, charge) };
                // What is committed already costs no cut. Anything else might in turn be waiting for
                // the ops before this one.
                if record.before > batch.from()
                    && awaited
                        .iter()
                        .any(|&(other, position)| self.tracks[other].progress.committed < position)
                {
                    let front = batch.split_at(mem::take(&mut len), record.before);
                    self.enqueue(index, front, 0, mem::take(&mut needs), mem::take(&mut clock));
                }
                for (other, position) in awaited {
                    match needs.iter_mut().find(|(known, _)| *known == other) {
                        Some((_, old)) => *old = position.max(*old),
                        None => needs.push((other, position)),
                    }
                }
                if clock.is_empty() { clock = owed } else { clock.merge(&owed) }
            }
            len += record.len();
        }
        if self.tracks[index].owed.encoded_len() > MAX_CLOCK
            || is_piece && whole.ops().next().is_some()
        {
            self.give_up(index, charge);
        } else if is_piece {
            let clock = self.tracks[index].owed.clone();
            self.push(Entry { batch, track: index, charge, state: State::Piece, needs, clock });
        } else if batch.to() > batch.from() {
            self.enqueue(index, batch, charge, needs, clock);
        } else {
            self.tracks[index].release(charge);
            self.tell(index, Urgency::Now);
        }
    }

    /// The entries that name a producer which the consumer follows, even one never heard of. The
    /// rest are only passed on. Fails at the limit on either.
    fn awaited(&mut self, owed: &Clock) -> Option<Vec<(usize, Position)>> {
        let mut awaited = Vec::new();
        for (producer, position) in owed.iter() {
            if self.retired.contains(producer) {
            } else if self.rules.patterns.matches(producer) {
                let index = self.track_of(producer)?;
                // A producer that is short of the seq to start at gives no position to wait for.
                let is_passed_over = self.tracks[index].progress.received == Position::START
                    && matches!(self.start_in(producer), Start::Seq(first) if position.seq < first);
                awaited.extend((!is_passed_over).then_some((index, position)));
            } else {
                self.passed_on.raise(producer, position);
            }
        }
        (self.passed_on.encoded_len() <= MAX_CLOCK).then_some(awaited)
    }

    fn give_up(&mut self, index: usize, charge: usize) {
        let track = &mut self.tracks[index];
        track.release(charge);
        let halt = Halt::new(
            track.producer.clone(),
            Cause::TooManyDependencies { first: track.progress.received.seq.plus(1) },
        );
        self.doom(index, halt, None);
    }

    /// Stops waiting for a producer's ops, and has that stored.
    pub fn retire(&mut self, producer: &Name, now: Instant) {
        if self.retired.insert(producer.clone()) {
            self.reinstated.remove(producer);
            self.find(producer).into_iter().for_each(|index| self.tracks[index].is_retired = true);
            self.passed_on.retain(|other, _| other != producer);
            self.lanes[0].retire_at = Some(now);
            self.urgency = Urgency::Now;
        }
    }

    /// Undoes [`Self::retire`] for the ops that arrive from now on, and has that stored.
    pub fn reinstate(&mut self, producer: &Name, now: Instant) {
        if !self.retired.remove(producer) {
            return;
        }
        self.reinstated.insert(producer.clone());
        if let Some(index) = self.find(producer) {
            let track = &mut self.tracks[index];
            track.is_retired = false;
            if let Some(clock) = &self.rules.node_clock {
                clock.merge(&self.rules.consumer, [(producer, track.taken)].into_iter());
            }
        }
        self.lanes[0].retire_at = Some(now);
        self.urgency = Urgency::Now;
    }

    pub(super) fn report_long_waits(&mut self, lane: usize, now: Instant) {
        for turn in 0..self.lanes[lane].queued.len() {
            let index = self.lanes[lane].queued[turn];
            if self.tracks[index].long_wait_at.take_if(|&mut at| now >= at).is_none() {
                continue;
            }
            let track = &self.tracks[index];
            let Some((other, position)) =
                track.queue.front().and_then(|entry| unmet(entry, &self.tracks))
            else {
                continue;
            };
            let event = Event::Waiting {
                consumer: self.rules.consumer.to_string(),
                producer: track.producer.to_string(),
                seq: track.taken.seq.plus(1),
                on_producer: self.tracks[other].producer.to_string(),
                on_seq: position.seq,
            };
            let (track, stall) = (
                &mut self.tracks[index],
                Some(Stall::new(StallCause::MissingDependency, event.to_string())),
            );
            track.long_wait_at = Some(now + LONG_WAIT);
            if mem::replace(&mut track.stall, stall.clone()) != stall {
                self.events.emit(event);
                self.tell(index, Urgency::Now);
            }
        }
    }
}
