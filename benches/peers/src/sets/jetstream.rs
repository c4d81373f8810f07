//! NATS JetStream: a stream on file with three replicas.

use std::path::Path;

use anyhow::{Context, Result};
use async_nats::Subject;
use async_nats::jetstream::{self, stream};
use bytes::Bytes;

use super::cluster::Cluster;
use super::measure::Writer;

pub struct Jetstream {
    context: jetstream::Context,
    subject: Subject,
}

impl Writer for Jetstream {
    const BATCH: usize = 1000;

    fn start(dir: &Path) -> Result<Cluster> {
        Cluster::start(dir, |number, port, routes| {
            let all = Vec::from_iter(routes.iter().map(|port| format!("nats://127.0.0.1:{port}")));
            format!(
                "nats-server -a 127.0.0.1 -p {port} -js -sd . --server_name {number} --cluster_name sets --cluster {} --routes {}",
                all[number],
                all.join(",")
            )
        })
    }

    async fn create(ports: &[u16], log: &str) -> Result<usize> {
        let config = stream::Config { name: log.into(), num_replicas: 3, ..Default::default() };
        let stream = Self::connect(ports[0], log).await?.context.create_stream(config).await?;
        let leader =
            stream.cached_info().cluster.as_ref().and_then(|cluster| cluster.leader.as_ref());
        Ok(leader.context("the stream has no leader")?.parse()?)
    }

    async fn connect(port: u16, log: &str) -> Result<Self> {
        let context = jetstream::new(async_nats::connect(format!("127.0.0.1:{port}")).await?);
        Ok(Self { context, subject: log.into() })
    }

    async fn write(&mut self, payload: &[u8], count: usize) -> Result<()> {
        let (payload, mut acks) = (Bytes::copy_from_slice(payload), Vec::new());
        for _ in 0..count {
            acks.push(self.context.publish(self.subject.clone(), payload.clone()).await?);
        }
        for ack in acks {
            ack.await?;
        }
        Ok(())
    }
}
