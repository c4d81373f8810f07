//! A read and a compare-and-set, as etcd's requests.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oncewire::Fault;
use oncewire::replica::Arbiter;
use serde_json::json;

use crate::gateway::{Gateway, Repeat};

/// Keeps the record of each replica set under one key, from [`Etcd::connect`](crate::Etcd::connect).
pub struct EtcdArbiter {
    gateway: Gateway,
    prefix: String,
}

impl EtcdArbiter {
    pub(crate) fn new(gateway: Gateway, prefix: String) -> Self {
        Self { gateway, prefix }
    }

    fn key(&self, set: &str) -> String {
        STANDARD.encode(format!("{}{set}", self.prefix))
    }
}

/// The gateway leaves out every field that is empty or false.
impl Arbiter for EtcdArbiter {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        let reply =
            self.gateway.call("kv/range", &json!({ "key": self.key(set) }), Repeat::Safe)?;
        let value = reply["kvs"].get(0).map(|found| found["value"].as_str().unwrap_or_default());
        Ok(value.map(|value| STANDARD.decode(value)).transpose()?)
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        let key = self.key(set);
        let comparison = match expected {
            None => json!({ "key": key, "target": "CREATE", "create_revision": "0" }),
            Some(value) => {
                json!({ "key": key, "target": "VALUE", "value": STANDARD.encode(value) })
            }
        };
        let put = json!({ "request_put": { "key": key, "value": STANDARD.encode(new) } });
        let request = json!({ "compare": [comparison], "success": [put] });
        Ok(self.gateway.call("kv/txn", &request, Repeat::Never)?["succeeded"] == true)
    }
}

impl fmt::Debug for EtcdArbiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdArbiter").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
