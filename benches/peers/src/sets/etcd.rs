//! etcd, through its JSON gateway. A batch is one transaction.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::measure::Writer;

pub struct Etcd {
    agent: ureq::Agent,
    port: u16,
}

impl Etcd {
    /// It runs on another thread, so that it can be given up.
    async fn call(&self, path: &str, request: Value) -> Result<Value> {
        let post = self.agent.post(format!("http://127.0.0.1:{}/v3/{path}", self.port));
        let reply = tokio::task::spawn_blocking(move || {
            post.send(request.to_string())?.body_mut().read_to_vec()
        });
        Ok(serde_json::from_slice(&reply.await??)?)
    }
}

impl Writer for Etcd {
    /// The most that a transaction may have by default.
    const BATCH: usize = 128;

    fn start(dir: &Path) -> Result<Cluster> {
        Cluster::start(dir, |number, port, peers| {
            let all = Vec::from_iter(
                (0..).zip(peers).map(|(it, port)| format!("{it}=http://127.0.0.1:{port}")),
            );
            let [client, peer] =
                [port, peers[number]].map(|port| format!("http://127.0.0.1:{port}"));
            format!(
                "etcd --name {number} --listen-client-urls {client} --advertise-client-urls {client} \
                --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster {}",
                all.join(",")
            )
        })
    }

    /// It has only the one log.
    async fn create(ports: &[u16], log: &str) -> Result<usize> {
        let mut leaders = Vec::new();
        for &port in ports {
            let mut etcd = Self::connect(port, log).await?;
            // After a write through it, a server knows the leader.
            etcd.write(b"", 1).await?;
            let status = etcd.call("maintenance/status", json!({})).await?;
            leaders.push(status["leader"] == status["header"]["member_id"]);
        }
        leaders.iter().position(|&leads| leads).context("none leads")
    }

    async fn connect(port: u16, _: &str) -> Result<Self> {
        let config =
            ureq::Agent::config_builder().timeout_global(Some(Duration::from_secs(5))).proxy(None);
        Ok(Self { agent: config.build().into(), port })
    }

    async fn write(&mut self, payload: &[u8], count: usize) -> Result<()> {
        let value = BASE64_STANDARD.encode(payload);
        let put = |key: usize| json!({ "requestPut": { "key": BASE64_STANDARD.encode(key.to_string()), "value": value } });
        self.call("kv/txn", json!({ "success": Value::from_iter((0..count).map(put)) }))
            .await
            .map(drop)
    }
}
