//! The channels that are open in a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::queues::ChannelQueues;
use crate::base::notifier::Notifier;
use crate::context::{Command, Context};
use crate::error::{Error, check_vacancy};
use crate::proto::{ChannelPort, ChannelProfile, MAX_CHANNELS};
use crate::wire::Name;

pub(crate) struct ChannelTable {
    context: Arc<Context>,
    /// `None` once the node has shut down.
    channels: Mutex<Option<BTreeMap<Name, Arc<ChannelQueues>>>>,
}

impl ChannelTable {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, channels: Mutex::new(Some(BTreeMap::new())) })
    }

    pub(super) fn open(&self, profile: ChannelProfile) -> Result<Arc<ChannelQueues>, Error> {
        self.context.wait_for_room()?;
        let mut channels = self.channels.lock();
        let channels = channels.as_mut().ok_or(Error::Closed)?;
        let (name, notifier) = (profile.name.clone(), Notifier::new());
        check_vacancy(channels, "channel", &name, MAX_CHANNELS)?;
        let queues = Arc::new(ChannelQueues::new(profile, notifier.clone()));
        self.context.post(Command::AddChannel(queues.clone(), notifier))?;
        channels.insert(name, queues.clone());
        Ok(queues)
    }

    pub(super) fn close(&self, queues: &Arc<ChannelQueues>) {
        let name = &queues.profile().name;
        if let Some(channels) = &mut *self.channels.lock()
            && channels.get(name).is_some_and(|open| Arc::ptr_eq(open, queues))
        {
            channels.remove(name);
            if self.context.post(Command::RemoveChannel(queues.clone())).is_err() {
                queues.close();
            }
        }
    }

    pub fn close_all(&self) {
        let channels = self.channels.lock().take();
        channels.iter().flat_map(BTreeMap::values).for_each(|queues| queues.close());
    }
}
