//! A node of a test, with a thread for its part in it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use oncewire::{AppendError, ConsumerBuilder, Driver, Node, NodeBuilder, Seq};

use crate::signals::TICK;

/// A node's thread as its work sees it: the same calls serve a spawned node and a driven one.
pub struct Post {
    pub node: Arc<Node>,
    driver: Option<Driver>,
    is_dismissed: Arc<AtomicBool>,
}

impl Post {
    pub fn consumer(&self, name: &str) -> ConsumerBuilder {
        let builder = self.node.consumer(name);
        if self.driver.is_some() { builder.inline() } else { builder }
    }

    /// Lets the node work, for up to `time`.
    pub fn idle(&mut self, time: Duration) -> anyhow::Result<()> {
        anyhow::ensure!(!self.is_dismissed.load(Ordering::Relaxed), "the test is over");
        match &mut self.driver {
            Some(driver) => driver.poll(time)?,
            None if time.is_zero() => {}
            None => thread::park_timeout(time),
        }
        Ok(())
    }

    /// Appends, letting the node work for as long as the ring is full.
    #[inline]
    pub fn insist(
        &mut self,
        mut append: impl FnMut() -> Result<Seq, AppendError>,
    ) -> anyhow::Result<Seq> {
        loop {
            match append() {
                Err(AppendError::Full) => self.idle(Duration::ZERO)?,
                Err(AppendError::WouldBlock) => self.idle(TICK)?,
                outcome => return Ok(outcome?),
            }
        }
    }
}

pub struct Station {
    pub node: Arc<Node>,
    is_dismissed: Arc<AtomicBool>,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Station {
    /// After `work`, the node goes on until the station is dismissed.
    pub fn start(
        builder: NodeBuilder,
        is_inline: bool,
        work: impl FnOnce(&mut Post) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let (is_dismissed, (started, node)) = (Arc::<AtomicBool>::default(), mpsc::channel());
        let flag = is_dismissed.clone();
        let thread = thread::Builder::new().name("load-station".into()).spawn(move || {
            let built = if is_inline {
                builder.build().map(|(node, driver)| (node, Some(driver)))
            } else {
                builder.spawn().map(|node| (node, None))
            };
            let (node, driver) = built?;
            let mut post = Post { node: Arc::new(node), driver, is_dismissed: flag };
            let _ = started.send(post.node.clone());
            work(&mut post)?;
            loop {
                post.idle(if is_inline { 2 * TICK } else { Duration::from_secs(3600) })?;
            }
        })?;
        match node.recv() {
            Ok(node) => Ok(Self { node, is_dismissed, thread: Some(thread) }),
            Err(_) => Err(outcome(thread)),
        }
    }

    /// Ends a sleep in [`Post::idle`].
    pub fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Fails if the work has.
    pub fn check(&mut self) -> anyhow::Result<()> {
        self.thread
            .take_if(|thread| thread.is_finished())
            .map_or(Ok(()), |thread| Err(outcome(thread)))
    }

    /// Ends the stations together.
    pub fn dismiss(stations: &mut Vec<Self>) {
        for station in &*stations {
            station.is_dismissed.store(true, Ordering::Relaxed);
            station.wake();
        }
        let threads: Vec<_> = stations.drain(..).filter_map(|station| station.thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn outcome(thread: JoinHandle<anyhow::Result<()>>) -> anyhow::Error {
    thread
        .join()
        .ok()
        .and_then(Result::err)
        .unwrap_or_else(|| anyhow::anyhow!("a thread of the test has panicked"))
}
