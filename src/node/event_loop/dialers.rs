//! The addresses that a node keeps links to, and when to try each next.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::event::{Event, Events};
use crate::node::network::{Address, Network};
use crate::protocol::{Backoff, LinkError};

/// A lookup cannot be cancelled, so this many may hang for one address before no more are begun.
const MAX_LOOKUPS: u8 = 4;
/// The most addresses of one name that are tried.
const MAX_CANDIDATES: usize = 16;

/// The most addresses of one name that are each linked with.
const MAX_EACH: usize = 1024;

pub(super) struct Dialers {
    dialers: BTreeMap<u32, Dialer>,
    last_dial: u32,
    lookup_timeout: Duration,
    rng: fastrand::Rng,
    events: Events,
}

struct Dialer {
    address: Address,
    purpose: Purpose,
    state: State,
    /// What the last lookup gave that has not been tried, the next at the end.
    candidates: Vec<SocketAddr>,
    lookups: u8,
    backoff: Backoff,
    /// The failures told of since it was last linked.
    told: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    One,
    /// It dials nothing itself, but has another dialler for each address of its name.
    Each,
    /// It is one of those, of the dialler with this number.
    Member {
        of: u32,
        is_listed: bool,
    },
}

#[derive(Clone, Copy)]
enum State {
    Pausing(Instant),
    Resolving(Instant),
    /// It has a link, though perhaps not yet one that is up.
    Linked,
}

impl Dialers {
    pub fn new(lookup_timeout: Duration, rng: fastrand::Rng, events: Events) -> Self {
        Self { dialers: BTreeMap::new(), last_dial: 0, lookup_timeout, rng, events }
    }

    pub fn add(&mut self, address: Address, now: Instant) {
        self.add_for(Purpose::One, address, now);
    }

    pub fn add_each(&mut self, name: Address, now: Instant) {
        self.add_for(
            if name.literal().is_some() { Purpose::One } else { Purpose::Each },
            name,
            now,
        );
    }

    fn add_for(&mut self, purpose: Purpose, address: Address, now: Instant) {
        let is_same = |dialer: &&mut Dialer| {
            dialer.address == address
                && (dialer.purpose == Purpose::Each) == (purpose == Purpose::Each)
        };
        match self.dialers.values_mut().find(is_same) {
            Some(known @ Dialer { purpose: Purpose::Member { .. }, .. }) => known.purpose = purpose,
            Some(_) => {}
            None => {
                self.last_dial = self.last_dial.wrapping_add(1).max(1);
                let (candidates, backoff, told) = Default::default();
                let dialer = Dialer {
                    address,
                    purpose,
                    state: State::Pausing(now),
                    candidates,
                    lookups: 0,
                    backoff,
                    told,
                };
                self.dialers.insert(self.last_dial, dialer);
            }
        }
    }

    fn list(&mut self, name: u32, found: Vec<SocketAddr>, now: Instant) {
        for dialer in self.dialers.values_mut() {
            if let Purpose::Member { of, is_listed } = &mut dialer.purpose
                && *of == name
            {
                *is_listed = false;
            }
        }
        for address in found.into_iter().take(MAX_EACH) {
            self.add_for(Purpose::Member { of: name, is_listed: true }, address.into(), now);
        }
    }

    /// Returns the numbers that it had, with those of its members.
    pub fn remove(&mut self, address: &Address) -> Vec<u32> {
        let named = Vec::from_iter(
            self.dialers
                .iter()
                .filter(|(_, dialer)| dialer.address == *address)
                .map(|(&dial, _)| dial),
        );
        let is_meant = |dial: &u32, dialer: &mut Dialer| {
            named.contains(dial)
                || matches!(&dialer.purpose, Purpose::Member { of, .. } if named.contains(of))
        };
        let dials = Vec::from_iter(self.dialers.extract_if(.., is_meant).map(|(dial, _)| dial));
        dials.iter().for_each(|&dial| self.forgive(dial));
        dials
    }

    /// Takes it off the list of those that fail.
    pub fn forgive(&self, dial: u32) {
        self.events.health().unreached.remove(&dial);
    }

    pub fn clear(&mut self) {
        self.dialers.clear();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.dialers.values().filter_map(Dialer::deadline).min()
    }

    /// Starts the lookups that are due, and returns one connection to make, if any is.
    pub fn poll(
        &mut self,
        network: &mut dyn Network,
        now: Instant,
    ) -> Option<(u32, String, SocketAddr)> {
        loop {
            let is_due = |dialer: &Dialer| dialer.deadline().is_some_and(|at| now >= at);
            let (&dial, dialer) = self.dialers.iter_mut().find(|(_, dialer)| is_due(dialer))?;
            if let Purpose::Member { is_listed: false, .. } = dialer.purpose {
                self.dialers.remove(&dial);
                self.forgive(dial);
                continue;
            }
            if let Some(target) = dialer.candidates.pop().or(dialer.address.literal()) {
                dialer.state = State::Linked;
                return Some((dial, dialer.address.to_string(), target));
            }
            let started = match dialer.state {
                State::Pausing(_) if dialer.lookups < MAX_LOOKUPS => {
                    network.resolve(dial, &dialer.address)
                }
                _ => {
                    Err(io::Error::new(io::ErrorKind::TimedOut, "the name lookup does not answer"))
                }
            };
            match started {
                Ok(()) => {
                    (dialer.state, dialer.lookups) =
                        (State::Resolving(now + self.lookup_timeout), dialer.lookups + 1)
                }
                Err(error) => self.failed(dial, error.into(), now),
            }
        }
    }

    /// An answer that comes late is still good.
    pub fn resolved(&mut self, dial: u32, found: io::Result<Vec<SocketAddr>>, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        dialer.lookups -= 1;
        match (dialer.state, found) {
            (State::Linked, _) => {}
            (_, Ok(found)) if !found.is_empty() && dialer.purpose == Purpose::Each => {
                (dialer.backoff, dialer.told) = Default::default();
                dialer.state = State::Pausing(now + self.lookup_timeout);
                self.list(dial, found, now);
                self.forgive(dial);
            }
            (_, Ok(found)) if !found.is_empty() => {
                dialer.candidates = found.into_iter().take(MAX_CANDIDATES).rev().collect();
                dialer.state = State::Pausing(now);
            }
            (State::Pausing(_), _) => {}
            (State::Resolving(_), found) => {
                self.failed(
                    dial,
                    found.err().unwrap_or(io::Error::other("the name has no address")).into(),
                    now,
                );
            }
        }
    }

    /// A link did not come up.
    pub fn failed(&mut self, dial: u32, error: LinkError, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        let pause = if dialer.candidates.is_empty() {
            dialer.backoff.fail(&mut self.rng)
        } else {
            Duration::ZERO
        };
        dialer.state = State::Pausing(now + pause);
        self.events.health().note_unreached(dial, dialer.address.to_string(), &error);
        let gist = error.gist();
        if !dialer.told.contains(&gist) {
            dialer.told.truncate(MAX_CANDIDATES);
            dialer.told.push(gist);
            self.events.emit(Event::LinkFailed { address: dialer.address.to_string(), error });
        }
    }

    /// A link that was up has ended.
    pub fn link_down(&mut self, dial: u32, error: &LinkError, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        self.events.health().note_unreached(dial, dialer.address.to_string(), error);
        // A peer that breaks the protocol will do so again, however well its handshake goes.
        if !matches!(error, LinkError::Violation(_)) {
            dialer.backoff = Backoff::default();
        }
        (dialer.candidates, dialer.told) = Default::default();
        dialer.state = State::Pausing(now + dialer.backoff.fail(&mut self.rng));
    }
}

impl Dialer {
    fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Pausing(at) | State::Resolving(at) => Some(at),
            State::Linked => None,
        }
    }
}
