//! The producer's side of hand-back: asking every peer for the unsynced ops that a ring has lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batch::CheckedBatch;
use super::connection::Connections;
use super::peer::ConnectionId;
use crate::base::buffer::Chunk;
use crate::error::LinkError;
use crate::log::Recall;
use crate::wire::record::Records;
use crate::wire::{FrameHeader, Message, Name, Position};

#[derive(Default)]
pub(super) struct Recalls {
    /// A recall has one stream number on every link.
    open: BTreeMap<u32, Arc<Recall>>,
    last_stream: u32,
}

impl Recalls {
    pub fn add(&mut self, recall: Arc<Recall>, connections: &mut Connections) {
        self.last_stream = self.last_stream.wrapping_add(1);
        connections.broadcast(&request(self.last_stream, &recall), |origin| !origin.is_local());
        self.open.insert(self.last_stream, recall);
    }

    pub fn remove(&mut self, recall: &Arc<Recall>, connections: &mut Connections) {
        for (stream, _) in self.open.extract_if(.., |_, open| Arc::ptr_eq(open, recall)) {
            connections.broadcast(&Message::Recalled { stream }, |origin| !origin.is_local());
        }
    }

    pub fn handle_link_up(&self, id: ConnectionId, connections: &mut Connections) {
        self.open
            .iter()
            .for_each(|(&stream, recall)| connections.send(id, &request(stream, recall)));
    }

    /// `None` for what has crossed the end of its recall.
    pub fn producer(&self, stream: u32) -> Option<&Name> {
        self.open.get(&stream).map(|recall| recall.producer())
    }

    pub fn handle_batch(&self, header: &FrameHeader, body: Chunk) -> Result<(), LinkError> {
        let batch = CheckedBatch::new(header, body, None)?;
        if let Some(recall) = self.open.get(&header.stream()) {
            recall.take_back(Records::new(&batch.records, batch.from));
        }
        Ok(())
    }

    pub fn handle_returned(&self, stream: u32, consumer: &Name, position: Position) {
        if let Some(recall) = self.open.get(&stream) {
            recall.observe(position);
            recall.note_answer(consumer);
        }
    }

    /// Notes how far a peer has got in a producer.
    pub fn observe(&self, producer: &Name, position: Position) {
        let matching = self.open.values().filter(|recall| recall.producer() == producer);
        matching.for_each(|recall| recall.observe(position));
    }
}

impl Drop for Recalls {
    fn drop(&mut self) {
        self.open.values().for_each(|recall| recall.cancel());
    }
}

fn request(stream: u32, recall: &Recall) -> Message {
    Message::Recall { stream, producer: recall.producer().clone(), position: recall.head() }
}
