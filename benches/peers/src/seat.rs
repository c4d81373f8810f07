//! One process's part in a trial, and how it plays that with any client.
//!
//! On its standard input it reads the time at which to start, and answers each line with its tally.
//! It ends when that input does.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::checker::{Board, Checker, now_ns};
use crate::clients::Client;
use crate::hosts;
use crate::script::{Burst, Head, Script};
use crate::trial::Trial;
use crate::window::Window;

/// In an open loop, messages fall due together at these steps.
const TICK_NS: u64 = 100_000;
/// Timing more would slow the fastest contenders.
const MAX_TIMED_PER_S: f64 = 200_000.0;
/// How long a producer rests when its window is full, and anybody who has nothing to do.
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Producer,
    Consumer,
    Pinger,
    Echoer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub trial: Trial,
    pub role: Role,
    /// Among those of its role.
    pub number: usize,
}

/// The messages of a round trip's near end, and their verification.
pub struct Pinger {
    script: Script,
    pub checker: Checker,
    sent: u64,
    until_ns: u64,
    board: Arc<Board>,
}

impl Pinger {
    /// The next ping, unless the time is up.
    pub fn next(&mut self) -> Option<Burst<'_>> {
        let head = Head { producer: 0, index: self.sent, due_ns: now_ns() };
        if head.due_ns >= self.until_ns {
            self.board.tally().sent = Some(self.sent);
            return None;
        }
        self.sent += 1;
        Some(self.script.burst(head, 1, 1))
    }
}

impl Seat {
    /// Without a broker, consumers listen and producers dial them all.
    pub fn is_listener(&self) -> bool {
        matches!(self.role, Role::Consumer | Role::Echoer)
    }

    pub fn host(&self, is_listener: bool) -> Ipv4Addr {
        match self.trial.hosts {
            None => Ipv4Addr::LOCALHOST,
            Some(_) if is_listener => hosts::LISTENING,
            Some(_) => hosts::SENDING,
        }
    }

    /// The number after the last consumer's is the pinger's.
    pub fn address(&self, consumer: usize) -> SocketAddr {
        (self.host(consumer < self.trial.case.consumers()), self.trial.ports[consumer]).into()
    }

    pub fn consumer_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        (0..self.trial.case.consumers()).map(|consumer| self.address(consumer))
    }

    /// The topics that it sends to and takes from.
    pub fn topics(&self) -> [Option<&'static str>; 2] {
        match self.role {
            Role::Producer => [Some("out"), None],
            Role::Consumer => [None, Some("out")],
            Role::Pinger => [Some("out"), Some("back")],
            Role::Echoer => [Some("back"), Some("out")],
        }
    }

    /// The number of its queue on its topic. Workers share one.
    pub fn queue(&self) -> usize {
        self.number % self.trial.case.copies()
    }

    pub fn play<C: Client>(&self) -> Result<Infallible> {
        rustix::thread::set_current_timer_slack(NonZero::new(1000))?;
        let board = Board::new();
        let start = answer(board.clone());
        let mut client = C::open(self)?;
        let window = Window::of(self)?;
        board.tally().is_ready = true;
        let start_ns = loop {
            match start.try_recv() {
                Ok(start_ns) => break start_ns,
                Err(_) => client.rest(5 * PAUSE)?,
            }
        };
        let (case, span_ns) = (self.trial.case, self.trial.span_ns(start_ns));
        let (until_ns, checker) = (span_ns.end, Checker::new(case, span_ns, board.clone()));
        match self.role {
            Role::Producer => {
                let sent = self.produce(&mut client, window, start_ns..until_ns)?;
                board.tally().sent = Some(sent);
            }
            Role::Consumer => client.consume(checker, window)?,
            Role::Pinger => client.ping(Pinger {
                script: Script::new(case.size()),
                checker,
                sent: 0,
                until_ns,
                board,
            })?,
            Role::Echoer => client.echo()?,
        }
        loop {
            client.rest(if self.role == Role::Producer {
                5 * PAUSE
            } else {
                Duration::from_secs(1)
            })?;
        }
    }

    /// Returns how many it has sent. An open loop that falls behind still sends all that were due.
    fn produce(
        &self,
        client: &mut impl Client,
        window: Option<Window>,
        time_ns: Range<u64>,
    ) -> Result<u64> {
        let mut script = Script::new(self.trial.case.size());
        let stride = self.trial.rate.map_or(1, |rate| (rate / MAX_TIMED_PER_S).ceil() as u64);
        let (mut index, mut limit) = (0, if window.is_some() { 0 } else { u64::MAX });
        loop {
            let (now, mut most, mut due_ns) = (now_ns(), u64::MAX, 0);
            if let Some(rate) = self.trial.rate {
                let per_tick = rate * TICK_NS as f64 / 1e9;
                let tick = (index as f64 / per_tick) as u64;
                due_ns = time_ns.start + tick * TICK_NS;
                most = (((tick + 1) as f64 * per_tick) as u64).saturating_sub(index).max(1);
            }
            if self.trial.rate.map_or(now, |_| due_ns) >= time_ns.end {
                return client.flush().map(|()| index);
            }
            if let Some(window) = window.as_ref().filter(|_| index == limit) {
                limit = window.limit()?.max(limit);
            }
            if index == limit || due_ns > now {
                client.flush()?;
                let early = Duration::from_nanos(due_ns.saturating_sub(now_ns()));
                client.rest(if index == limit { PAUSE } else { early })?;
                continue;
            }
            let head = Head { producer: self.number as u8, index, due_ns };
            let burst = script.burst(head, most.min(limit - index), stride);
            index += burst.len() as u64;
            client.send(burst)?;
        }
    }
}

/// Starts the thread that talks with the harness. Gives the time at which to start.
fn answer(board: Arc<Board>) -> mpsc::Receiver<u64> {
    let (sender, start) = mpsc::channel();
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = line.parse().map(|start_ns| sender.send(start_ns));
            println!("{}", serde_json::json!(board.report()));
        }
        std::process::exit(0)
    });
    start
}
