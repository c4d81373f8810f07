//! The consumers that a producer is waiting for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use indicatif::HumanCount;
use oncewire::{Producer, Registered, Retention};

use crate::console::say;

/// How long a consumer that has halted is given to come back, as it does under `oncewire resolve`.
const HALT_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Laggards {
    /// The consumers that lacked ops at the last update.
    behind: Vec<Registered>,
    /// The stall that was last reported for each consumer.
    reported: BTreeMap<String, String>,
    halted_since: Option<Instant>,
}

impl Laggards {
    /// Looks at the consumers again, and reports each new stall.
    pub fn update(&mut self, producer: &Producer, standbys: &[String]) {
        self.behind = producer.consumers();
        self.behind.retain(|consumer| {
            consumer.progress.durable.seq < producer.appended()
                && !consumer.is_evicted
                && consumer.retention != Retention::Observer
        });
        let has_halt = self.behind.iter().any(|consumer| consumer.halt.is_some());
        self.halted_since = has_halt.then(|| self.halted_since.unwrap_or_else(Instant::now));
        for Registered { name, stall, is_linked, .. } in &self.behind {
            let stall = if !is_linked && standbys.contains(name) {
                Some("it is not linked, and nothing is released without it")
            } else {
                stall.as_ref().map(|stall| &*stall.detail)
            };
            if let Some(stall) = stall
                && self.reported.insert(name.clone(), stall.into()).as_deref() != Some(stall)
            {
                say(format_args!("consumer {name:?} is stalled: {stall}"));
            }
        }
    }

    /// Fails if one has halted, once the others that are linked have caught up.
    pub fn refuse_halted(&self) -> anyhow::Result<()> {
        let is_final = self.halted_since.is_some_and(|since| since.elapsed() > HALT_GRACE)
            && !self.behind.iter().any(|consumer| consumer.is_linked);
        match self.behind.iter().find_map(|consumer| Some((&consumer.name, consumer.halt.clone()?)))
        {
            Some((name, halt)) if is_final => Err(halt).context(format!(
                "consumer {name:?} cannot be served (to go on without it, use --forget)"
            )),
            _ => Ok(()),
        }
    }

    pub fn describe(&self) -> String {
        let describe = |Registered { name, progress, is_linked, .. }: &Registered| {
            let link = if *is_linked { "" } else { ", not linked" };
            format!("{name} (at {}{link})", HumanCount(progress.durable.seq.0))
        };
        let names = self.behind.iter().map(describe).reduce(|all, one| format!("{all}, {one}"));
        format!("waiting for {}", names.as_deref().unwrap_or("a consumer"))
    }
}
