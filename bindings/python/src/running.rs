//! A node, for as long as Python has not closed it or still has anything that was made from it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::{PyResult, Python};

use crate::errors::closed;
use crate::fork::{Activity, Local};

/// What would hold up a node's shutdown, or keep its files open afterwards.
pub trait Close: Send + Sync {
    /// It may block, and may be called again.
    fn close(&self);
}

/// What is to be closed together, as far as it still exists.
#[derive(Default)]
pub struct CloseList(Mutex<Vec<Weak<dyn Close>>>);

impl CloseList {
    pub fn add<T: Close + 'static>(&self, value: T) -> Arc<T> {
        let (value, mut list) = (Arc::new(value), self.0.lock());
        if list.len() == list.capacity() {
            list.retain(|entry| entry.strong_count() > 0);
        }
        list.push(Arc::<T>::downgrade(&value));
        value
    }

    /// The latest goes first.
    pub fn close_all(&self) {
        let list = std::mem::take(&mut *self.0.lock());
        list.iter().rev().filter_map(Weak::upgrade).for_each(|entry| entry.close());
    }
}

pub struct Running {
    node: Mutex<Option<(oncewire::Node, Activity)>>,
    parts: CloseList,
}

impl Running {
    pub fn new(node: oncewire::Node, activity: Activity) -> Arc<Self> {
        Arc::new(Self { node: Mutex::new(Some((node, activity))), parts: CloseList::default() })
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
        Part(Local::new((self.parts.add(value), self.clone())))
    }

    pub fn close(&self) {
        let node = self.node.lock().take();
        self.parts.close_all();
        drop(node);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Python's other threads go on while the node shuts down.
        Python::try_attach(|py| py.detach(|| self.close()));
    }
}

/// Something of a node's, as a Python object holds it.
pub struct Part<T>(Local<(Arc<T>, Arc<Running>)>);

impl<T> Part<T> {
    pub fn get(&self) -> PyResult<&Arc<T>> {
        self.0.get().map(|(value, _)| value)
    }

    pub fn try_clone(&self) -> PyResult<Self> {
        Ok(Self(Local::new(self.0.get()?.clone())))
    }
}
