//! How to reach a server.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use oncewire::Fault;
use postgres::config::SslMode;
use postgres::{Client, Config, NoTls};

/// So that a server which has vanished is noticed within about a quarter of a minute.
const SILENCE: Duration = Duration::from_secs(5);

/// The way to a PostgreSQL database. A URL or a `key=value` string converts into it.
///
/// With `sslmode` set to `require`, `verify-ca` or `verify-full`, the server's certificate and name are
/// checked against `sslrootcert`, or else the system's roots. By default TLS is used if that check
/// passes, and otherwise not. `PGPASSWORD` is used if the string has no password.
#[derive(Clone)]
pub struct Postgres(Arc<dyn Fn() -> Result<Client, Fault> + Send + Sync>);

impl Postgres {
    /// Leaves connecting to the caller, as for a client certificate or a password that changes.
    pub fn with(connect: impl Fn() -> Result<Client, Fault> + Send + Sync + 'static) -> Self {
        Self(Arc::new(connect))
    }

    pub(crate) fn client(&self) -> Result<Client, Fault> {
        self.0()
    }
}

impl<S: AsRef<str>> From<S> for Postgres {
    fn from(url: S) -> Self {
        let url = url.as_ref().to_owned();
        Self::with(move || connect(&url))
    }
}

/// An error of the client says little without its source. Neither holds the password.
pub(crate) fn explain(error: postgres::Error) -> Fault {
    match std::error::Error::source(&error) {
        Some(cause) => format!("{error}: {cause}").into(),
        None => error.into(),
    }
}

/// Takes out a setting that the client does not know, and returns the rest and its value.
fn extract<'a>(url: &'a str, key: &str) -> (String, Option<&'a str>) {
    let is_start = |&(at, _): &(usize, _)| at == 0 || url[..at].ends_with(['?', '&', ' ']);
    let Some((at, _)) = url.match_indices(key).find(is_start) else { return (url.into(), None) };
    let (value, rest) =
        url[at + key.len()..].split_once(['&', ' ']).unwrap_or((&url[at + key.len()..], ""));
    (format!("{}{rest}", &url[..at]).trim_end_matches(['?', '&']).into(), Some(value))
}

fn connect(url: &str) -> Result<Client, Fault> {
    let (rest, roots) = extract(url, "sslrootcert=");
    let rest = rest
        .replace("sslmode=verify-full", "sslmode=require")
        .replace("sslmode=verify-ca", "sslmode=require");
    let mut config: Config = rest
        .parse()
        .map_err(|error| format!("{}: write postgres://USER@HOST/DATABASE", explain(error)))?;
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    let patience = config.get_connect_timeout().copied().unwrap_or(SILENCE);
    config
        .connect_timeout(patience)
        .tcp_user_timeout(3 * SILENCE)
        .keepalives_idle(SILENCE)
        .keepalives_interval(SILENCE);
    let failed = |fault| format!("cannot connect to PostgreSQL: {fault}").into();
    match (secure(&config, roots), config.get_ssl_mode()) {
        (Err(first), SslMode::Prefer) => {
            config.ssl_mode(SslMode::Disable).connect(NoTls).map_err(|error| {
                let second = explain(error).to_string();
                failed(if second == first.to_string() {
                    second
                } else {
                    format!("{first}; and without TLS, {second}")
                })
            })
        }
        (client, _) => client.map_err(|fault| failed(fault.to_string())),
    }
}

#[cfg(feature = "tls")]
fn secure(config: &Config, roots: Option<&str>) -> Result<Client, Fault> {
    config.connect(crate::tls::connector(roots)?).map_err(explain)
}

#[cfg(not(feature = "tls"))]
fn secure(config: &Config, _: Option<&str>) -> Result<Client, Fault> {
    config.connect(NoTls).map_err(explain)
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::extract;

    #[test]
    fn a_setting_is_taken_out_of_either_form_of_string() {
        for (url, rest) in [
            ("postgres://h/d?k=v", "postgres://h/d"),
            ("postgres://h/d?k=v&a=b", "postgres://h/d?a=b"),
            ("ok=1 k=v a=b", "ok=1 a=b"),
        ] {
            assert_eq!(extract(url, "k="), (rest.into(), Some("v")));
        }
    }
}
