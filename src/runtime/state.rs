//! Everything that a node's handles share with its loop.

use std::sync::Arc;

use parking_lot::Mutex;

use super::tasks::TaskTable;
use crate::channel::ChannelTable;
use crate::consume::ConsumerTable;
use crate::context::Context;
use crate::produce::SourceTable;
use crate::replica::ReplicaTable;
use crate::status::queue::QueueTable;
use crate::transport::{Scope, Tls};

pub(crate) struct NodeState {
    pub context: Arc<Context>,
    pub consumers: Arc<ConsumerTable>,
    pub channels: Arc<ChannelTable>,
    pub sources: Arc<SourceTable>,
    pub replicas: Arc<ReplicaTable>,
    #[cfg_attr(not(any(feature = "admin", feature = "jobs")), allow(dead_code))]
    pub queues: QueueTable,
    pub tasks: Arc<TaskTable>,
    pub tls: Mutex<Option<Tls>>,
    pub scope: Scope,
    /// Whether the application decides what each peer may do.
    pub has_rules: bool,
}

impl NodeState {
    pub fn new(
        context: Arc<Context>,
        tls: Option<Tls>,
        scope: Scope,
        has_rules: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            consumers: ConsumerTable::new(context.clone()),
            channels: ChannelTable::new(context.clone()),
            sources: Arc::default(),
            replicas: Arc::default(),
            queues: QueueTable::default(),
            tasks: TaskTable::new(context.bell().clone()),
            tls: Mutex::new(tls),
            scope,
            has_rules,
            context,
        })
    }

    /// Ends whatever the loop has left, including what it never heard of.
    pub fn close(&self) {
        self.tasks.stop_all();
        self.consumers.close_all();
        self.channels.close_all();
        self.context.logs().close();
        self.context.events().health().peers.clear();
        self.context.events().close();
        self.context.executor().close();
    }
}
