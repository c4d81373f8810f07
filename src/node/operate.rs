//! Looking into a running node, and acting on what is found.

use super::{Command, Node, Tls};
use crate::base::time::Now;
use crate::consume::Consumer;
use crate::error::Error;
use crate::home::Home;
use crate::status::{self, LinkStatus, Status};

impl Node {
    /// How far everything has got, and what holds it up. It waits for neither the loop nor any sink.
    pub fn status(&self) -> Status {
        let (now, (logs, schedulers)) = (Now::read(), self.membership.members());
        let up = self.peers().into_iter().map(|peer| LinkStatus {
            address: peer.address,
            peer: Some(peer.name),
            round_trip_s: peer.round_trip.map(|time| time.as_secs_f64()),
            error: None,
        });
        let unreached = self.membership.events().unreached.lock().clone();
        let down = unreached.into_values().map(|(address, error)| LinkStatus {
            address,
            peer: None,
            round_trip_s: None,
            error: Some(error),
        });
        Status {
            node: self.name.to_string(),
            links: up.chain(down).collect(),
            producers: logs.iter().map(|log| status::describe(log, now.wall_us)).collect(),
            consumers: schedulers
                .iter()
                .flat_map(|scheduler| Vec::from_iter(scheduler.lock().status(now)))
                .collect(),
            events: self.membership.events().recent(now.instant),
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
