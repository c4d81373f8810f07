//! Runs the consumer that takes in a set's writers, for as long as this member leads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::{Shared, SharedRef};
use crate::base::fault::Failure;
use crate::base::job::{Job, Step};
use crate::consume::{Consumer, ConsumerBuilder, ConsumerTable};
use crate::error::Error;
use crate::error::SetProblem;
use crate::event::Event;

/// How soon it tries again, while the consumer of the term before has yet to end.
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// The same after a failure that the application is told of.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct WritersJob {
    pub patterns: Vec<String>,
    pub shared: Arc<SharedRef>,
    pub consumers: Arc<ConsumerTable>,
    pub attempts: u32,
}

impl WritersJob {
    /// It has the set's name on every member, so that each writer keeps its ops for one consumer.
    fn start(&self, shared: &Shared, term: u32) -> Result<Consumer, Error> {
        let builder = ConsumerBuilder::new(self.consumers.clone(), shared.log.log().producer());
        let builder = self.patterns.iter().fold(builder, |builder, pattern| builder.from(pattern));
        builder.run_intake(shared.log.clone(), term)
    }

    fn follow_term(&mut self, shared: &Shared, now: Instant) -> Step {
        let (mut intake, is_stopped) = (shared.intake.lock(), shared.log.stopped().is_some());
        let term = shared.led_term().filter(|_| !is_stopped);
        let ended = intake.take_if(|(old, _)| Some(*old) != term);
        ended.into_iter().for_each(|(_, consumer)| consumer.ask_to_close());
        let Some(term) = term.filter(|_| intake.is_none()) else {
            return if is_stopped { Step::Done } else { Step::Sleep(None) };
        };
        match self.start(shared, term) {
            Ok(consumer) => {
                *intake = Some((term, consumer));
                self.attempts = 0;
                Step::Sleep(None)
            }
            Err(_) if RETRY_PAUSE * self.attempts < FAILURE_PAUSE => {
                self.attempts += 1;
                Step::Sleep(Some(now + RETRY_PAUSE))
            }
            Err(error) => {
                let producer = shared.log.log().producer().to_string();
                let problem =
                    SetProblem::new(format!("its writers' ops are not taken in: {error}"));
                shared.context.events().emit(Event::SetProblem { producer, problem });
                Step::Sleep(Some(now + FAILURE_PAUSE))
            }
        }
    }
}

impl Job for WritersJob {
    fn poll(&mut self, now: Instant) -> Step {
        self.shared.clone().with(|shared| self.follow_term(shared, now)).unwrap_or(Step::Done)
    }

    fn handle_panic(&mut self, failure: Failure) {
        self.shared.with(|shared| {
            let what = format!("the intake of replica set {:?}", shared.log.log().producer());
            shared.context.events().emit(Event::Panicked { what, failure });
        });
    }
}
