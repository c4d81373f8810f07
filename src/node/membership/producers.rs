//! The node as the home of rings and sources.

use std::collections::BTreeMap;
use std::sync::Arc;

use crossbeam_channel::Receiver;
use crossbeam_utils::sync::Parker;

use super::{Command, Members, Membership, OpenRing, vacancy};
use crate::base::doorbell::Doorbell;
use crate::base::time::Now;
use crate::causality::NodeClock;
use crate::consume::MAX_PRODUCERS;
use crate::error::Error;
use crate::event::Events;
use crate::home::Home;
use crate::produce::{Asking, ProducerHome, Recall};
use crate::ring::{Log, Ring, Writer};
use crate::status::SourceWatch;
use crate::wire::Name;

impl Home for Membership {
    fn bell(&self) -> &Arc<Doorbell> {
        &self.0.bell
    }

    fn events(&self) -> &Events {
        &self.0.events
    }

    fn clock(&self) -> &Arc<NodeClock> {
        &self.0.clock
    }

    fn rng(&self) -> fastrand::Rng {
        self.0.rng.lock().fork()
    }

    fn add_producer(&self, name: Name, mut ring: Ring, is_copy: bool) -> Result<Writer, Error> {
        ring.check_term()?;
        let mut members = self.0.members.lock();
        let producers = &mut members.as_mut().ok_or(Error::Closed)?.producers;
        make_way(producers, &name, is_copy)?;
        let (parker, now) = (Parker::new(), Now::read());
        let unparker = parker.unparker().clone();
        let syncer_bell = Doorbell::new(move || unparker.unpark());
        let (writer, mut syncer) =
            ring.start(name.clone(), is_copy, self.0.bell.clone(), syncer_bell, now)?;
        // A new copy has its roster on disk before it has any op, as it could be promoted at once.
        self.inherit(&writer.log);
        // The epoch record, and all before it, must be on disk before anything is sent.
        syncer.as_mut().map_or(Ok(()), |syncer| syncer.flush(now.instant))?;
        self.0.clock.retired().iter().for_each(|retired| writer.log.retire(retired));
        let syncer = syncer.map(|syncer| self.0.host.run_syncer(syncer, parker)).transpose()?;
        drop(producers.insert(name, OpenRing { log: writer.log.clone(), syncer }));
        self.send(Command::AddProducer(writer.log.clone())).map(|()| writer)
    }

    fn remove_producer(&self, log: &Arc<Log>) {
        let mut members = self.0.members.lock();
        if let Some(Members { producers, .. }) = &mut *members
            && producers.get(&log.producer).is_some_and(|open| Arc::ptr_eq(&open.log, log))
        {
            drop(producers.remove(&log.producer));
            let _ = self.send(Command::RemoveProducer(log.producer.clone()));
        }
    }

    fn barrier(&self) -> Receiver<()> {
        let (done, is_done) = crossbeam_channel::bounded(0);
        let _ = self.send(Command::Barrier(done));
        is_done
    }
}

impl ProducerHome for Membership {
    fn check_producer(&self, name: &Name) -> Result<(), Error> {
        make_way(&self.0.members.lock().as_ref().ok_or(Error::Closed)?.producers, name, false)
    }

    fn watch_source(&self, watch: &Arc<SourceWatch>) {
        let mut sources = self.0.sources.lock();
        sources.retain(|other| other.strong_count() > 0);
        sources.push(Arc::downgrade(watch));
    }

    fn add_source(&self, log: &Arc<Log>) -> Result<(), Error> {
        let mut members = self.0.members.lock();
        let producers = &mut members.as_mut().ok_or(Error::Closed)?.producers;
        make_way(producers, &log.producer, false)?;
        drop(producers.insert(log.producer.clone(), OpenRing { log: log.clone(), syncer: None }));
        self.send(Command::AddProducer(log.clone()))
    }

    fn is_closed(&self) -> bool {
        self.0.members.lock().is_none()
    }

    fn begin_recall(&self, asking: Asking) -> Result<(), Error> {
        self.send(Command::Recall(asking))
    }

    fn end_recall(&self, recall: Arc<Recall>) {
        let _ = self.send(Command::Recalled(recall));
    }
}

/// An origin displaces a copy, as a relay here may have fetched the node's own ops back from a peer.
fn make_way(producers: &BTreeMap<Name, OpenRing>, name: &Name, is_copy: bool) -> Result<(), Error> {
    if !is_copy && producers.get(name).is_some_and(|open| open.log.is_copy) {
        return Ok(());
    }
    vacancy(producers, "producer", name, MAX_PRODUCERS)
}
