//! RabbitMQ: a quorum queue on three nodes, with confirms.

use std::path::Path;

use amqprs::channel::{
    BasicPublishArguments, Channel, ConfirmSelectArguments, QueueDeclareArguments,
};
use amqprs::connection::Connection;
use amqprs::{BasicProperties, FieldTable};
use anyhow::Result;
use tokio::sync::watch;

use super::cluster::Cluster;
use super::measure::Writer;
use crate::clients::rabbitmq::{Confirms, connect};

pub struct Quorum {
    channel: Channel,
    _connection: Connection,
    route: BasicPublishArguments,
    published: u64,
    confirmed: watch::Receiver<u64>,
}

impl Writer for Quorum {
    const BATCH: usize = 250;

    fn start(dir: &Path) -> Result<Cluster> {
        Cluster::rabbitmq(dir, false)
    }

    async fn create(ports: &[u16], log: &str) -> Result<usize> {
        let ((_connection, channel), mut table) = (connect(ports[0]).await?, FieldTable::new());
        table.insert("x-queue-type".try_into()?, "quorum".into());
        table.insert("x-queue-leader-locator".try_into()?, "client-local".into());
        channel
            .queue_declare(
                QueueDeclareArguments::durable_client_named(log).arguments(table).finish(),
            )
            .await?;
        Ok(0)
    }

    async fn connect(port: u16, log: &str) -> Result<Self> {
        let ((_connection, channel), (confirms, confirmed)) =
            (connect(port).await?, watch::channel(0));
        channel.register_callback(Confirms(confirms)).await?;
        channel.confirm_select(ConfirmSelectArguments::default()).await?;
        Ok(Self {
            channel,
            _connection,
            route: BasicPublishArguments::new("", log),
            published: 0,
            confirmed,
        })
    }

    async fn write(&mut self, payload: &[u8], count: usize) -> Result<()> {
        let properties = BasicProperties::default().with_persistence(true).finish();
        for _ in 0..count {
            self.channel
                .basic_publish(properties.clone(), payload.into(), self.route.clone())
                .await?;
        }
        self.published += count as u64;
        self.confirmed.wait_for(|&confirmed| confirmed >= self.published).await?;
        Ok(())
    }
}
