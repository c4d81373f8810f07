//! RabbitMQ, with a queue for each consumer behind a fanout exchange.
//!
//! Transient messages have no confirms and no acknowledgements. The others have both, many at a time.

use std::time::Duration;

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::{
    BasicAckArguments, BasicConsumeArguments, BasicPublishArguments, BasicQosArguments, Channel,
    ConfirmSelectArguments, ConsumerMessage, ExchangeDeclareArguments, QueueBindArguments,
    QueueDeclareArguments, QueueDeleteArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, FieldTable, Nack, Return};
use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

use super::Client;
use super::runtime::{self, Runtime};
use crate::contender::Contender;
use crate::script::Burst;
use crate::seat::Seat;
use crate::trial::Trial;

const PREFETCH: u16 = 1000;
const ACK_EVERY: u64 = 100;
const MAX_UNCONFIRMED: u64 = 1000;

pub struct Rabbitmq {
    channel: Channel,
    _connection: Connection,
    runtime: Runtime,
    is_durable: bool,
    route: BasicPublishArguments,
    published: u64,
    confirmed: watch::Receiver<u64>,
    deliveries: Option<mpsc::UnboundedReceiver<ConsumerMessage>>,
}

/// Notes the highest confirm. A refusal shows as a message that is never delivered.
pub struct Confirms(pub watch::Sender<u64>);

#[async_trait::async_trait]
impl ChannelCallback for Confirms {
    async fn close(
        &mut self,
        _: &Channel,
        close: CloseChannel,
    ) -> Result<(), amqprs::error::Error> {
        eprintln!("RabbitMQ closed the channel: {close}");
        std::process::exit(1)
    }
    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), amqprs::error::Error> {
        Ok(())
    }
    async fn flow(&mut self, _: &Channel, is_active: bool) -> Result<bool, amqprs::error::Error> {
        Ok(is_active)
    }
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        self.0.send_modify(|highest| *highest = ack.delivery_tag().max(*highest));
    }
    async fn publish_nack(&mut self, _: &Channel, _: Nack) {}
    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {}
}

pub async fn connect(port: u16) -> Result<(Connection, Channel)> {
    let connection =
        Connection::open(&OpenConnectionArguments::new("127.0.0.1", port, "guest", "guest"))
            .await?;
    let channel = connection.open_channel(None).await?;
    Ok((connection, channel))
}

fn administer<T>(
    port: u16,
    work: impl AsyncFnOnce(&Connection, &Channel) -> Result<T>,
) -> Result<T> {
    let session = async {
        let (connection, channel) = connect(port).await?;
        let result = work(&connection, &channel).await?;
        channel.close().await?;
        connection.close().await?;
        Ok(result)
    };
    let limited = async { tokio::time::timeout(Duration::from_secs(20), session).await };
    runtime::new()?.block_on(limited).context("RabbitMQ does not answer")?
}

pub fn version(port: u16) -> Result<String> {
    administer(port, async |connection, _| {
        Ok(format!("RabbitMQ {}", connection.server_properties().version()))
    })
}

pub fn prepare(trial: &Trial) -> Result<()> {
    let kind = if trial.contender == Contender::RabbitmqQuorum { "quorum" } else { "classic" };
    administer(trial.server_port, async |_, channel| {
        for (topic, queues) in trial.topics() {
            channel
                .exchange_declare(
                    ExchangeDeclareArguments::new(topic, "fanout").durable(true).finish(),
                )
                .await?;
            for queue in queues.map(|queue| format!("{topic}-{queue}")) {
                let mut table = FieldTable::new();
                table.insert("x-queue-type".try_into()?, kind.into());
                channel
                    .queue_declare(
                        QueueDeclareArguments::durable_client_named(&queue)
                            .arguments(table)
                            .finish(),
                    )
                    .await?;
                channel.queue_bind(QueueBindArguments::new(&queue, topic, "")).await?;
            }
        }
        Ok(())
    })
}

pub fn clear(trial: &Trial) -> Result<()> {
    administer(trial.server_port, async |_, channel| {
        for (topic, queues) in trial.topics() {
            for queue in queues {
                channel
                    .queue_delete(QueueDeleteArguments::new(&format!("{topic}-{queue}")))
                    .await?;
            }
        }
        Ok(())
    })
}

impl Client for Rabbitmq {
    fn open(seat: &Seat) -> Result<Self> {
        let (runtime, trial, [output, input]) = (runtime::new()?, &seat.trial, seat.topics());
        let (is_durable, (confirms, confirmed)) =
            (trial.contender != Contender::RabbitmqTransient, watch::channel(0));
        let (_connection, channel) = runtime.block_on(connect(trial.server_port))?;
        let deliveries = runtime.block_on(async {
            channel.register_callback(Confirms(confirms)).await?;
            if is_durable {
                channel.confirm_select(ConfirmSelectArguments::default()).await?;
                channel.basic_qos(BasicQosArguments::new(0, PREFETCH, false)).await?;
            }
            let Some(topic) = input else { return anyhow::Ok(None) };
            let mut consume = BasicConsumeArguments::new(&format!("{topic}-{}", seat.queue()), "");
            Ok(Some(channel.basic_consume_rx(consume.manual_ack(is_durable).finish()).await?.1))
        })?;
        // The default exchange is the quickest way to a single queue.
        let route = match (output.unwrap_or_default(), trial.case.copies()) {
            (topic, 1) => BasicPublishArguments::new("", &format!("{topic}-0")),
            (topic, _) => BasicPublishArguments::new(topic, ""),
        };
        Ok(Self {
            channel,
            _connection,
            runtime,
            is_durable,
            route,
            published: 0,
            confirmed,
            deliveries,
        })
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<()> {
        let properties = BasicProperties::default().with_persistence(self.is_durable).finish();
        self.runtime.block_on(async {
            for message in burst {
                self.channel
                    .basic_publish(properties.clone(), message.into(), self.route.clone())
                    .await?;
                self.published += 1;
                if self.is_durable {
                    self.confirmed
                        .wait_for(|confirmed| confirmed + MAX_UNCONFIRMED > self.published)
                        .await?;
                }
            }
            Ok(())
        })
    }

    fn flush(&mut self) -> Result<()> {
        // One that is about to receive runs the connection's tasks then.
        if self.deliveries.is_none() {
            runtime::turn(&self.runtime);
        }
        Ok(())
    }

    fn rest(&mut self, time: Duration) -> Result<()> {
        runtime::rest(&self.runtime, time);
        Ok(())
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8])) -> Result<()> {
        let deliveries = self.deliveries.as_mut().context("this seat has no input")?;
        self.runtime.block_on(async {
            let mut next = Some(deliveries.recv().await.context("the consumer has ended")?);
            while let Some(ConsumerMessage { deliver, content, .. }) = next {
                each(&content.unwrap_or_default());
                let tag = deliver.context("a delivery has no tag")?.delivery_tag();
                if self.is_durable && tag % ACK_EVERY == 0 {
                    self.channel.basic_ack(BasicAckArguments::new(tag, true)).await?;
                }
                next = deliveries.try_recv().ok();
            }
            Ok(())
        })
    }
}
