//! A node, for as long as Python has not closed it or still has anything that was made from it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::PyResult;

use crate::errors::closed;
use crate::fork::{Activity, Local};

/// What would hold up a node's shutdown, or keep its files open afterwards.
pub trait Close: Send + Sync {
    /// It may block, and may be called again.
    fn close(&self);
}

pub struct Running {
    node: Mutex<Option<(oncewire::Node, Activity)>>,
    parts: Mutex<Vec<Weak<dyn Close>>>,
}

impl Running {
    pub fn new(node: oncewire::Node, activity: Activity) -> Arc<Self> {
        Arc::new(Self { node: Mutex::new(Some((node, activity))), parts: Mutex::default() })
    }

    pub fn node(&self) -> PyResult<oncewire::Node> {
        self.node.lock().as_ref().map(|(node, _)| node.lend()).ok_or_else(|| closed("node"))
    }

    /// Has `value` keep the node running.
    pub fn adopt<T>(self: &Arc<Self>, value: T) -> Part<T> {
        Part(Local::new((Arc::new(value), self.clone())))
    }

    /// As [`Self::adopt`], and has it closed before the node.
    pub fn adopt_closing<T: Close + 'static>(self: &Arc<Self>, value: T) -> Part<T> {
        let value = Arc::new(value);
        let mut parts = self.parts.lock();
        parts.retain(|part| part.strong_count() > 0);
        parts.push(Arc::<T>::downgrade(&value));
        Part(Local::new((value, self.clone())))
    }

    pub fn close(&self) {
        let node = self.node.lock().take();
        let parts = std::mem::take(&mut *self.parts.lock());
        parts.iter().rev().filter_map(Weak::upgrade).for_each(|part| part.close());
        drop(node);
    }
}

/// Something of a node's, as a Python object holds it.
pub struct Part<T>(Local<(Arc<T>, Arc<Running>)>);

impl<T> Part<T> {
    pub fn get(&self) -> PyResult<&Arc<T>> {
        self.0.get().map(|(value, _)| value)
    }
}
