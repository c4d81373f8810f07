//! `recv --out`: a file sink that goes on in a new file at SIGHUP.

use std::path::Path;
use std::sync::Arc;

use oncewire::{Checkpoint, Fault, FileSink, Group, Sink};
use parking_lot::Mutex;

use crate::console::say;
use crate::format::Encoder;
use crate::signals::Hangups;

/// The consumer has one handle as its sink. The main thread has another, to rotate while no op comes.
#[derive(Clone)]
pub struct RotatedFile(Arc<Mutex<State>>);

struct State {
    sink: FileSink,
    hangups: Hangups,
    /// How many calls have failed since the last commit, and why the last did.
    failures: (u32, String),
}

impl RotatedFile {
    pub fn open(path: &Path, mut encoder: Encoder) -> anyhow::Result<Self> {
        let hangups = Hangups::watch()?;
        let sink = FileSink::open(path)?.format(move |op, out| encoder.encode(op, out));
        Ok(Self(Arc::new(Mutex::new(State { sink, hangups, failures: (0, String::new()) }))))
    }

    pub fn tick(&self) {
        // A commit that is under way does this itself.
        if let Some(mut state) = self.0.try_lock() {
            state.rotate_if_asked();
        }
    }

    /// Why it is failing, if it has done that so many times.
    pub fn failed(&self, times: u32) -> Option<String> {
        let state = self.0.try_lock()?;
        (state.failures.0 >= times).then(|| state.failures.1.clone())
    }

    fn call<T>(&self, method: impl FnOnce(&mut FileSink) -> Result<T, Fault>) -> Result<T, Fault> {
        let mut state = self.0.lock();
        state.rotate_if_asked();
        let outcome = method(&mut state.sink);
        if let Err(fault) = &outcome {
            state.failures = (state.failures.0 + 1, fault.to_string());
        }
        state.sink.take_notices().into_iter().for_each(say);
        outcome
    }
}

impl State {
    fn rotate_if_asked(&mut self) {
        if self.hangups.take()
            && let Err(error) = self.sink.reopen()
        {
            say(format_args!("cannot go on in a new file: {error}"));
        }
        self.sink.take_notices().into_iter().for_each(say);
    }
}

impl Sink for RotatedFile {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        self.call(Sink::load)
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.call(|sink| sink.commit(group))?;
        self.0.lock().failures.0 = 0;
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.call(Sink::sync)
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.call(|sink| sink.rollback(group))
    }
}
