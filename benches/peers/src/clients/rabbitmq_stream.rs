//! A RabbitMQ stream for each topic, over its own protocol. Every consumer reads it from the start.

use std::mem::ManuallyDrop;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt};
use rabbitmq_stream_client::types::{Message, OffsetSpecification};
use rabbitmq_stream_client::{Consumer, Environment, NoDedup, Producer};

use super::Client;
use super::runtime::{self, Runtime};
use crate::script::Burst;
use crate::seat::Seat;
use crate::trial::Trial;

/// A batch must fit a frame of 1 MiB.
const MAX_BATCH_BYTES: usize = 900 << 10;
const MAX_BATCH: usize = 1000;

pub struct RabbitmqStream {
    /// Dropping either would block the one thread that has to hear the server's answer.
    producer: Option<ManuallyDrop<Producer<NoDedup>>>,
    consumer: Option<ManuallyDrop<Consumer>>,
    runtime: Runtime,
}

pub async fn environment(port: u16) -> Result<Environment> {
    Ok(Environment::builder().host("127.0.0.1").port(port).build().await?)
}

fn for_each_stream(
    trial: &Trial,
    act: impl AsyncFn(&Environment, &str) -> Result<()>,
) -> Result<()> {
    runtime::new()?.block_on(async {
        let server = environment(trial.server_port).await?;
        for (topic, _) in trial.topics() {
            act(&server, topic).await?;
        }
        Ok(())
    })
}

pub fn prepare(trial: &Trial) -> Result<()> {
    for_each_stream(trial, async |server, topic| Ok(server.stream_creator().create(topic).await?))
}

pub fn clear(trial: &Trial) -> Result<()> {
    for_each_stream(trial, async |server, topic| Ok(server.delete_stream(topic).await?))
}

impl Client for RabbitmqStream {
    fn open(seat: &Seat) -> Result<Self> {
        let (runtime, [output, input]) = (runtime::new()?, seat.topics());
        let server = runtime.block_on(environment(seat.trial.server_port))?;
        let batch = MAX_BATCH.min(MAX_BATCH_BYTES / seat.trial.case.size());
        let produce = |topic| runtime.block_on(server.producer().batch_size(batch).build(topic));
        let consume = |topic| {
            runtime.block_on(server.consumer().offset(OffsetSpecification::First).build(topic))
        };
        Ok(Self {
            producer: output.map(produce).transpose()?.map(ManuallyDrop::new),
            consumer: input.map(consume).transpose()?.map(ManuallyDrop::new),
            runtime,
        })
    }

    /// A refusal shows as a message that is never delivered.
    fn send(&mut self, burst: Burst<'_>) -> Result<()> {
        let producer = self.producer.as_ref().context("this seat has no output")?;
        let messages = burst.map(|message| Message::builder().body(message).build()).collect();
        Ok(self.runtime.block_on(producer.batch_send(messages, |_| async {}))?)
    }

    fn flush(&mut self) -> Result<()> {
        // One that is about to receive runs the connection's tasks then.
        if self.consumer.is_none() {
            runtime::turn(&self.runtime);
        }
        Ok(())
    }

    fn rest(&mut self, time: Duration) -> Result<()> {
        runtime::rest(&self.runtime, time);
        Ok(())
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8])) -> Result<()> {
        let consumer = self.consumer.as_mut().context("this seat has no input")?;
        self.runtime.block_on(async {
            let mut next = Some(consumer.next().await.context("the consumer has ended")?);
            while let Some(delivery) = next {
                each(delivery?.message().data().unwrap_or_default());
                next = consumer.next().now_or_never().flatten();
            }
            Ok(())
        })
    }
}
