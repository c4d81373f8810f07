//! What producers and sources need of their node.

use std::sync::Arc;

use super::{Asking, Recall};
use crate::error::Error;
use crate::home::Home;
use crate::ring::Log;
use crate::status::SourceWatch;
use crate::wire::Name;

pub(crate) trait ProducerHome: Home {
    /// Whether a producer of the node's own could be opened under this name.
    fn check_producer(&self, name: &Name) -> Result<(), Error>;

    /// Has a source shown in the node's status for as long as `watch` lives.
    fn watch_source(&self, watch: &Arc<SourceWatch>);

    /// Serves the log of a source, whose epoch has been stored.
    fn add_source(&self, log: &Arc<Log>) -> Result<(), Error>;

    /// Has the loop ask every peer for a lost tail.
    fn begin_recall(&self, asking: Asking) -> Result<(), Error>;

    fn end_recall(&self, recall: Arc<Recall>);

    fn is_closed(&self) -> bool;
}
