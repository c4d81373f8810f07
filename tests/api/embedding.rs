//! A node within somebody else's program: in their loop, on threads that they set up, behind handles that they clone.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use oncewire::calls::{Caller, Service};
use oncewire::*;

use crate::support::*;

/// An edge-triggered loop of the application's.
struct OuterLoop(mio::Poll, Driver);

impl OuterLoop {
    fn around(driver: Driver) -> Self {
        let poll = mio::Poll::new().unwrap();
        let source = &mut SourceFd(&driver.as_raw_fd());
        poll.registry().register(source, mio::Token(0), mio::Interest::READABLE).unwrap();
        Self(poll, driver)
    }

    /// Returns whether the descriptor has been readable.
    fn wait(&mut self, timeout: Duration) -> bool {
        let mut events = mio::Events::with_capacity(1);
        self.0.poll(&mut events, Some(timeout)).unwrap();
        !events.is_empty()
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&Driver) -> bool) {
        while !is_done(&self.1) {
            let deadline = self.1.next_deadline();
            let left = deadline.map_or(LONG, |it| it.saturating_duration_since(Instant::now()));
            assert!(self.wait(left.min(LONG)) || left < LONG, "the loop was not woken");
            self.1.poll(Duration::ZERO).unwrap();
        }
    }
}

/// No heartbeat comes within a test, so only a wake-up can move such a node.
fn quiet(name: &str) -> NodeBuilder {
    Node::builder(name).timeout(Duration::from_secs(86_400))
}

#[test]
fn a_driver_in_an_outer_loop_echoes_over_every_kind_of_link_and_ends_with_its_node() {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["unix", "shm"].map(|kind| format!("{kind}:{}/{kind}", dir.path().display()));
    for address in ["127.0.0.1:0", &paths[0], &paths[1]] {
        let (near, driver) = quiet("near").listen(address).build().unwrap();
        let address = near.local_addrs().first().map_or(address.into(), ToString::to_string);
        let mut echoes = producer(&near, "echoes");
        let echo = MemorySink::new(move |op| Ok(echoes.append(op.payload()).map(drop)?));
        near.consumer("echo").from("pings").inline().run(echo).unwrap();
        let pinger = std::thread::spawn(move || {
            let (far, store) = (quiet("far").connect(address).spawn().unwrap(), Store::default());
            let consumer = far.consumer("ping").from("echoes").run(store.clone()).unwrap();
            let mut pings = producer(&far, "pings");
            for _ in 0..200 {
                consumer.wait("echoes", append(&mut pings, 1), LONG).unwrap();
            }
            drop(near);
            store
        });
        let mut outer = OuterLoop::around(driver);
        outer.run_until(Driver::has_shut_down);
        assert!(outer.1.next_deadline().is_some_and(|due| due <= Instant::now()));
        pinger.join().unwrap().assert_holds("echoes", 200);
    }
}

#[test]
fn an_append_makes_the_descriptor_readable_or_the_deadline_due() {
    let (node, driver) = quiet("desk").build().unwrap();
    let (mut producer, mut outer) = (producer(&node, "p"), OuterLoop::around(driver));
    let consumer = node.consumer("c").inline().run(Store::default()).unwrap();
    for is_waiting in [true, false, true] {
        let last = append(&mut producer, 1);
        outer.run_until(|_| producer.try_wait(last, Until::Durable).unwrap());
        while outer.1.next_deadline().is_some_and(|due| due <= Instant::now()) {
            outer.1.poll(Duration::ZERO).unwrap();
        }
        outer.wait(Duration::ZERO);
        if is_waiting {
            append(&mut producer, 1);
            assert!(outer.wait(LONG));
        } else {
            outer.1.poll(Duration::ZERO).unwrap();
            append(&mut producer, 1);
            assert!(outer.1.next_deadline().unwrap() <= Instant::now());
        }
        outer.run_until(|_| consumer.try_wait("p", producer.appended()).unwrap());
    }
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn two_nodes_on_one_thread_of_tokio_fill_and_drain_a_small_ring_and_end_when_dropped() {
    let (near, near_driver) = quiet("near").listen("127.0.0.1:0").build().unwrap();
    let (far, far_driver) = quiet("far").connect(address(&near)).build().unwrap();
    let shared = near.producer("p", Ring::memory(4 * KIB).unwrap()).unwrap().into_shared();
    let store = Store::default();
    far.consumer("c").inline().run(store.clone()).unwrap();
    let application = async {
        for seq in 1..=2000 {
            shared.append(&payload(seq)).await.unwrap();
        }
        shared.wait(Seq(2000), Until::Durable).await.unwrap();
        drop((near, far));
    };
    let all =
        async { tokio::join!(near_driver.run_on_tokio(), far_driver.run_on_tokio(), application) };
    let (near, far, ()) = tokio::time::timeout(LONG, all).await.unwrap();
    near.and(far).unwrap();
    store.assert_holds("p", 2000);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn a_driver_whose_task_is_dropped_shuts_its_node_down() {
    let (node, driver) = quiet("desk").build().unwrap();
    let consumer = node.consumer("c").run(Store::default()).unwrap();
    assert!(futures_lite::future::poll_once(driver.run_on_tokio()).await.is_none());
    assert!(matches!(consumer.wait_async("p", Seq(1)).await, Err(WaitError::Closed)));
}

#[test]
fn the_hook_runs_on_each_thread_before_its_work_and_its_panic_stops_nothing() {
    thread_local!(static IS_HOOKED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    let (names, dir) = (Arc::new(Mutex::new(BTreeSet::new())), tempfile::tempdir().unwrap());
    let seen = names.clone();
    let builder = Node::builder("desk").on_thread_start(move |name| {
        assert_eq!(std::thread::current().name(), Some(name));
        seen.lock().unwrap().insert(name.to_owned());
        IS_HOOKED.set(true);
        panic!("there is no such core");
    });
    let node = builder.spawn().unwrap();
    let mut producer = node.producer("p", Ring::open(dir.path(), MIB).unwrap()).unwrap();
    let sink = MemorySink::new(|_| if IS_HOOKED.get() { Ok(()) } else { Err("no hook".into()) });
    node.consumer("c").run(sink).unwrap().wait("p", append(&mut producer, 1), LONG).unwrap();
    Service::builder("s").threads(1).run(&node, |_| Ok(vec![IS_HOOKED.get().into()])).unwrap();
    assert_eq!(Caller::builder("s").run(&node).unwrap().call("").unwrap(), [1]);
    let expected = ["oncewire-answer", "oncewire-loop", "oncewire-sync", "oncewire-work"];
    assert!(names.lock().unwrap().is_superset(&expected.map(String::from).into()));
}

#[test]
fn a_node_runs_until_its_last_clone_is_dropped_and_a_lent_handle_does_not_count() {
    let node = Node::builder("desk").spawn().unwrap();
    let (clone, lent) = (node.clone(), node.lend());
    let (mut producer, clone_of_lent) = (producer(&node, "p"), lent.clone());
    drop((node, lent));
    let consumer = clone_of_lent.consumer("c").run(Store::default()).unwrap();
    consumer.wait("p", append(&mut producer, 1), LONG).unwrap();
    drop(clone);
    assert!(matches!(producer.append("late"), Err(AppendError::Stopped(Stopped::Closed))));
}
