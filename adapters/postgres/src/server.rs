//! How to reach a server.

use std::error::Error;
use std::fmt;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use oncewire::Fault;
use oncewire_sql::Unreachable;
use postgres::error::SqlState;
use postgres::{Client, Config, NoTls};

/// So that a server which has vanished is noticed within about a quarter of a minute.
const SILENCE: Duration = Duration::from_secs(5);
/// An attempt to connect cannot be cancelled, so no more are begun while about so many are under way.
const MAX_HUNG: usize = 64;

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
        let attempts = Arc::new(());
        Self::with(move || {
            let (config, roots) = parse(&url)?;
            // The client's own timeout ends with the TCP connection, and a server may then say nothing.
            let patience = 2 * config.get_connect_timeout().copied().unwrap_or(SILENCE);
            let (attempt, (answer, answered)) = (attempts.clone(), mpsc::channel());
            if Arc::strong_count(&attempt) <= MAX_HUNG {
                let connect =
                    move || drop((answer.send(connect(config, roots.as_deref())), attempt));
                thread::Builder::new().name("oncewire-connect".into()).spawn(connect)?;
            }
            let client = answered
                .recv_timeout(patience)
                .unwrap_or_else(|_| Err(Unreachable("the server does not answer".into()).into()));
            client.map_err(|fault| {
                let text = format!("cannot connect to PostgreSQL: {fault}");
                if fault.is::<Unreachable>() { Unreachable(text).into() } else { text.into() }
            })
        })
    }
}

/// An error of the client says little without its source. Neither holds the password.
pub(crate) fn explain(error: postgres::Error) -> Fault {
    let text = error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"));
    match error.source() {
        _ if is_unreachable(&error) => Unreachable(text).into(),
        Some(_) => text.into(),
        None => error.into(),
    }
}

fn is_unreachable(error: &postgres::Error) -> bool {
    const NOT_NOW: [SqlState; 3] =
        [SqlState::CANNOT_CONNECT_NOW, SqlState::ADMIN_SHUTDOWN, SqlState::TOO_MANY_CONNECTIONS];
    // TLS reports a certificate that it does not trust as invalid data, and waiting does not mend that.
    let network = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    error.is_closed()
        || error.code().is_some_and(|code| NOT_NOW.contains(code))
        || network.is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidData)
}

/// Takes out a setting that the client does not know, and returns the rest and its value.
fn extract<'a>(url: &'a str, key: &str) -> (String, Option<&'a str>) {
    let is_start = |&(at, _): &(usize, _)| at == 0 || url[..at].ends_with(['?', '&', ' ']);
    let Some((at, _)) = url.match_indices(key).find(is_start) else { return (url.into(), None) };
    let (value, rest) =
        url[at + key.len()..].split_once(['&', ' ']).unwrap_or((&url[at + key.len()..], ""));
    (format!("{}{rest}", &url[..at]).trim_end_matches(['?', '&']).into(), Some(value))
}

/// Returns the settings, and the file of trusted certificates if it names one.
fn parse(url: &str) -> Result<(Config, Option<String>), Fault> {
    let (mut rest, roots) = extract(url, "sslrootcert=");
    for (theirs, ours) in
        [("verify-full", "require"), ("verify-ca", "require"), ("allow", "prefer")]
    {
        rest = rest.replace(&format!("sslmode={theirs}"), &format!("sslmode={ours}"));
    }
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
    Ok((
        config,
        roots.map(|path| percent_encoding::percent_decode_str(path).decode_utf8_lossy().into()),
    ))
}

#[cfg(feature = "tls")]
fn connect(mut config: Config, roots: Option<&str>) -> Result<Client, Fault> {
    use postgres::config::SslMode;

    match config.connect(crate::tls::connector(roots)?).map_err(explain) {
        Err(first) if config.get_ssl_mode() == SslMode::Prefer => {
            config.ssl_mode(SslMode::Disable).connect(NoTls).map_err(explain).map_err(|second| {
                // Why TLS failed matters only to a server that insists on it.
                if second.to_string().contains("encryption") {
                    format!("{second}; and with TLS, {first}").into()
                } else {
                    second
                }
            })
        }
        client => client,
    }
}

#[cfg(not(feature = "tls"))]
fn connect(config: Config, _: Option<&str>) -> Result<Client, Fault> {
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
