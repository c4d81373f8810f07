//! What the settings mean: the hosts to try, and how to log in to each.

use std::net::IpAddr;
use std::time::Duration;

use oncewire::Fault;
use postgres::Config;

use crate::error::explain;
use crate::libpq::{Passfile, Settings};
use crate::tls::Tls;

/// Where the server's socket is looked for if no host is named.
const SOCKET_DIRS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The keywords that the client reads as libpq does, each with its default. The keepalives notice
/// within about a quarter of a minute that a server has vanished.
const PASSED_ON: [(&str, Option<&str>); 12] = [
    ("application_name", None),
    ("channel_binding", None),
    ("connect_timeout", Some("5")),
    ("dbname", None),
    ("keepalives", None),
    ("keepalives_idle", Some("5")),
    ("keepalives_interval", Some("5")),
    ("keepalives_retries", None),
    ("options", None),
    ("password", None),
    ("sslnegotiation", None),
    ("tcp_user_timeout", Some("15000")),
];

pub struct Plan {
    pub hosts: Vec<Host>,
    /// For each address.
    pub timeout: Duration,
    pub tls: Tls,
    pub passfile: Passfile,
    common: Config,
}

pub struct Host {
    /// A name, an IP address, or the directory of a socket.
    pub name: String,
    /// What to connect to instead of looking the name up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }
}

impl Plan {
    /// Files and variables are read each time, so that a new password or certificate is taken up.
    pub fn of(text: &str) -> Result<Self, Fault> {
        let settings = Settings::resolve(text)?;
        let common = common(&settings)?;
        Ok(Self {
            hosts: hosts(&settings)?,
            timeout: common.get_connect_timeout().copied().unwrap_or(Duration::from_secs(5)),
            tls: Tls::of(&settings)?,
            passfile: Passfile::read(&settings),
            common,
        })
    }

    /// The client's configuration for one address of a host, or for its socket.
    pub fn config(&self, host: &Host, address: Option<IpAddr>) -> Config {
        let mut config = self.common.clone();
        config.host(&host.name).port(host.port);
        if let Some(address) = address {
            config.hostaddr(address);
        }
        let is_default_socket = SOCKET_DIRS.contains(&host.name.as_str());
        let name = if is_default_socket { "localhost" } else { &host.name };
        let user = self.common.get_user().unwrap_or_default();
        let wanted = [name, &host.port.to_string(), self.common.get_dbname().unwrap_or(user), user];
        if let (None, Some(password)) = (config.get_password(), self.passfile.find(wanted)) {
            config.password(password);
        }
        config
    }
}

fn common(settings: &Settings) -> Result<Config, Fault> {
    let mut text = String::new();
    for (keyword, default) in PASSED_ON {
        let other_name = match keyword {
            "application_name" => settings.get("fallback_application_name"),
            "keepalives_retries" => settings.get("keepalives_count"),
            _ => None,
        };
        if let Some(value) = settings.get(keyword).or(other_name).or(default) {
            text += &format!("{keyword}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
        }
    }
    let mut config: Config = text.parse().map_err(explain)?;
    let user = settings.get("user").map_or_else(whoami::username, |user| Ok(user.into()));
    config
        .user(&user.map_err(|error| format!("cannot tell who this user is ({error}): name one"))?);
    Ok(config)
}

fn hosts(settings: &Settings) -> Result<Vec<Host>, Fault> {
    let list =
        |keyword| Vec::from_iter(settings.get(keyword).iter().flat_map(|list| list.split(',')));
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ![0, count].contains(&names.len())
        || ![0, count].contains(&addresses.len())
        || ![0, 1, count].contains(&ports.len())
    {
        return Err(
            "host, hostaddr and port must list equally many, or there must be one port".into()
        );
    }
    let mut hosts = Vec::new();
    for index in 0..count {
        let [name, address] =
            [&names, &addresses].map(|list| list.get(index).copied().unwrap_or(""));
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => 5432,
            Some(port) => port.parse().map_err(|_| "a port is not a number up to 65535")?,
        };
        let names = match (name, address) {
            ("", "") => &SOCKET_DIRS[..],
            ("", _) => &[address],
            _ => &[name],
        };
        let address = (!address.is_empty()).then(|| address.parse()).transpose();
        let address = address.map_err(|_| "a hostaddr is not an IP address")?;
        hosts.extend(names.iter().map(|&name| Host { name: name.into(), address, port }));
    }
    match settings.get("load_balance_hosts") {
        None | Some("disable") => {}
        Some("random") => fastrand::shuffle(&mut hosts),
        Some(_) => return Err("load_balance_hosts is `disable` or `random`".into()),
    }
    Ok(hosts)
}
