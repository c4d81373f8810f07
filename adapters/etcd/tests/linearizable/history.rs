//! What the clients were told, as the checker takes it.

use std::collections::BTreeMap;

use oncewire_testkit::LONG;
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

/// Each key is a register of its own.
#[derive(Clone, Debug)]
pub struct Register;

#[derive(Clone, Copy, Debug)]
pub enum Access {
    Put(u64),
    Get(u64),
}

impl Model for Register {
    type State = u64;
    type Op = Access;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(&state: &u64, &access: &Access) -> (bool, u64) {
        match access {
            Access::Put(value) => (true, value),
            Access::Get(value) => (value == state, state),
        }
    }
}

#[derive(Default)]
pub struct History(BTreeMap<u64, Vec<Operation<Register>>>);

impl History {
    /// With no time of return, its outcome is unknown: it may take effect at any later time, or never.
    pub fn note(&mut self, key: u64, op: Access, call_time: i64, return_time: Option<i64>) {
        let return_time = return_time.unwrap_or(i64::MAX);
        let operation = Operation { client_id: None, call_time, return_time, op, metadata: None };
        self.0.entry(key).or_default().push(operation);
    }

    pub fn len(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    /// The keys whose histories are not found to be linearizable.
    pub fn faulty_keys(&self) -> Vec<u64> {
        let faulty =
            self.0.iter().filter(|(_, ops)| check_operations_timeout(ops, LONG) != CheckResult::Ok);
        faulty.map(|(&key, _)| key).collect()
    }
}

#[test]
fn the_checker_finds_a_stale_read_and_a_write_that_was_said_to_have_failed() {
    let mut history = History::default();
    for key in 1..=3 {
        history.note(key, Access::Put(1), 0, Some(1));
    }
    history.note(1, Access::Get(0), 2, Some(3));
    history.note(2, Access::Get(2), 2, Some(3));
    history.note(3, Access::Put(2), 2, None);
    history.note(3, Access::Get(1), 3, Some(4));
    history.note(3, Access::Get(2), 5, Some(6));
    assert_eq!(history.faulty_keys(), [1, 2]);
}
