//! RabbitMQ: a stream on three nodes, over its own protocol.

use std::mem::ManuallyDrop;
use std::path::Path;

use anyhow::{Result, ensure};
use rabbitmq_stream_client::types::{LeaderLocator, Message};
use rabbitmq_stream_client::{NoDedup, Producer};

use super::cluster::Cluster;
use super::measure::Writer;
use crate::clients::rabbitmq_stream::environment;

/// Dropping a producer blocks the thread until the server answers, which on one thread is for ever.
/// So its connection is left to end with the runtime.
pub struct Streams(ManuallyDrop<Producer<NoDedup>>);

impl Writer for Streams {
    /// Of 1 KiB each, they just fit in a frame.
    const BATCH: usize = 900;

    fn start(dir: &Path) -> Result<Cluster> {
        Cluster::rabbitmq(dir, true)
    }

    async fn create(ports: &[u16], log: &str) -> Result<usize> {
        environment(ports[0])
            .await?
            .stream_creator()
            .leader_locator(LeaderLocator::ClientLocal)
            .create(log)
            .await?;
        Ok(0)
    }

    /// The client goes on to whichever server leads.
    async fn connect(port: u16, log: &str) -> Result<Self> {
        let builder = environment(port).await?.producer().batch_size(Self::BATCH);
        Ok(Self(ManuallyDrop::new(builder.build(log).await?)))
    }

    async fn write(&mut self, payload: &[u8], count: usize) -> Result<()> {
        let messages = (0..count).map(|_| Message::builder().body(payload).build());
        let confirms = self.0.batch_send_with_confirm(messages.collect()).await?;
        ensure!(
            confirms.len() == count && confirms.iter().all(|it| it.confirmed()),
            "a message was refused"
        );
        Ok(())
    }
}
