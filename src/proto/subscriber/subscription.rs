//! One subscription at its consumer: which batches it accepts, and what it reports.

use crate::base::buffer::Chunk;
use crate::error::LinkError;
use crate::proto::batch::CheckedBatch;
use crate::proto::peer::StreamId;
use crate::proto::roster;
use crate::wire::{FrameHeader, Name, Position, Progress, Report, Roster, RosterEntry, Stall};

pub(in crate::proto) struct Subscription {
    id: StreamId,
    /// The position that the next batch must follow.
    expected: Position,
    /// Granted and not yet used. Any positive credit admits one batch.
    credit: i64,
    last_report: Report,
    /// The header of a batch has arrived, and its body has not.
    is_receiving: bool,
    /// The holder's synced mark, if it sends what lies beyond that.
    synced: Option<Position>,
    roster: Roster,
}

impl Subscription {
    pub fn new(id: StreamId, from: Position) -> Self {
        Self {
            id,
            expected: from,
            credit: 0,
            last_report: Report::default(),
            is_receiving: false,
            synced: None,
            roster: Roster::new(),
        }
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    pub fn is_receiving(&self) -> bool {
        self.is_receiving
    }

    pub fn synced(&self) -> Option<Position> {
        self.synced
    }

    pub fn handle_synced(&mut self, mark: Position) {
        self.synced = Some(mark);
    }

    /// Decides on a batch by its header, before any memory is reserved for it.
    pub fn handle_header(&mut self, header: &FrameHeader) -> Result<(), LinkError> {
        CheckedBatch::check_len(header)?;
        if self.credit <= 0 {
            return Err(LinkError::Violation("it sent a batch without credit"));
        }
        self.is_receiving = true;
        Ok(())
    }

    pub fn handle_body(
        &mut self,
        header: &FrameHeader,
        body: Chunk,
    ) -> Result<CheckedBatch, LinkError> {
        let batch = CheckedBatch::new(header, body, Some(self.expected))?;
        self.credit -= batch.charge as i64;
        self.expected = batch.to;
        self.is_receiving = false;
        Ok(batch)
    }

    /// Applies the changes, and returns the roster as it stands then.
    pub fn handle_roster(
        &mut self,
        changes: Vec<(Name, Option<RosterEntry>)>,
    ) -> Result<&Roster, LinkError> {
        roster::apply_changes(&mut self.roster, changes)?;
        Ok(&self.roster)
    }

    /// A report, if it would say anything new. `room` is the consumer's window less the batches that it holds.
    pub fn poll_report(
        &mut self,
        progress: Progress,
        room: i64,
        stall: Option<&Stall>,
    ) -> Option<Report> {
        let credit = (room - self.credit).clamp(0, u32::MAX.into());
        let last = &self.last_report;
        if credit == 0 && progress == last.progress && stall == last.stall.as_ref() {
            return None;
        }
        self.credit += credit;
        self.last_report = Report { progress, credit: credit as u32, stall: stall.cloned() };
        Some(self.last_report.clone())
    }
}
