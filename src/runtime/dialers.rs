//! The addresses that a node keeps links to, and when to try each next.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::backoff::Backoff;
use crate::base::fault::Failure;
use crate::base::job::{BoxedJob, Job, Placement, PoolKind, Step};
use crate::base::notifier::Notifier;
use crate::base::timers::Timers;
use crate::context::{Command, Context};
use crate::error::LinkError;
use crate::event::Event;
use crate::transport::{Address, Target};

/// A lookup cannot be cancelled, so this many may hang for one address before no more are begun.
const MAX_LOOKUPS: u8 = 4;
/// The most addresses of one name that are tried in turn.
const MAX_CANDIDATES: usize = 16;
/// The most addresses of one name that are each linked with.
const MAX_EACH: usize = 1024;

pub(crate) type Resolver = Arc<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

pub(super) struct Dialers {
    /// By their numbers, which a hello carries.
    dialers: BTreeMap<u32, Dialer>,
    /// By address, and by whether the purpose is [`Purpose::Each`].
    numbers: BTreeMap<(Address, bool), u32>,
    last_dial: u32,
    timers: Timers<u32>,
    resolver: Resolver,
    lookup_timeout: Duration,
    rng: fastrand::Rng,
    context: Arc<Context>,
}

struct Dialer {
    address: Address,
    purpose: Purpose,
    state: State,
    /// What the last lookup gave that has not been tried, the next at the end.
    candidates: Vec<SocketAddr>,
    lookups: u8,
    backoff: Backoff,
    /// The failures that have been logged since it was last linked, so that each is logged once.
    logged: Vec<String>,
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

/// The first two end when the dialler's timer expires.
#[derive(Clone, Copy)]
enum State {
    Pausing,
    Resolving,
    /// It has a link, though perhaps not yet one that is up.
    Linked,
}

/// A connection to make.
pub(super) struct Dial {
    pub number: u32,
    pub address: String,
    pub target: Target,
}

impl Dialers {
    pub fn new(context: Arc<Context>, resolver: Resolver, lookup_timeout: Duration) -> Self {
        Self {
            dialers: BTreeMap::new(),
            numbers: BTreeMap::new(),
            last_dial: 0,
            timers: Timers::default(),
            resolver,
            lookup_timeout,
            rng: context.rng(),
            context,
        }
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
        let key = (address.clone(), purpose == Purpose::Each);
        match self.numbers.get(&key).and_then(|dial| self.dialers.get_mut(dial)) {
            Some(known @ Dialer { purpose: Purpose::Member { .. }, .. }) => known.purpose = purpose,
            Some(_) => {}
            None => {
                self.last_dial = self.last_dial.wrapping_add(1).max(1);
                let dialer = Dialer {
                    address,
                    purpose,
                    state: State::Pausing,
                    candidates: Vec::new(),
                    lookups: 0,
                    backoff: Backoff::default(),
                    logged: Vec::new(),
                };
                self.dialers.insert(self.last_dial, dialer);
                self.numbers.insert(key, self.last_dial);
                self.timers.expire_by(self.last_dial, now);
            }
        }
    }

    fn set_members(&mut self, name: u32, found: Vec<SocketAddr>, now: Instant) {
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
        let [one, each] =
            [false, true].map(|is_each| self.numbers.get(&(address.clone(), is_each)).copied());
        let is_member = |dialer: &Dialer| matches!(dialer.purpose, Purpose::Member { of, .. } if Some(of) == each);
        let members =
            self.dialers.iter().filter(|(_, dialer)| is_member(dialer)).map(|(&dial, _)| dial);
        let dials = Vec::from_iter(members.chain(one).chain(each));
        dials.iter().for_each(|&dial| self.remove_one(dial));
        dials
    }

    fn remove_one(&mut self, dial: u32) {
        if let Some(dialer) = self.dialers.remove(&dial) {
            self.numbers.remove(&(dialer.address, dialer.purpose == Purpose::Each));
            self.timers.cancel(dial);
            self.note_reached(dial);
        }
    }

    /// Takes it off the status's list of those that fail.
    pub fn note_reached(&self, dial: u32) {
        self.context.events().health().unreached.remove(&dial);
    }

    pub fn clear(&mut self) {
        self.dialers.clear();
        self.numbers.clear();
        self.timers = Timers::default();
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    fn enter(&mut self, dial: u32, state: State, until: Instant) {
        self.dialers.entry(dial).and_modify(|dialer| dialer.state = state);
        self.timers.cancel(dial);
        self.timers.expire_by(dial, until);
    }

    /// Starts the lookups that are due, and returns one connection to make, if any is.
    pub fn poll_dial(&mut self, now: Instant) -> Option<Dial> {
        loop {
            let dial = self.timers.pop_expired(now)?;
            let Some(dialer) = self.dialers.get_mut(&dial) else { continue };
            if let Purpose::Member { is_listed: false, .. } = dialer.purpose {
                self.remove_one(dial);
                continue;
            }
            if let Some(target) =
                dialer.candidates.pop().map(Target::Tcp).or(dialer.address.literal())
            {
                dialer.state = State::Linked;
                return Some(Dial { number: dial, address: dialer.address.to_string(), target });
            }
            let started = match dialer.state {
                State::Pausing if dialer.lookups < MAX_LOOKUPS => {
                    let (resolver, context) = (self.resolver.clone(), self.context.clone());
                    let lookup =
                        Lookup { dial, address: dialer.address.to_string(), resolver, context };
                    let job = BoxedJob::new(lookup, Notifier::new());
                    self.context.executor().spawn(Placement::Pool(PoolKind::NameLookup), job)
                }
                _ => {
                    Err(io::Error::new(io::ErrorKind::TimedOut, "the name lookup does not answer"))
                }
            };
            match started {
                Ok(()) => {
                    dialer.lookups += 1;
                    self.enter(dial, State::Resolving, now + self.lookup_timeout);
                }
                Err(error) => self.handle_failure(dial, error.into(), now),
            }
        }
    }

    /// An answer that comes late is still good.
    pub fn handle_resolved(&mut self, dial: u32, found: io::Result<Vec<SocketAddr>>, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        dialer.lookups -= 1;
        match (dialer.state, found) {
            (State::Linked, _) => {}
            (_, Ok(found)) if !found.is_empty() && dialer.purpose == Purpose::Each => {
                dialer.backoff = Backoff::default();
                dialer.logged.clear();
                self.enter(dial, State::Pausing, now + self.lookup_timeout);
                self.set_members(dial, found, now);
                self.note_reached(dial);
            }
            (_, Ok(found)) if !found.is_empty() => {
                dialer.candidates = found.into_iter().take(MAX_CANDIDATES).rev().collect();
                self.enter(dial, State::Pausing, now);
            }
            (State::Pausing, _) => {}
            (State::Resolving, found) => {
                let error = found.err().unwrap_or(io::Error::other("the name has no address"));
                self.handle_failure(dial, error.into(), now);
            }
        }
    }

    /// A link did not come up.
    pub fn handle_failure(&mut self, dial: u32, error: LinkError, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        let pause = if dialer.candidates.is_empty() {
            dialer.backoff.fail(&mut self.rng)
        } else {
            Duration::ZERO
        };
        let (events, address, key) =
            (self.context.events(), dialer.address.to_string(), error.dedup_key());
        events.health().note_unreached(dial, address.clone(), &error);
        if !dialer.logged.contains(&key) {
            dialer.logged.truncate(MAX_CANDIDATES);
            dialer.logged.push(key);
            events.emit(Event::LinkFailed { address, error });
        }
        self.enter(dial, State::Pausing, now + pause);
    }

    /// A link that was up has ended.
    pub fn handle_link_down(&mut self, dial: u32, error: &LinkError, now: Instant) {
        let Some(dialer) = self.dialers.get_mut(&dial) else { return };
        self.context.events().health().note_unreached(dial, dialer.address.to_string(), error);
        // A peer that breaks the protocol will do so again, however well its handshake goes.
        if !matches!(error, LinkError::Violation(_)) {
            dialer.backoff = Backoff::default();
        }
        dialer.candidates.clear();
        dialer.logged.clear();
        let pause = dialer.backoff.fail(&mut self.rng);
        self.enter(dial, State::Pausing, now + pause);
    }
}

struct Lookup {
    dial: u32,
    address: String,
    resolver: Resolver,
    context: Arc<Context>,
}

impl Lookup {
    fn answer(&self, found: io::Result<Vec<SocketAddr>>) {
        let _ = self.context.post(Command::Resolved { dial: self.dial, found });
    }
}

impl Job for Lookup {
    fn poll(&mut self, _: Instant) -> Step {
        self.answer((self.resolver)(&self.address));
        Step::Done
    }

    fn handle_panic(&mut self, _: Failure) {
        self.answer(Err(io::Error::other("the resolver panicked")));
    }
}
