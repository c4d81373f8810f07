//! How the two ends of a test get their connections, at one address and whichever of them dials.
//!
//! Each connection begins with a call that says what it is for, and an answer. After that it
//! belongs to the control or to a node.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use oncewire::Side;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::address::{self, Listener};
use super::plan::Plan;
use super::station::Station;
use crate::args::{Addresses, Transport, Usage};
use crate::console::Console;

const MAGIC: &[u8; 8] = b"onceload";
const MAX_MESSAGE: u32 = 2 << 20;
/// It leaves room for the endings of the links' own sockets.
const MAX_PATH_LEN: usize = 96;
/// How long a connection, a call or an answer may take.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a test outlives the loss of its links.
pub const MAX_OUTAGE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// A `load` that dials proposes its plan.
    Propose(Plan),
    /// A `serve` that dials asks for one.
    Offer,
    Control {
        token: u64,
    },
    Link {
        token: u64,
        producer: u64,
        consumer: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Accepted(Plan),
    /// Try again later.
    Busy,
    Refused(String),
}

pub fn write_message(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    out.write_all(
        &[
            MAGIC,
            &(body.len() as u32).to_le_bytes()[..],
            &crc32fast::hash(&body).to_le_bytes(),
            &body,
        ]
        .concat(),
    )
}

/// Reads no further than the message's end.
pub fn read_message<T: DeserializeOwned>(mut input: impl Read) -> io::Result<T> {
    let foreign = || {
        io::Error::new(
            io::ErrorKind::InvalidData,
            "the other end is not this release's `oncewire load` or `serve`",
        )
    };
    let (mut magic, mut len, mut check, mut body) = ([0; 8], [0; 4], [0; 4], Vec::new());
    input.read_exact(&mut magic)?;
    if magic != *MAGIC {
        return Err(foreign());
    }
    input.read_exact(&mut len)?;
    input.read_exact(&mut check)?;
    input.take(u32::from_le_bytes(len).min(MAX_MESSAGE).into()).read_to_end(&mut body)?;
    if crc32fast::hash(&body).to_le_bytes() != check {
        return Err(io::Error::other("a message failed its checksum"));
    }
    serde_json::from_slice(&body).map_err(|_| foreign())
}

/// A stream whose reads all end by one deadline, however slowly the bytes come.
struct Hurried<'a>(&'a Socket, Instant);

impl Read for Hurried<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.0.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        self.0.read(buf)
    }
}

/// Dials, and returns the connection with the answer to the call.
pub fn call(address: &str, call: Call) -> io::Result<(Socket, Answer)> {
    let stream = address::dial(address, PATIENCE)?;
    write_message(&stream, &call)?;
    let answer = read_message(Hurried(&stream, Instant::now() + 2 * PATIENCE))?;
    Ok((stream, answer))
}

/// Says that the answer to an offer has come in time.
pub fn confirm(mut stream: &Socket) -> io::Result<()> {
    stream.write_all(&[1])
}

pub fn is_confirmed(stream: &Socket) -> bool {
    Hurried(stream, Instant::now() + 2 * PATIENCE).read_exact(&mut [0]).is_ok()
}

pub struct Listeners(Vec<Listener>);

impl Listeners {
    pub fn bind(addresses: &Addresses, console: &Console) -> anyhow::Result<Self> {
        let count = addresses.listen.len() + addresses.connect.len();
        if addresses.local().is_some() && (count > 1 || addresses.cert.is_some()) {
            bail!(Usage(
                "a test at a unix: or shm: address has no TLS and no other address: leave those out".into()
            ));
        }
        if addresses.local().is_some_and(|(_, path)| path.as_os_str().len() > MAX_PATH_LEN) {
            bail!(Usage(format!(
                "the path of a test has at most {MAX_PATH_LEN} bytes: choose a shorter one, or a relative one"
            )));
        }
        let mut listeners = Self(Vec::new());
        for address in &addresses.listen {
            console.bound(address, format_args!("listening on {}", listeners.add(address)?));
        }
        Ok(listeners)
    }

    /// Returns the address with its port.
    pub fn add(&mut self, address: &str) -> anyhow::Result<&str> {
        let listener =
            Listener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        Ok(&self.0.push_mut(listener).address)
    }

    /// Waits up to `time` for a call. A caller that makes none in time is dropped.
    pub fn next_call(&self, time: Duration) -> Option<(Socket, Call)> {
        let mut ready: Vec<_> =
            self.0.iter().map(|listener| PollFd::new(&listener.socket, PollFlags::IN)).collect();
        poll(&mut ready, Timespec::try_from(time).ok().as_ref()).ok()?;
        let stream = self.0.iter().find_map(|listener| listener.accept().ok())?;
        let call = read_message(Hurried(&stream, Instant::now() + PATIENCE)).ok()?;
        // A caller says nothing more until it is answered, so this is one that has given up.
        let mut after = [PollFd::new(&stream, PollFlags::IN)];
        (poll(&mut after, Some(&Timespec::default())) == Ok(0)).then_some((stream, call))
    }
}

/// Which end of a test this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Near,
    Far,
}

pub fn near_name(producer: u64) -> String {
    format!("load-{producer}")
}

pub fn far_name(consumer: u64) -> String {
    format!("serve-{consumer}")
}

/// One end's stations, with their links kept up.
pub struct Switchboard {
    pub plan: Plan,
    pub stations: Vec<Station>,
    end: End,
    /// Where this end dials, if it is the one that does.
    dials: Option<String>,
    /// When each link was last dialled.
    dialled: BTreeMap<(u64, u64), Instant>,
    /// When every link was last seen to be up, or the last of them made.
    whole_at: Instant,
}

impl Switchboard {
    pub fn new(plan: Plan, end: End, dials: Option<String>) -> Self {
        Self {
            plan,
            stations: Vec::new(),
            end,
            // Without TCP, the nodes dial each other by themselves.
            dials: dials.filter(|_| plan.transport == Transport::Tcp),
            dialled: BTreeMap::new(),
            whole_at: Instant::now(),
        }
    }

    /// Notes that time spent since the last look was no outage.
    pub fn excuse(&mut self) {
        self.whole_at = Instant::now();
    }

    /// The station at this end of a link, and the name of the node at the other.
    fn ends(&self, producer: u64, consumer: u64) -> Option<(&Station, String)> {
        let (ours, theirs) = if self.end == End::Near {
            (producer, far_name(consumer))
        } else {
            (consumer, near_name(producer))
        };
        Some((self.stations.get(usize::try_from(ours).ok()?)?, theirs))
    }

    /// Attaches a call for one of the test's links, and turns any other away.
    pub fn answer(&mut self, stream: Socket, call: Call) {
        let station = match call {
            Call::Link { token, producer, consumer } if token == self.plan.token => {
                self.ends(producer, consumer)
            }
            _ => None,
        };
        let answer = if station.is_some() { Answer::Accepted(self.plan) } else { Answer::Busy };
        if let (Ok(()), Some((station, _))) = (write_message(&stream, &answer), station) {
            let _ = station.node.attach(stream.into(), Side::Accepted);
        }
    }

    /// Dials the links that are down. Returns whether all are up, and fails after a long outage.
    pub fn tend(&mut self) -> anyhow::Result<bool> {
        self.stations.iter_mut().try_for_each(Station::check)?;
        let up: Vec<Vec<String>> = self
            .stations
            .iter()
            .map(|station| {
                station
                    .node
                    .peers()
                    .into_iter()
                    .filter_map(|peer| peer.name.rsplit('#').next().map(String::from))
                    .collect()
            })
            .collect();
        if up.iter().map(Vec::len).sum::<usize>() == self.plan.links().count() {
            self.excuse();
            self.dialled.clear();
            return Ok(true);
        }
        for (producer, consumer) in self.plan.links() {
            let (Some(address), Some((station, peer))) =
                (&self.dials, self.ends(producer, consumer))
            else {
                break;
            };
            let is_recent = self
                .dialled
                .get(&(producer, consumer))
                .is_some_and(|at| at.elapsed() < PATIENCE / 4);
            if is_recent
                || up[if self.end == End::Near { producer } else { consumer } as usize]
                    .contains(&peer)
            {
                continue;
            }
            let Ok((stream, Answer::Accepted(_))) =
                call(address, Call::Link { token: self.plan.token, producer, consumer })
            else {
                break;
            };
            station.node.attach(stream.into(), Side::Dialled)?;
            self.dialled.insert((producer, consumer), Instant::now());
            anyhow::ensure!(
                !crate::signals::should_stop(),
                "stopped while the links were being made"
            );
        }
        anyhow::ensure!(
            self.whole_at.elapsed() < MAX_OUTAGE,
            "the other end has been out of reach for {MAX_OUTAGE:?}"
        );
        Ok(false)
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        Station::dismiss(&mut self.stations);
    }
}
