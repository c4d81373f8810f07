//! An arbiter that is down, restored or lost.

use std::sync::atomic::Ordering;

use oncewire::replica::{Arbiter, MemoryArbiter, Remedy, Set};
use oncewire::*;

use super::trio::Trio;
use crate::support::*;

#[test]
fn the_leader_goes_on_while_the_arbiter_is_down_and_the_status_says_what_cannot() {
    let mut trio = Trio::start(MIB);
    let leader = trio.append(1, 1);
    trio.arbiter.1.store(true, Ordering::Relaxed);
    eventually(|| trio.has_problem(leader, "no takeover is possible"));
    assert!(!trio.replica(leader).status().survives_loss);
    for (seq, standby) in [(2, (leader + 1) % 3), (3, (leader + 2) % 3)] {
        trio.close(standby);
        assert_eq!(trio.append(seq, seq), leader);
        trio.join(standby);
    }
}

#[test]
fn an_arbiter_that_has_lost_the_record_is_refused_until_it_is_given_that_again() {
    let mut trio = Trio::start(MIB);
    let leader = trio.append(1, 1);
    *trio.arbiter.0.lock().unwrap() = MemoryArbiter::default();
    eventually(|| trio.has_problem(leader, "has no record of the set"));
    trio.replica(leader).restore_record(&mut trio.arbiter.clone()).unwrap();
    trio.close(leader);
    assert_ne!(trio.append(2, 2), leader);
}

#[test]
fn a_restored_record_is_refused_however_often_an_operator_changes_it() {
    let mut trio = Trio::start(MIB);
    let (mut backup, leader) = (MemoryArbiter::default(), trio.append(1, 1));
    backup.compare_and_set("p", None, &trio.arbiter.read("p").unwrap().unwrap()).unwrap();
    let mut stale = Set::new("p", backup.clone()).unwrap();
    (0..100).for_each(|round| stale.set_successor((round % 2 == 0).then_some("a")).unwrap());
    // The term stays, and only the standbys change.
    let gone = (leader + 1) % 3;
    trio.close(gone);
    eventually(|| !trio.replica(leader).status().members[gone].is_standby);

    *trio.arbiter.0.lock().unwrap() = backup;
    eventually(|| trio.has_problem(leader, "is older than this member's"));
    assert!(!trio.replica(leader).status().members[gone].is_standby);
    trio.replica(leader).restore_record(&mut trio.arbiter.clone()).unwrap();
    trio.join(gone);
    trio.settle();
}

/// Stops a set that has three ops in its second term, loses its arbiter, and empties the rings of `wiped`.
fn lose_arbiter(trio: &mut Trio, store: &Store, wiped: &[usize]) {
    let first = trio.append(1, 2);
    trio.replica(first).hand_over(None, LONG).unwrap();
    trio.append(3, 3);
    eventually(|| (0..3).all(|member| trio.replica(member).status().released == 3));
    trio.client("office")
        .consumer("c")
        .run(store.clone())
        .unwrap()
        .wait("p", Seq(3), LONG)
        .unwrap();
    trio.arbiter.1.store(true, Ordering::Relaxed);
    (0..3).for_each(
        |member| if wiped.contains(&member) { trio.wipe(member) } else { trio.close(member) },
    );
    *trio.arbiter.0.lock().unwrap() = MemoryArbiter::default();
    trio.arbiter.1.store(false, Ordering::Relaxed);
}

fn has_remedy(trio: &Trio, member: usize, remedy: Remedy) -> bool {
    trio.replica(member).status().problems.iter().any(|problem| problem.remedy == Some(remedy))
}

#[test]
fn members_with_empty_rings_begin_no_new_set_beside_one_that_the_arbiter_has_lost() {
    for wiped in [&[0][..], &[0, 1]] {
        let mut trio = Trio::start(MIB);
        lose_arbiter(&mut trio, &Store::default(), wiped);
        (0..3).rev().for_each(|member| trio.join(member));
        eventually(|| wiped.iter().all(|&member| trio.has_problem(member, "hold an earlier set")));
        eventually(|| (0..3).all(|member| has_remedy(&trio, member, Remedy::RestoreRecord)));
        assert_eq!(trio.set().status().unwrap().term, 0);

        trio.replica(2).restore_record(&mut trio.arbiter.clone()).unwrap();
        eventually(|| {
            if has_remedy(&trio, 2, Remedy::AcceptLoss) {
                trio.set().accept_loss().unwrap();
            }
            trio.replica(2).status().leader.is_some()
        });
        trio.append(4, 4);
        trio.settle();
    }
}

#[test]
fn a_set_that_was_begun_anew_halts_the_old_ones_consumers_and_names_its_members() {
    let (mut trio, store) = (Trio::start(MIB), Store::default());
    lose_arbiter(&mut trio, &store, &[0, 1]);
    [0, 1].into_iter().for_each(|member| trio.join(member));
    let leader = trio.append(1, 5);
    let office = trio.client("office");
    let outcome = office.consumer("c").run(store).unwrap().wait("p", Seq(5), LONG);
    assert!(
        matches!(&outcome, Err(WaitError::Halted(halt)) if matches!(halt.cause(), Cause::Recreated { .. })),
        "{outcome:?}"
    );

    trio.join(2);
    eventually(|| trio.has_problem(leader, r#"{"c"} hold another set"#));
    eventually(|| trio.has_problem(2, "it has another set of this name"));
    assert!(trio.replica(2).restore_record(&mut trio.arbiter.clone()).is_err());
    trio.wipe(2);
    trio.join(2);
    trio.settle();
}
