//! `oncewire dead`: lists, replays or discards dead letters, in a queue's files or through its node.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use anyhow::bail;
use oncewire::jobs::{DeadLetter, DeadLetters, JobId};
use serde::{Deserialize, Serialize};

use crate::admin::RunningQueue;
use crate::args::{Dead, Format, Usage};
use crate::console::say;
use crate::format::json::{Contents, Output};
use crate::inspect::written;
use crate::{queue, signals, units};

/// What to do with the next page of dead letters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    action: Action,
    /// The last id of the page before.
    after: Option<String>,
    /// With none, it is for all.
    jobs: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Action {
    List { format: Format, is_for_people: bool },
    Replay,
    Discard,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    /// There is none after the last page.
    last: Option<String>,
    lines: String,
    latest_death: Option<SystemTime>,
    found: u64,
    done: u64,
}

impl Order {
    pub fn carry_out(&self, letters: &DeadLetters) -> anyhow::Result<Page> {
        let after = self.after.as_deref().map(str::parse::<JobId>).transpose()?;
        let mut listed = letters.list(after.as_ref())?;
        let last = listed.last().map(|letter| letter.id.to_string());
        listed.retain(|letter| self.jobs.is_empty() || self.jobs.contains(&letter.id.to_string()));
        let mut page = Page { last, found: listed.len() as u64, ..Page::default() };
        let ids = listed.iter().map(|letter| &letter.id);
        match self.action {
            Action::List { format, is_for_people } => {
                page.lines.extend(listed.iter().map(|letter| line(letter, format, is_for_people)));
                page.latest_death = listed.iter().filter_map(|letter| letter.died_at).max();
            }
            Action::Replay => page.done = letters.replay(ids)?,
            Action::Discard => page.done = letters.discard(ids)?,
        }
        Ok(page)
    }
}

enum Store {
    Files(DeadLetters),
    Running(RunningQueue),
}

fn open(args: &Dead) -> anyhow::Result<Store> {
    if args.queue.is_none() && oncewire::Ring::inspect(&args.dir).is_ok() {
        bail!(Usage(format!("{:?} is a ring: name its queue with --queue", args.dir)));
    }
    let dir = args.queue.as_ref().map_or(args.dir.clone(), |name| queue::dir_in(&args.dir, name));
    if let Some(name) = args.queue.as_ref().filter(|_| !dir.exists()) {
        bail!("no `send` has run a queue called {name:?} on {:?}: check both", args.dir);
    }
    match RunningQueue::find(&dir) {
        Some(queue) => Ok(Store::Running(queue)),
        None => Ok(Store::Files(DeadLetters::open(&dir)?)),
    }
}

pub fn run(args: &Dead) -> anyhow::Result<()> {
    let action = match (args.replay, args.discard) {
        (true, _) => Action::Replay,
        (_, true) => Action::Discard,
        _ => Action::List { format: args.format, is_for_people: io::stdout().is_terminal() },
    };
    let jobs = args.job.iter().map(JobId::to_string).collect();
    let (store, mut order) = (open(args)?, Order { action, after: None, jobs });
    let (mut found, mut done, mut latest_death) = (0, 0, None);
    while !signals::should_stop() {
        let page = match &store {
            Store::Files(letters) => order.carry_out(letters)?,
            Store::Running(queue) => queue.carry_out(&order)?,
        };
        written(io::stdout().write_all(page.lines.as_bytes()))?;
        latest_death = latest_death.max(page.latest_death);
        (found, done, order.after) = (found + page.found, done + page.done, page.last);
        if order.after.is_none() {
            break;
        }
    }
    match action {
        Action::List { format: Format::Plain, is_for_people: false } => {
            if let Some(date) = latest_death.map(units::date) {
                say(format_args!("the latest died at {date}; --format json gives each one's time"));
            }
        }
        Action::List { .. } => {}
        Action::Replay => say(format_args!("dead letters replayed: {done} of {found}")),
        Action::Discard => say(format_args!("dead letters discarded: {done} of {found}")),
    }
    if found < order.jobs.len() as u64 {
        bail!("not every job that was named is a dead letter: leave out --job to see which are");
    }
    Ok(())
}

fn line(letter: &DeadLetter, format: Format, is_for_people: bool) -> String {
    let DeadLetter { id, attempts, reason, key, headers, payload, .. } = letter;
    let died_at = letter.died_at.map(units::date);
    if format == Format::Plain {
        // Scripts rely on the four columns, so only a terminal gets a fifth.
        let when = died_at.as_ref().filter(|_| is_for_people);
        let when = when.map_or(String::new(), |date| format!("{date}\t"));
        let (reason, payload) =
            (reason.replace(char::is_control, " "), String::from_utf8_lossy(payload));
        return format!("{when}{id}\t{attempts}\t{reason}\t{}\n", payload.escape_debug());
    }
    let headers = headers.iter().map(|(name, value)| (&**name, &**value));
    let mut output = Output::of_job(id, Contents::new(key.as_deref(), headers, payload));
    output.attempts = Some(*attempts);
    output.reason = Some(reason);
    output.died_at = died_at;
    let mut line = Vec::new();
    output.write(&mut line);
    String::from_utf8(line).expect("JSON is UTF-8")
}
