//! Finds the server that takes writes, trying each address for a limited time.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use oncewire::Fault;
use oncewire_sql::Unreachable;
use postgres::{Client, NoTls};

use crate::error::explain;
use crate::plan::{Host, Plan};

pub const READ_ONLY: &str = "the server takes no writes: it is a standby, or set to be read-only";

/// An attempt cannot be cancelled, so no more are begun on an address while so many hang there.
const MAX_HUNG: usize = 64;

/// The way to a PostgreSQL database. A URL or a `key=value` string converts into it.
///
/// What the string leaves out is taken from where `psql` takes it: the `PG*` variables, the service
/// file, the passfile and `~/.postgresql`. Of several hosts, the first that takes writes is used.
///
/// `sslmode=require` checks the server's certificate and name, as `verify-full` does. libpq's
/// `require`, which encrypts without checking, is called `no-verify` here.
#[derive(Clone)]
pub struct Postgres(Arc<dyn Fn() -> Result<Client, Fault> + Send + Sync>);

impl Postgres {
    /// Leaves connecting to the caller, as for a password that a service hands out.
    pub fn with(connect: impl Fn() -> Result<Client, Fault> + Send + Sync + 'static) -> Self {
        Self(Arc::new(connect))
    }

    pub(crate) fn client(&self) -> Result<Client, Fault> {
        self.0()
    }
}

impl<S: AsRef<str>> From<S> for Postgres {
    fn from(url: S) -> Self {
        let (url, attempts) = (url.as_ref().to_owned(), Attempts::default());
        Self::with(move || {
            connect(&url, &attempts).map_err(|fault| {
                let text = format!("cannot connect to PostgreSQL: {fault}");
                if fault.is::<Unreachable>() { Unreachable(text).into() } else { text.into() }
            })
        })
    }
}

fn connect(url: &str, attempts: &Attempts) -> Result<Client, Fault> {
    let (plan, mut failures) = (Arc::new(Plan::of(url)?), Vec::new());
    for (index, host) in plan.hosts.iter().enumerate() {
        let addresses = look_up(host, plan.timeout, attempts).unwrap_or_else(|fault| {
            failures.push((format!("{:?}", host.name), fault));
            Vec::new()
        });
        for address in addresses {
            let place = match address {
                Some(address) => SocketAddr::new(address, host.port).to_string(),
                None => format!("the socket for port {} in {:?}", host.port, host.name),
            };
            let shared = plan.clone();
            let attempt = move || log_in(&shared, &shared.hosts[index], address);
            match attempts.within(&place, plan.timeout, attempt) {
                Ok(client) => return Ok(client),
                Err(fault) => failures.push((place, fault)),
            }
        }
    }
    let reasons = failures.iter().map(|(place, fault)| format!("at {place}: {fault}"));
    let mut text = Vec::from_iter(reasons).join("; ");
    if failures.iter().all(|(_, fault)| fault.is::<Unreachable>()) {
        return Err(Unreachable(text).into());
    }
    if let Some(problem) = plan.passfile.problem.as_ref().filter(|_| text.contains("password")) {
        text = format!("{text}; {problem}");
    }
    Err(text.into())
}

/// A socket has the one address `None`.
fn look_up(
    host: &Host,
    timeout: Duration,
    attempts: &Attempts,
) -> Result<Vec<Option<IpAddr>>, Fault> {
    if host.is_socket() || host.address.is_some() {
        return Ok(vec![host.address]);
    }
    let name = host.name.clone();
    attempts.within(&host.name, timeout, move || match (name, 0).to_socket_addrs() {
        Ok(found) => Ok(found.map(|address| Some(address.ip())).collect()),
        Err(error) => Err(Unreachable(error.to_string()).into()),
    })
}

fn log_in(plan: &Plan, host: &Host, address: Option<IpAddr>) -> Result<Client, Fault> {
    let config = plan.config(host, address);
    let mut client = if host.is_socket() {
        config.connect(NoTls).map_err(explain)?
    } else {
        plan.tls.connect(config)?
    };
    let sql = "SELECT current_setting('transaction_read_only')::boolean";
    if client.query_typed_one(sql, &[]).and_then(|row| row.try_get(0)).map_err(explain)? {
        return Err(Unreachable(READ_ONLY.into()).into());
    }
    Ok(client)
}

/// Counts the attempts that are under way at each place, by a token that each of them holds.
#[derive(Default)]
struct Attempts(Mutex<BTreeMap<String, Arc<()>>>);

impl Attempts {
    /// The client's own timeout ends with the TCP connection, and a server may then say nothing.
    fn within<T: Send + 'static>(
        &self,
        place: &str,
        timeout: Duration,
        attempt: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let token = {
            let mut places = self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            places.retain(|_, token| Arc::strong_count(token) > 1);
            places.entry(place.into()).or_default().clone()
        };
        let (answer, answered) = mpsc::channel();
        if Arc::strong_count(&token) <= MAX_HUNG {
            let run = move || drop((answer.send(attempt()), token));
            oncewire::spawn_helper("oncewire-connect", run)?;
        } else {
            drop(answer);
        }
        let silence = |_| Err(Unreachable("the server does not answer".into()).into());
        answered.recv_timeout(timeout).unwrap_or_else(silence)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").finish_non_exhaustive()
    }
}
