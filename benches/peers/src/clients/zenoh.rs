//! Zenoh: peers over TCP, with no router. Publishers block when they are congested, and subscribers
//! are called on Zenoh's own threads.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use serde_json::json;
use zenoh::pubsub::Publisher;
use zenoh::qos::CongestionControl;
use zenoh::{Config, Session, Wait};

use super::Client;
use crate::case::Case;
use crate::checker::Checker;
use crate::process::wait_for;
use crate::script::Burst;
use crate::seat::{Pinger, Seat};
use crate::window::Window;

type Handler = Box<dyn Fn(&[u8]) -> Result<()> + Send + Sync>;

pub struct Zenoh {
    publisher: Option<Arc<Publisher<'static>>>,
    /// The first message waits for it.
    handler: Arc<OnceLock<Handler>>,
    _session: Session,
}

fn config(seat: &Seat) -> zenoh::Result<Config> {
    let endpoint = |address| format!("tcp/{address}");
    let (listen, connect) = match seat.is_listener() {
        true => (vec![endpoint(seat.address(seat.number))], Vec::new()),
        false => (Vec::new(), seat.consumer_addresses().map(endpoint).collect()),
    };
    let retry = json!({ "period_init_ms": 10, "period_max_ms": 10 });
    let config = json!({
        "mode": "peer",
        "listen": { "endpoints": listen },
        "connect": { "endpoints": connect, "retry": retry },
        "scouting": { "multicast": { "enabled": false }, "gossip": { "enabled": false } },
    });
    Config::from_json5(&config.to_string())
}

fn put_all(publisher: &Publisher<'_>, mut burst: Burst<'_>) -> Result<()> {
    burst.try_for_each(|message| publisher.put(message).wait()).map_err(Error::from_boxed)
}

impl Zenoh {
    fn connect(seat: &Seat) -> zenoh::Result<Self> {
        let (session, [output, input]) = (zenoh::open(config(seat)?).wait()?, seat.topics());
        let handler = Arc::new(OnceLock::<Handler>::new());
        if let Some(topic) = input {
            let handler = handler.clone();
            let subscriber = session.declare_subscriber(topic).callback(move |sample| {
                handler.wait()(&sample.payload().to_bytes())
                    .expect("a handler fails only with its link");
            });
            subscriber.background().wait()?;
            // Declarations keep their order, so this one tells a publisher that the other has reached it.
            let ready = session.declare_subscriber(format!("ready/{topic}/{}", seat.number));
            ready.callback(drop).background().wait()?;
        }
        let Some(topic) = output else {
            return Ok(Self { publisher: None, handler, _session: session });
        };
        for consumer in 0..seat.trial.case.consumers() {
            let ready = session.declare_publisher(format!("ready/{topic}/{consumer}")).wait()?;
            wait_for("a subscriber", Duration::MAX, || {
                Ok(ready
                    .matching_status()
                    .wait()
                    .map_err(Error::from_boxed)?
                    .matching()
                    .then_some(()))
            })?;
        }
        let publisher =
            session.declare_publisher(topic).congestion_control(CongestionControl::Block);
        let publisher = publisher.express(seat.trial.case == Case::RoundTrip).wait()?;
        Ok(Self { publisher: Some(Arc::new(publisher)), handler, _session: session })
    }

    fn publisher(&self) -> Result<&Arc<Publisher<'static>>> {
        self.publisher.as_ref().context("this seat has no output")
    }

    fn handle(&self, handler: impl Fn(&[u8]) -> Result<()> + Send + Sync + 'static) {
        self.handler.get_or_init(|| Box::new(handler));
    }
}

impl Client for Zenoh {
    fn open(seat: &Seat) -> Result<Self> {
        Self::connect(seat).map_err(Error::from_boxed)
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<()> {
        put_all(self.publisher()?, burst)
    }

    /// A handler cannot tell where a batch ends, so this thread counts what has come each millisecond.
    fn consume(&mut self, checker: Checker, _: Option<Window>) -> Result<()> {
        let checker = Arc::new(Mutex::new(checker));
        let shared = checker.clone();
        self.handle(move |message| {
            shared.lock().unwrap().see(message);
            Ok(())
        });
        loop {
            std::thread::sleep(Duration::from_millis(1));
            checker.lock().unwrap().end_batch();
        }
    }

    fn ping(&mut self, mut pinger: Pinger) -> Result<()> {
        let publisher = self.publisher()?.clone();
        pinger.next().map_or(Ok(()), |first| put_all(&publisher, first))?;
        let pinger = Mutex::new(pinger);
        self.handle(move |message| {
            let mut pinger = pinger.lock().unwrap();
            pinger.checker.see(message);
            pinger.checker.end_batch();
            pinger.next().map_or(Ok(()), |ping| put_all(&publisher, ping))
        });
        Ok(())
    }

    fn echo(&mut self) -> Result<()> {
        let publisher = self.publisher()?.clone();
        self.handle(move |message| put_all(&publisher, message.chunks_exact(message.len())));
        Ok(())
    }
}
