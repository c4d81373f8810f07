//! Looking into a running node, and acting on what is found.

use std::time::Duration;

use super::{Command, Node, Tls};
use crate::base::time::Now;
use crate::consume::Consumer;
use crate::error::Error;
use crate::home::Home;
use crate::status::{self, Counters, LinkStatus, Status};

impl Node {
    /// How far everything has got, and what holds it up. It waits for neither the loop nor any sink.
    pub fn status(&self) -> Status {
        let (now, (logs, schedulers)) = (Now::read(), self.membership.members());
        let events = self.membership.events();
        let up = self.peers().into_iter().map(|peer| LinkStatus {
            address: peer.address,
            peer: Some(peer.name),
            round_trip_s: peer.round_trip.map(|time| time.as_secs_f64()),
            error: None,
            has_left: false,
        });
        let mut producers =
            Vec::from_iter(logs.iter().map(|log| status::describe(log, now.wall_us)));
        let sources = self.membership.sources();
        let sources = sources.iter().map(|source| source.describe(&mut producers, now)).collect();
        let (certificate_end, authority_end) =
            self.membership.tls().as_ref().map_or((None, None), Tls::expiries);
        let left_s = |end: Duration| end.as_secs_f64() - now.wall_us as f64 / 1e6;
        let (mut consumers, mut sinks) = (Vec::new(), Vec::new());
        for scheduler in schedulers {
            let schedule = scheduler.lock();
            consumers.extend(schedule.status(now));
            sinks.push(schedule.sink_status(now.instant));
        }
        let retired = self.membership.clock().retired().iter().map(ToString::to_string).collect();
        let recent = events.recent(now.instant);
        let health = events.health();
        Status {
            node: self.name.to_string(),
            links: up.chain(health.unreached.values().cloned()).collect(),
            producers,
            consumers,
            events: recent,
            sources,
            sinks,
            retired,
            failing_tasks: health.failing_tasks.clone().into_iter().collect(),
            accept_error: health.accept_error.clone(),
            certificate_left_s: certificate_end.map(left_s),
            authority_left_s: authority_end.map(left_s),
            counters: Counters {
                bytes_sent: events.traffic().sent.get(),
                bytes_received: events.traffic().received.get(),
                ..health.counters.clone()
            },
        }
    }

    /// As [`Producer::forget`](crate::Producer::forget), for any producer, source or copy of this node.
    pub fn forget(&self, producer: &str, consumer: &str) -> bool {
        self.membership
            .members()
            .0
            .iter()
            .any(|log| &*log.producer == producer && log.forget(consumer))
    }

    /// Another handle on a consumer or a relay that runs here.
    pub fn find_consumer(&self, name: &str) -> Option<Consumer> {
        let found =
            self.membership.members().1.into_iter().find(|scheduler| &*scheduler.name == name);
        found.map(|scheduler| Consumer::new(scheduler, self.home()))
    }

    /// Has all that a [peer](Self::peers) does [authorised](crate::NodeBuilder::authorise) again, after
    /// the answers for it have changed. Its links are dropped, and whichever end dialled them redials.
    ///
    /// # Errors
    /// If the node has shut down.
    pub fn reauthorise(&self, peer: &str) -> Result<(), Error> {
        self.membership.send(Command::Reauthorise(peer.into()))
    }

    /// Replaces the certificates, for the links from now on. Those that are up stay so, unless their
    /// peers are trusted no longer.
    ///
    /// # Errors
    /// If the node was built without TLS, or the certificate is not for its name.
    pub fn reload_tls(&self, tls: Tls) -> Result<(), Error> {
        tls.check_own(&self.name)?;
        match &mut *self.membership.tls() {
            Some(old) => *old = tls,
            None => {
                return Err(Error::Tls(
                    "this node has links without TLS: build it with a certificate".into(),
                ));
            }
        }
        self.membership.send(Command::Recheck)
    }
}
