//! Starts a node's threads, each of which first runs the application's hook.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use super::fault::guarded;

type Hook = Arc<dyn Fn(&str) + Send + Sync>;

thread_local! {
    /// The spawner that started this thread.
    static CURRENT: RefCell<Spawner> = RefCell::default();
}

#[derive(Clone, Default)]
pub(crate) struct Spawner(Option<Hook>);

impl Spawner {
    pub fn with_hook(hook: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(hook)))
    }

    pub fn spawn(
        &self,
        name: &'static str,
        run: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let spawner = self.clone();
        Builder::new().name(name.into()).spawn(move || {
            spawner.run_hook(name);
            CURRENT.set(spawner);
            run();
        })
    }

    /// The thread must do its work even if the hook panics, or its node would stall.
    fn run_hook(&self, name: &str) {
        let Some(hook) = &self.0 else { return };
        let outcome = guarded(|| {
            hook(name);
            Ok(())
        });
        if let Err(failure) = outcome {
            tracing::error!("the hook for thread {name} failed: {failure}");
        }
    }
}

/// A thread's own handle may be dropped on it, with whatever owns that.
pub(crate) fn join_unless_current(thread: JoinHandle<()>) {
    if thread.thread().id() != std::thread::current().id() {
        let _ = thread.join();
    }
}

/// For the adapters. It starts a thread with the hook of the node whose thread this is, if it is any's.
#[doc(hidden)]
pub fn spawn_helper(name: &'static str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    CURRENT.with_borrow(|spawner| spawner.spawn(name, run)).map(drop)
}
