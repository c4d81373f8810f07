//! What a member tells its application: who leads, and each problem once.

use std::collections::VecDeque;

use crate::error::SetProblem;
use crate::event::Event;
use crate::wire::{Name, SetRecord};

pub(super) struct Reporter {
    producer: String,
    /// Those that have been told, and still stand.
    problems: Vec<SetProblem>,
}

impl Reporter {
    pub fn new(producer: &Name) -> Self {
        Self { producer: producer.to_string(), problems: Vec::new() }
    }

    pub fn note_record(&self, old: &SetRecord, new: &SetRecord, events: &mut VecDeque<Event>) {
        let producer = self.producer.clone();
        if old.version == 0 && !old.members.is_empty() && settings(old) != settings(new) {
            let problem = SetProblem::new(format!(
                "the set has {}, which counts, though this member was given {}",
                settings(new),
                settings(old)
            ));
            events.push_back(Event::SetProblem { producer: producer.clone(), problem });
        }
        if let Some(leader) =
            new.active_leader().filter(|_| (old.term, old.is_active) != (new.term, true))
        {
            events.push_back(Event::NewLeader {
                producer,
                term: new.term,
                leader: leader.to_string(),
            });
        }
    }

    pub fn note_problems(&mut self, problems: &[SetProblem], events: &mut VecDeque<Event>) {
        for problem in problems.iter().filter(|problem| !self.problems.contains(problem)) {
            events.push_back(Event::SetProblem {
                producer: self.producer.clone(),
                problem: problem.clone(),
            });
        }
        problems.clone_into(&mut self.problems);
    }
}

fn settings(record: &SetRecord) -> String {
    let mut members =
        Vec::from_iter(record.members.iter().map(|it| format!("{}={}", it.name, it.address)));
    members.sort();
    format!("the members {members:?} with acks {}", record.wanted_acks())
}
