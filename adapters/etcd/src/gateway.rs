//! Requests to etcd's JSON gateway, at whichever endpoint answers.

use std::io::ErrorKind;

use oncewire::Fault;
use serde_json::{Value, json};

/// The gRPC status with which etcd refuses a token that has expired, or that another member gave out.
const UNAUTHENTICATED: u64 = 16;
const MAX_REPLY: u64 = 1 << 20;

pub(crate) struct Gateway {
    agent: ureq::Agent,
    /// The first is the one in use.
    urls: Vec<String>,
    user: Option<[String; 2]>,
    token: Option<String>,
}

/// Whether a request that may have been carried out can be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repeat {
    Safe,
    Never,
}

struct Failure {
    text: String,
    /// Whether etcd has certainly not carried the request out.
    is_unsent: bool,
}

impl Gateway {
    pub fn new(agent: ureq::Agent, urls: Vec<String>, user: Option<[String; 2]>) -> Self {
        Self { agent, urls, user, token: None }
    }

    pub fn call(&mut self, path: &str, request: &Value, repeat: Repeat) -> Result<Value, Fault> {
        let mut failures = Vec::new();
        for _ in 0..self.urls.len() {
            let Failure { text, is_unsent } = match self.call_logged_in(path, request) {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            failures.push(format!("etcd at {}: {text}", self.urls[0]));
            self.urls.rotate_left(1);
            if !is_unsent && repeat == Repeat::Never {
                break;
            }
        }
        // In one order, so that the same trouble always reads the same.
        failures.sort();
        Err(failures.join("; ").into())
    }

    fn call_logged_in(&mut self, path: &str, request: &Value) -> Result<Value, Failure> {
        let had_token = self.token.is_some();
        self.log_in()?;
        match self.post(path, request) {
            Err(_) if had_token && self.token.is_none() => self.call_logged_in(path, request),
            outcome => outcome,
        }
    }

    fn log_in(&mut self) -> Result<(), Failure> {
        if let (Some([name, password]), None) = (&self.user, &self.token) {
            let request = json!({ "name": name, "password": password });
            let reply = self.post("auth/authenticate", &request);
            let reply = reply.map_err(|failure| Failure { is_unsent: true, ..failure })?;
            self.token = reply["token"].as_str().map(String::from);
        }
        Ok(())
    }

    /// Drops the token if etcd refuses that.
    fn post(&mut self, path: &str, request: &Value) -> Result<Value, Failure> {
        let post = self.agent.post(format!("{}/v3/{path}", self.urls[0]));
        let post = self.token.iter().fold(post, |post, token| post.header("Authorization", token));
        let mut response = post.send(request.to_string())?;
        let body = response.body_mut().with_config().limit(MAX_REPLY).read_to_vec()?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        // Every reply of etcd's has a header, which tells it from that of some other server.
        if response.status().is_success() && reply["header"].is_object() {
            return Ok(reply);
        }
        let is_unsent = reply["code"].as_u64() == Some(UNAUTHENTICATED);
        self.token.take_if(|_| is_unsent);
        let text = match reply["message"].as_str() {
            Some(message) => message.escape_debug().take(300).collect(),
            None => format!(
                "its answer, {}, is not etcd's: check the address and TLS",
                response.status()
            ),
        };
        Err(Failure { text, is_unsent })
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        let is_unsent = match &error {
            ureq::Error::Io(error) => error.kind() == ErrorKind::ConnectionRefused,
            ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => true,
            _ => false,
        };
        let is_late = matches!(error, ureq::Error::Timeout(_));
        Self {
            text: if is_late { "it does not answer in time".into() } else { error.to_string() },
            is_unsent,
        }
    }
}
