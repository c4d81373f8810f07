//! iceoryx2: publish and subscribe in shared memory, where a full subscriber holds up its publisher.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;

use super::{Client, let_messages_gather};
use crate::case::Case;
use crate::process::wait_for;
use crate::script::Burst;
use crate::seat::Seat;
use crate::trial::Trial;

/// What a subscriber's queue holds.
const QUEUE_BYTES: usize = 1 << 20;
const AT_HAND: usize = 1024;

pub struct Iceoryx2 {
    publisher: Option<Publisher<ipc::Service, [u8], ()>>,
    subscriber: Option<Subscriber<ipc::Service, [u8], ()>>,
    is_stream: bool,
    _node: Node<ipc::Service>,
}

/// It begins the names of a trial's files in `/dev/shm`.
fn prefix(trial: &Trial) -> String {
    format!("peers{}_", trial.memory_dir.file_name().unwrap_or_default().display())
}

/// Processes that are killed leave their memory behind.
pub fn clear(trial: &Trial) -> Result<()> {
    for entry in fs::read_dir("/dev/shm")?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix(trial).as_bytes()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

impl Client for Iceoryx2 {
    fn open(seat: &Seat) -> Result<Self> {
        let (mut config, size, [output, input]) =
            (Config::default(), seat.trial.case.size(), seat.topics());
        config.global.prefix = FileName::new(prefix(&seat.trial).as_bytes())?;
        config
            .global
            .set_root_path(&Path::new(seat.trial.memory_dir.as_os_str().as_encoded_bytes())?);
        let node = NodeBuilder::new().config(&config).create::<ipc::Service>()?;
        let open = |topic: &str| {
            let service = node.service_builder(&topic.try_into()?).publish_subscribe::<[u8]>();
            let service = service.max_publishers(1).max_subscribers(1).history_size(0);
            let service = service.subscriber_max_buffer_size(QUEUE_BYTES / size);
            anyhow::Ok(service.enable_safe_overflow(false).open_or_create()?)
        };
        let subscribe = |topic| anyhow::Ok(open(topic)?.subscriber_builder().create()?);
        let subscriber = input.map(subscribe).transpose()?;
        let publish = |topic| {
            let service = open(topic)?;
            wait_for("a subscriber", Duration::MAX, || {
                Ok((service.dynamic_config().number_of_subscribers() > 0).then_some(()))
            })?;
            let publisher = service.publisher_builder().initial_max_slice_len(size);
            anyhow::Ok(
                publisher
                    .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
                    .create()?,
            )
        };
        let publisher = output.map(publish).transpose()?;
        let is_stream = matches!(seat.trial.case, Case::Stream { .. });
        Ok(Self { publisher, subscriber, is_stream, _node: node })
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<()> {
        let publisher = self.publisher.as_ref().context("this seat has no output")?;
        for message in burst {
            publisher.loan_slice_uninit(message.len())?.write_from_slice(message).send()?;
        }
        Ok(())
    }

    /// A publisher drops what does not fit until the subscriber has connected to it, which a look does.
    fn rest(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.subscriber.iter().try_for_each(|subscriber| subscriber.has_samples().map(drop))?;
        while start.elapsed() < time {}
        Ok(())
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8])) -> Result<()> {
        let subscriber = self.subscriber.as_ref().context("this seat has no input")?;
        let mut taken = 0;
        while taken < if self.is_stream { AT_HAND } else { 1 } {
            match subscriber.receive()? {
                Some(sample) => {
                    each(sample.payload());
                    taken += 1;
                }
                None if self.is_stream => {
                    let_messages_gather();
                    break;
                }
                None => {}
            }
        }
        Ok(())
    }
}
