//! Replica sets, on real threads, sockets and files. The simulator has their races.

mod arbiter;
mod trio;

use std::sync::atomic::Ordering;
use std::time::Duration;

use oncewire::replica::{Fate, MemoryArbiter, ReplicaBuilder, Set};
use oncewire::*;

use self::trio::Trio;
use crate::support::*;

#[test]
fn every_member_applies_the_released_ops_through_takeovers_and_restarts() {
    let mut trio = Trio::start(MIB);
    let stores: [Store; 3] = Default::default();
    let consumers = Vec::from_iter(
        trio.nodes
            .iter()
            .zip(&stores)
            .map(|(node, store)| node.consumer("state").run(store.clone()).unwrap()),
    );
    for round in 0..5 {
        let leader = trio.append(round * 100 + 1, round * 100 + 100);
        trio.close(leader);
        trio.leader();
        trio.join(leader);
        trio.settle();
    }
    for (consumer, store) in consumers.iter().zip(&stores) {
        consumer.wait("p", Seq(500), LONG).unwrap();
        store.assert_holds("p", 500);
    }
}

#[test]
fn a_member_that_does_not_lead_names_the_one_that_does() {
    let trio = Trio::start(MIB);
    let (first, mut leader) = trio.leader();
    let (second, name) =
        ((first + 1) % 3, |member: usize| Some(trio.nodes[member].name().to_owned()));
    let refusal = trio.replica(second).lead(Duration::ZERO).unwrap_err();
    assert!(matches!(refusal, WaitError::NotLeader(not) if not.leader == name(first)));

    let seq = leader.append("op").unwrap();
    trio.replica(first).hand_over(name(second).as_deref(), LONG).unwrap();
    assert!(
        matches!(leader.append("op"), Err(AppendError::NotLeader(not)) if not.leader == name(second))
    );
    assert!(matches!(leader.confirm(LONG), Err(WaitError::NotLeader(_))));
    leader.wait(seq, Until::Released, LONG).unwrap();
    assert_eq!(trio.replica(second).lead(LONG).unwrap().confirm(LONG).unwrap(), seq);
}

#[test]
fn an_op_that_no_standby_got_is_dropped_and_any_member_says_so() {
    let mut trio = Trio::start(MIB);
    let old = trio.append(1, 3);
    let (others, (_, mut leader)) = ([(old + 1) % 3, (old + 2) % 3], trio.leader());
    others.into_iter().for_each(|member| trio.close(member));
    let (term, seq) = (leader.term(), leader.append("never released").unwrap());
    assert!(matches!(leader.wait(seq, Until::Released, Duration::ZERO), Err(WaitError::TimedOut)));
    eventually(|| trio.has_problem(old, "nothing is released"));
    drop(leader);
    trio.close(old);

    others.into_iter().for_each(|member| trio.join(member));
    trio.append(4, 6);
    trio.join(old);
    let store = Store::default();
    trio.nodes[old].consumer("state").run(store.clone()).unwrap().wait("p", Seq(6), LONG).unwrap();
    store.assert_holds("p", 6);
    trio.settle();
    for replica in trio.replicas.iter().flatten() {
        assert_eq!(
            [replica.fate(term, Seq(3)), replica.fate(term, seq)],
            [Fate::Kept, Fate::Dropped]
        );
    }
}

#[test]
fn a_member_that_is_set_up_otherwise_says_so_and_the_set_has_one_leader() {
    let mut trio = Trio::start(MIB);
    let odd = (trio.append(1, 1) + 1) % 3;
    trio.wipe(odd);
    let node = &trio.nodes[odd];
    let builder = trio.builder(node).writers("kiosk-*").members([(node.name(), address(node))]);
    trio.replicas[odd] = Some(builder.join().unwrap());
    told(&trio.nodes[odd], "though this member was given the members");
    eventually(|| (0..3).all(|member| trio.has_problem(member, "would take in other writers")));
    assert_ne!(trio.append(2, 2), odd);
    eventually(|| trio.replica(odd).status().released == 2);
}

#[test]
fn a_reader_that_is_linked_only_with_a_standby_frees_every_ring() {
    let trio = Trio::start(64 * KIB);
    let (standby, store) = (&trio.nodes[(trio.append(1, 1) + 1) % 3], Store::default());
    let first = trio.client("first");
    let consumer = first.consumer("c").run(store.clone()).unwrap();
    eventually(|| trio.nodes.iter().all(|node| node.status().producers[0].consumers.len() == 1));
    consumer.close().unwrap();
    let reader = dialler("reader", standby);
    let consumer = reader.consumer("c").run(store.clone()).unwrap();
    trio.append(2, 4000);
    consumer.wait("p", Seq(4000), LONG).unwrap();
}

#[test]
fn a_member_that_is_behind_does_not_choose_where_a_late_consumer_begins() {
    let mut trio = Trio::start(64 * KIB);
    trio.close(0);
    trio.append(1, 10);
    (1..3).for_each(|member| trio.close(member));
    trio.join(0);
    let far = dialler("far", &trio.nodes[0]);
    let consumers = [&far, &trio.nodes[0]].map(|node| {
        let (seen, seqs) = std::sync::mpsc::channel();
        let sink = MemorySink::new(move |op| Ok(seen.send(op.seq().0)?));
        (node.consumer(node.name()).start(Start::Latest).run(sink).unwrap(), seqs)
    });
    told(&far, "has not caught up");
    assert!(trio.nodes[0].status().producers[0].consumers.is_empty(), "they would pin its ring");
    (1..3).for_each(|member| trio.join(member));
    consumers.iter().for_each(|(consumer, _)| consumer.wait("p", Seq(10), LONG).unwrap());
    trio.append(11, 12);
    for (consumer, seqs) in consumers {
        consumer.wait("p", Seq(12), LONG).unwrap();
        assert_eq!(Vec::from_iter(seqs.try_iter()), [11, 12]);
    }
}

#[test]
fn a_standby_whose_ring_is_full_says_so_and_so_does_its_leader() {
    let nodes = ["a", "b"].map(|name| {
        Node::builder(name).listen("127.0.0.1:0").timeout(Duration::from_secs(1)).spawn().unwrap()
    });
    let (members, arbiter) =
        (nodes.each_ref().map(|node| (node.name(), address(node))), MemoryArbiter::default());
    let [large, _small] = [(&nodes[0], MIB), (&nodes[1], 64 * KIB)].map(|(node, len)| {
        let builder = node.replica("p", Ring::memory(len).unwrap()).members(members);
        builder.arbiter(arbiter.clone()).join().unwrap()
    });
    eventually(|| Set::new("p", arbiter.clone()).unwrap().set_successor(Some("a")).is_ok());
    let mut leader = large.lead(LONG).unwrap();
    (0..100).for_each(|_| _ = leader.append(&[0; 1000]).unwrap());
    told(&nodes[1], "its ring is full");
    told(&nodes[0], "to keep up");
}

#[test]
fn a_writers_op_that_is_too_large_for_the_set_can_be_skipped() {
    let trio = Trio::start(64 * KIB);
    let (till, leader) = (trio.client("till"), &trio.nodes[trio.append(1, 1)]);
    let mut writer = producer(&till, "till-1");
    let seq = writer.append(&[0; 20_000]).unwrap();
    eventually(|| {
        leader.find_consumer("p").is_some_and(|intake| intake.skip("till-1", seq).is_ok())
    });
    writer.wait_for(&["p"], seq, Until::Durable, LONG).unwrap();
}

#[test]
fn a_members_ring_cannot_be_taken_out_of_its_set() {
    let mut trio = Trio::start(MIB);
    trio.close(0);
    let mut ring = Ring::open(trio.dir.path().join("a"), MIB).unwrap();
    assert!(matches!(
        [ring.promote(99), ring.demote()],
        [Err(RingError::OfMember(_)), Err(RingError::OfMember(_))]
    ));
    assert!(matches!(trio.nodes[0].producer("p", ring), Err(Error::Ring(RingError::OfMember(_)))));
    trio.join(0);
    trio.settle();
}

#[test]
fn a_member_with_an_empty_disk_begins_at_what_is_retained_and_can_then_lead() {
    let mut trio = Trio::start(64 * KIB);
    let (reader, store) = (trio.client("reader"), Store::default());
    let consumer = reader.consumer("c").run(store.clone()).unwrap();
    let leader = trio.append(1, 5000);
    let wiped = (leader + 1) % 3;
    trio.wipe(wiped);
    trio.join(wiped);
    trio.replica(leader).hand_over(Some(trio.nodes[wiped].name()), LONG).unwrap();
    assert_eq!(trio.append(5001, 9000), wiped);
    consumer.wait("p", Seq(9000), LONG).unwrap();
    store.assert_holds("p", 9000);
}

#[test]
fn the_state_of_a_member_with_an_empty_disk_is_rebuilt_from_another_members_snapshot() {
    let mut trio = Trio::start(64 * KIB);
    let apply = |trio: &Trio, member: usize| {
        let counter = Counter::sharing(trio.counts[member].clone());
        trio.nodes[member].consumer("state").from("p").accept_snapshots().run(counter).unwrap()
    };
    let mut consumers = Vec::from_iter((0..3).map(|member| apply(&trio, member)));
    for node in &trio.nodes {
        eventually(|| node.status().producers[0].consumers.len() == 3);
    }
    let wiped = (trio.append(1, 5000) + 1) % 3;
    consumers.iter().for_each(|consumer| consumer.wait("p", Seq(5000), LONG).unwrap());
    consumers.remove(wiped).close().unwrap();
    trio.wipe(wiped);
    trio.counts[wiped].store(0, Ordering::SeqCst);

    trio.join(wiped);
    let rebuilt = apply(&trio, wiped);
    rebuilt.wait("p", Seq(5000), LONG).unwrap();
    trio.set().set_successor(Some(trio.nodes[wiped].name())).unwrap();
    trio.replica(wiped).lead(LONG).unwrap();
    assert_eq!(trio.append(5001, 9000), wiped);
    rebuilt.wait("p", Seq(9000), LONG).unwrap();
    assert_eq!(trio.counts[wiped].load(Ordering::SeqCst), 9000);
}

#[test]
fn with_too_few_intact_members_nothing_is_guessed_until_an_operator_accepts_the_loss() {
    let mut trio = Trio::start(MIB);
    let leader = trio.append(1, 3);
    let (wiped, whole) = ((leader + 1) % 3, (leader + 2) % 3);
    let office = trio.client("office");
    office.consumer("c").run(Store::default()).unwrap().wait("p", Seq(3), LONG).unwrap();
    eventually(|| trio.replica(whole).status().appended == 3);
    eventually(|| trio.nodes[whole].status().producers[0].consumers.len() == 1);
    drop(office);
    trio.arbiter.1.store(true, Ordering::Relaxed);
    [leader, wiped].into_iter().for_each(|member| trio.wipe(member));
    trio.arbiter.1.store(false, Ordering::Relaxed);
    [leader, wiped].into_iter().for_each(|member| trio.join(member));
    eventually(|| trio.has_problem(whole, "released ops may be missing"));
    assert!(!trio.has_problem(whole, "dead consumer"));
    trio.set().accept_loss().unwrap();
    trio.append(4, 4);
}

#[test]
fn a_consumer_that_is_away_for_two_takeovers_resumes_at_any_member() {
    let mut trio = Trio::start(64 * KIB);
    let (first, [store, other]) = (trio.append(1, 10), [Store::default(), Store::default()]);
    let visit = |member: &Node, last| {
        let node = Node::builder("visitor").connect(address(member)).spawn().unwrap();
        node.consumer("away").run(store.clone()).unwrap().wait("p", Seq(last), LONG).unwrap();
    };
    visit(&trio.nodes[first], 10);
    let reader = trio.client("reader");
    reader.consumer("eager").run(other).unwrap();
    for first_op in [11, 301] {
        let leader = trio.append(first_op, first_op + 289);
        trio.close(leader);
        trio.leader();
        trio.join(leader);
        trio.settle();
    }
    for node in &trio.nodes {
        eventually(|| node.status().producers[0].consumers.iter().any(|it| it.consumer == "away"));
    }
    visit(&trio.nodes[(first + 1) % 3], 590);
    store.assert_holds("p", 590);
}

#[test]
fn each_op_of_a_writer_enters_the_set_once_while_its_members_restart_in_turn() {
    let mut trio = Trio::start(MIB);
    let (till, reader, store) = (trio.client("till"), trio.client("reader"), Store::default());
    let consumer = reader.consumer("c").run(store.clone()).unwrap();
    let mut writer = producer(&till, "till-1");
    for member in [0, 1, 2, 0, 1, 2] {
        append(&mut writer, 2000);
        trio.close(member);
        append(&mut writer, 500);
        trio.join(member);
        trio.settle();
    }
    writer.wait_for(&["p"], writer.appended(), Until::Durable, LONG).unwrap();
    consumer.wait("p", writer.appended(), LONG).unwrap();
    store.assert_holds("p", 15_000);
}

#[test]
fn a_writers_key_and_headers_are_unchanged() {
    let trio = Trio::start(MIB);
    let (till, (seen, is_seen)) = (trio.client("till"), std::sync::mpsc::channel());
    let sink = MemorySink::new(move |op| {
        let headers =
            Vec::from_iter(op.headers().map(|(name, value)| (name.to_owned(), value.to_vec())));
        Ok(seen.send((op.key().map(Vec::from), headers, op.payload().to_vec()))?)
    });
    trio.nodes[0].consumer("state").from("p").run(sink).unwrap();
    producer(&till, "till-1")
        .append(Draft::new("two teas").key("table 4").headers(&[("by", b"hand")]))
        .unwrap();
    let expected =
        (Some(b"table 4".to_vec()), vec![("by".into(), b"hand".to_vec())], b"two teas".to_vec());
    assert_eq!(is_seen.recv_timeout(LONG).unwrap(), expected);
}

#[test]
fn a_leader_is_replaced_by_a_new_member_while_the_set_runs() {
    let mut trio = Trio::start(MIB);
    let (old, new) = (trio.append(1, 100), listener("d"));
    trio.replicas.push(Some(trio.builder(&new).join().unwrap()));
    told(&new, "is not among its members");
    trio.set().add_member("d", &address(&new).to_string()).unwrap();
    trio.nodes.push(new);
    trio.set().remove_member(trio.nodes[old].name()).unwrap();
    eventually(|| trio.set().status().unwrap().members.len() == 3);
    trio.close(old);
    trio.settle();
    trio.append(101, 200);
    eventually(|| trio.replica(3).status().released == 200);
}

#[test]
fn a_peer_that_the_rules_do_not_allow_is_no_member() {
    let allows = |_: &str, action: Action<'_>| !matches!(action, Action::Replicate { .. });
    let nodes = [
        Node::builder("a").listen("127.0.0.1:0").authorise(allows).spawn().unwrap(),
        listener("b"),
    ];
    let (members, arbiter) =
        (nodes.each_ref().map(|node| (node.name(), address(node))), MemoryArbiter::default());
    let replicas = nodes.each_ref().map(|node| {
        node.replica("p", Ring::memory(MIB).unwrap())
            .members(members)
            .arbiter(arbiter.clone())
            .join()
            .unwrap()
    });
    told(&nodes[1], "may not be a member of replica set");
    assert!(replicas.iter().all(|replica| replica.status().leader.is_none()));
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_cause() {
    let (node, dir) = (listener("a"), tempfile::tempdir().unwrap());
    let refusal = |set_up: fn(ReplicaBuilder) -> ReplicaBuilder| {
        let builder =
            node.replica("p", Ring::memory(MIB).unwrap()).arbiter(MemoryArbiter::default());
        set_up(builder).join().unwrap_err().to_string()
    };
    assert!(refusal(|it| it.members([("b", "127.0.0.1:1")])).contains("not among the members"));
    assert!(
        refusal(|it| it.members([("a", "127.0.0.1:1"), ("b", "127.0.0.1:1")])).contains("clashes")
    );
    assert!(refusal(|it| it.members([("a", "127.0.0.1:1")]).acks(1)).contains("acknowledgements"));
    assert!(refusal(|it| it.members([("a", "nowhere")])).contains("HOST:PORT"));
    assert!(refusal(|it| it.writers("*")).contains("its own writer"));
    assert!(refusal(ReplicaBuilder::synced).contains("no synced copies"));
    node.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap().close().unwrap();
    let builder =
        node.replica("p", Ring::open(&dir, MIB).unwrap()).arbiter(MemoryArbiter::default());
    assert!(builder.join().unwrap_err().to_string().contains("member of a replica set"));
}

#[test]
fn a_set_of_one_releases_by_itself() {
    let node = listener("a");
    let builder = node.replica("p", Ring::memory(MIB).unwrap()).members([("a", address(&node))]);
    let mut leader = builder.arbiter(MemoryArbiter::default()).join().unwrap().lead(LONG).unwrap();
    for _ in 0..100 {
        let seq = leader.append("op").unwrap();
        leader.wait(seq, Until::Released, LONG).unwrap();
    }
    assert_eq!(leader.confirm(LONG).unwrap(), Seq(100));
}

#[test]
fn a_set_is_led_filled_and_handed_over_by_futures() {
    use futures_lite::future::{block_on, poll_once};

    let trio = Trio::start(64 * KIB);
    let (first, mut leader) = trio.leader();
    let (second, store) = ((first + 1) % 3, Store::default());
    assert!(trio.replica(second).try_lead().unwrap().is_none());
    assert!(block_on(poll_once(trio.replica(second).lead_async())).is_none());
    let stored = (1..).take_while(|&seq| leader.try_append(&payload(seq)).is_ok()).count() as u64;
    let client = trio.client("office");
    let consumer = client.consumer("c").run(store.clone()).unwrap();
    block_on(async {
        for seq in stored + 1..=5000 {
            leader.append_async(&payload(seq)).await.unwrap();
        }
        leader.wait_async(Seq(5000), Until::Released).await.unwrap();
        assert_eq!(leader.confirm_async().await.unwrap(), Seq(5000));
    });
    assert!(leader.try_wait(Seq(5000), Until::Released).unwrap());

    let hand_over = trio.replica(first).hand_over_async(Some(trio.nodes[second].name()));
    let mut successor =
        finish_after(trio.replica(second).lead_async(), || block_on(hand_over).unwrap()).unwrap();
    assert!(matches!(block_on(leader.append_async("late")), Err(AppendError::NotLeader(_))));
    let last = block_on(successor.append_group_async(&[Draft::new(&payload(5001))])).unwrap();
    block_on(consumer.wait_async("p", last)).unwrap();
    store.assert_holds("p", 5001);
}

#[test]
fn a_confirmation_and_a_handover_are_started_and_then_tried() {
    let trio = Trio::start(64 * KIB);
    let (first, mut leader) = trio.leader();
    let seq = leader.append(&payload(1)).unwrap();
    leader.wait(seq, Until::Released, LONG).unwrap();
    let confirmation = leader.start_confirm();
    eventually(|| confirmation.try_wait().unwrap() == Some(seq));

    assert!(matches!(trio.replica(first).start_hand_over(Some("")), Err(WaitError::Name(_))));
    let mut handover = trio.replica(first).start_hand_over(Some("nobody")).unwrap();
    assert!(!handover.try_wait().unwrap());
    // The earlier request is dropped after the later one is made.
    let second = (first + 1) % 3;
    handover = trio.replica(first).start_hand_over(Some(trio.nodes[second].name())).unwrap();
    eventually(|| handover.try_wait().unwrap());
    trio.replica(second).lead(LONG).unwrap();
    assert!(matches!(leader.start_confirm().try_wait(), Err(WaitError::NotLeader(_))));

    trio.replica(second).hand_over(Some(trio.nodes[first].name()), LONG).unwrap();
    trio.replica(first).lead(LONG).unwrap().confirm(LONG).unwrap();
    assert!(handover.try_wait().unwrap());
}

#[test]
fn a_leader_that_takes_in_writers_has_let_go_of_its_ring_when_it_has_closed() {
    let dir = tempfile::tempdir().unwrap();
    let (node, mut driver) = Node::builder("a").listen("127.0.0.1:0").build().unwrap();
    let builder = node.replica("p", Ring::open(dir.path(), MIB).unwrap()).writers("till-*");
    let builder = builder.members([("a", address(&node))]).arbiter(MemoryArbiter::default());
    let replica = builder.join().unwrap();
    eventually(|| driver.poll(Duration::ZERO).is_ok() && node.find_consumer("p").is_some());
    replica.close().unwrap();
    Ring::open(dir.path(), MIB).unwrap();
}
