//! Connection settings as libpq's users give them: in a string, a service file, and the environment.
//!
//! The client's own parser knows few of libpq's keywords, and none of its other sources.

mod passfile;
mod syntax;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use oncewire::Fault;

pub use self::passfile::Passfile;

/// Each keyword that is understood, with the variable that stands in for it.
const KEYWORDS: [(&str, Option<&str>); 38] = [
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("client_encoding", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_retries", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("requiressl", Some("PGREQUIRESSL")),
    ("service", Some("PGSERVICE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", None),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// Demands that this client cannot enforce, each with the values that demand nothing.
const UNENFORCEABLE: [(&str, &[&str]); 5] = [
    ("gssencmode", &["disable", "prefer"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("sslcertmode", &["disable", "allow"]),
    ("sslcrldir", &[]),
];

/// The value of each keyword. The string comes first, then its service, and then the environment.
pub struct Settings(BTreeMap<&'static str, String>);

impl Settings {
    pub fn resolve(text: &str) -> Result<Self, Fault> {
        let mut settings = Self(BTreeMap::new());
        let given = syntax::parse(text)
            .map_err(|reason| format!("{reason}: write postgres://USER@HOST/DATABASE"))?;
        settings.fill_in(given)?;
        if let Some(service) = settings.0.get("service").cloned().or(env::var("PGSERVICE").ok())
            && !service.is_empty()
        {
            settings.fill_in(read_service(&service)?)?;
        }
        for (keyword, variable) in KEYWORDS {
            if let Some(value) = variable.and_then(env::var_os) {
                let value = value.into_string().map_err(|_| format!("{keyword} is not UTF-8"))?;
                settings.0.entry(keyword).or_insert(value);
            }
        }
        for (keyword, harmless) in UNENFORCEABLE {
            if settings.get(keyword).is_some_and(|value| !harmless.contains(&value)) {
                return Err(format!("oncewire cannot enforce that {keyword}: leave it out").into());
            }
        }
        Ok(settings)
    }

    /// Adds the keywords that have no value yet. Of two in the list, the later counts.
    fn fill_in(&mut self, pairs: Vec<(String, String)>) -> Result<(), Fault> {
        for (name, value) in pairs.into_iter().rev() {
            let Some((keyword, _)) = KEYWORDS.iter().find(|(keyword, _)| *keyword == name) else {
                // What is no keyword may be part of a password that should have been quoted.
                let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
                let name = if is_plain { &name } else { "…" };
                return Err(format!("the connection option `{name}` is not supported").into());
            };
            self.0.entry(keyword).or_insert(value);
        }
        Ok(())
    }

    /// An empty value stands for the default.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The file that a keyword names, or else the default one in the home directory if that exists.
    pub fn file(&self, keyword: &str, default: &str) -> Option<PathBuf> {
        let default = || Some(env::home_dir()?.join(default)).filter(|path| path.exists());
        self.get(keyword).map(PathBuf::from).or_else(default)
    }
}

/// The settings in a service's section of the user's service file, or else of the system's.
fn read_service(name: &str) -> Result<Vec<(String, String)>, Fault> {
    let own = env::var_os("PGSERVICEFILE")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".pg_service.conf")));
    let system = env::var_os("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
    let paths =
        Vec::from_iter(own.into_iter().chain([PathBuf::from(system).join("pg_service.conf")]));
    for path in paths.iter().filter(|path| path.exists()) {
        let unreadable = |reason| format!("cannot read the service file {path:?}: {reason}");
        let text = read_text(path).map_err(|error| unreadable(error.to_string()))?;
        if let Some(pairs) = syntax::section(&text, name).map_err(unreadable)? {
            return Ok(pairs);
        }
    }
    Err(format!("the service {name:?} is in none of {paths:?}: check its name").into())
}

/// Reads a small file of settings, less the mark that some editors put first.
fn read_text(path: &std::path::Path) -> std::io::Result<String> {
    let about = path.metadata()?;
    if !about.is_file() || about.len() > 1 << 20 {
        return Err(std::io::Error::other("it must be a plain file of at most 1 MiB"));
    }
    Ok(fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
}
