//! When a consumer has closed, and what it says of why.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use oncewire::*;

use crate::support::*;

#[test]
fn a_relay_that_is_closed_on_its_loops_thread_has_let_go_of_its_copies() {
    let (origin, dir) = (listener("origin"), tempfile::tempdir().unwrap());
    let mut producer = producer(&origin, "p");
    append(&mut producer, 3);
    let (node, mut driver) = Node::builder("n").connect(address(&origin)).build().unwrap();
    let relay = node.relay("r").run(&dir, 64 * KIB).unwrap();
    let inline = node.consumer("c").inline().run(Store::default()).unwrap();
    eventually(|| {
        driver.poll(Duration::ZERO).unwrap();
        [&relay, &inline].iter().all(|it| it.wait("p", Seq(3), Duration::ZERO).is_ok())
    });
    inline.close().unwrap();
    relay.close().unwrap();
    assert!(node.find_consumer("c").is_none());
    assert_eq!(Ring::open_existing(Ring::copy_dir(&dir, "p")).unwrap().appended(), Seq(3));
}

#[test]
fn a_relay_that_is_closed_inside_a_handler_says_that_it_has_not_finished() {
    let (node, dir, (send, outcomes)) =
        (listener("n"), tempfile::tempdir().unwrap(), mpsc::channel());
    let (relay, lent) = (node.relay("r").run(&dir, 64 * KIB).unwrap(), node.lend());
    let close_relay =
        MemorySink::new(move |_| Ok(send.send(lent.find_consumer("r").unwrap().close())?));
    node.consumer("c").inline().run(close_relay).unwrap();
    let mut producer = producer(&node, "p");
    append(&mut producer, 1);
    assert!(matches!(outcomes.recv_timeout(LONG).unwrap(), Err(Error::WouldBlock(_))));
    eventually(|| relay.is_closed());
}

#[test]
fn a_handlers_error_keeps_its_type() {
    let node = listener("n");
    let failing = MemorySink::new(|_| Err(io::Error::from(io::ErrorKind::StorageFull).into()));
    node.consumer("c").run(failing).unwrap();
    let mut producer = producer(&node, "p");
    append(&mut producer, 1);
    let failure =
        event(
            &node,
            |event| if let Event::Failing { failure, .. } = event { Some(failure) } else { None },
        );
    assert_eq!(failure.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::StorageFull);
}

/// A prepared value that the sink does not take is dropped by the worker, outside any call to the sink.
#[test]
fn a_worker_that_panics_closes_its_consumer_with_an_event() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            assert!(std::thread::panicking(), "a value that cannot be dropped");
        }
    }

    struct Careless;

    impl Sink<Bomb> for Careless {
        fn load(&mut self) -> Result<Checkpoint, Fault> {
            Ok(Checkpoint::default())
        }

        fn commit(&mut self, _: Group<'_, Bomb>) -> Result<(), Fault> {
            Ok(())
        }

        fn sync(&mut self) -> Result<(), Fault> {
            Ok(())
        }
    }

    let node = listener("n");
    let _producer = producer(&node, "p");
    let consumer = node.consumer("c").prepare(|_| Ok(Bomb)).run(Careless).unwrap();
    assert!(matches!(told(&node, "cannot be dropped"), Event::Panicked { .. }));
    assert!(matches!(consumer.wait("p", Seq(1), LONG), Err(WaitError::Closed)));
    assert!(consumer.close().unwrap_err().to_string().contains("cannot be dropped"));
    assert!(node.status().problems().iter().any(|line| line.contains("cannot be dropped")));
}
