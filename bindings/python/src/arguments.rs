//! Python's arguments, as values that Rust can keep while it waits.

use std::time::Duration;

use oncewire::Draft;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBytes, PyMapping, PyMemoryView, PyString};

use crate::errors::raise;

/// Text as UTF-8, or any bytes. It never changes: a buffer that could is copied.
pub enum Payload {
    Bytes(PyBackedBytes),
    Text(PyBackedStr),
}

impl<'a, 'py> FromPyObject<'a, 'py> for Payload {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            return Ok(Self::Bytes(bytes.to_owned().into()));
        }
        if object.is_instance_of::<PyString>() {
            return object.extract().map(Self::Text);
        }
        let Ok(view) = PyMemoryView::from(&object) else {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("expected bytes or str, not {kind}")));
        };
        Ok(Self::Bytes(view.call_method0("tobytes")?.extract()?))
    }
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

/// An op that is yet to be appended.
pub struct NewOp {
    pub payload: Payload,
    pub key: Option<Payload>,
    headers: Vec<(PyBackedStr, Payload)>,
}

impl NewOp {
    pub fn new(
        payload: Payload,
        key: Option<Payload>,
        headers: Option<&Bound<'_, PyMapping>>,
    ) -> PyResult<Self> {
        let headers = headers.map_or(Ok(Vec::new()), |headers| headers.items()?.extract())?;
        Ok(Self { payload, key, headers })
    }

    pub fn headers(&self) -> Vec<(&str, &[u8])> {
        self.headers.iter().map(|(name, value)| (&**name, value.as_ref())).collect()
    }

    /// `headers` are its own, which a draft can only borrow.
    pub fn draft<'a>(&'a self, headers: &'a [(&'a str, &'a [u8])]) -> Draft<'a> {
        let draft = Draft::new(&self.payload).headers(headers);
        self.key.as_ref().map_or(draft, |key| draft.key(key))
    }
}

/// One string, or a sequence of them.
#[derive(Default)]
pub struct Texts(pub Vec<String>);

impl<'a, 'py> FromPyObject<'a, 'py> for Texts {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return Ok(Self(vec![object.extract()?]));
        }
        object.extract().map(Self)
    }
}

/// A time in seconds. Infinity never runs out.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl Seconds {
    pub const fn of(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(raise::UsageError::new_err(format!(
                "a time of {seconds} seconds is not possible: give 0 or more"
            ))),
        }
    }
}

/// The value that `word` stands for, among `choices`.
pub fn choose<T: Copy>(argument: &str, word: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let found = choices.iter().find(|(name, _)| *name == word).map(|&(_, value)| value);
    found.ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| name));
        raise::UsageError::new_err(format!("{argument} cannot be {word:?}: choose from {names:?}"))
    })
}
