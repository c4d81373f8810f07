//! A channel's queues, which the application's threads share with the loop.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

use super::error::ChannelError;
use crate::base::deadline::{Changed, Deadline};
use crate::base::notifier::Notifier;
use crate::error::LinkError;
use crate::proto::{
    CHANNEL_WINDOW, ChannelPort, ChannelProfile, ConnectionId, MAX_CHANNEL_FRAME, MAX_MESSAGE,
    PipeId, message_cost,
};
use crate::wire::Name;

/// The most that is kept of the messages from links that have ended.
const MAX_ORPHANED: usize = 4 << 20;

pub(super) struct ChannelQueues {
    profile: ChannelProfile,
    state: Mutex<State>,
    changed: Changed,
    /// Wakes the loop.
    notifier: Arc<Notifier>,
}

#[derive(Default)]
struct State {
    inbox: VecDeque<Incoming>,
    pipes: BTreeMap<PipeId, Pipe>,
    last_pipe: PipeId,
    /// The links that have a message or credit to send, since the loop last asked.
    ready: Vec<ConnectionId>,
    /// Counts the pipes that have opened, and those that have closed.
    changes: u64,
    waker: Option<Waker>,
    is_closed: bool,
}

pub(super) struct Incoming {
    pub pipe: PipeId,
    pub peer: Name,
    pub payload: Vec<u8>,
}

struct Pipe {
    link: ConnectionId,
    peer: Name,
    /// The body of the next frame, and its cost.
    outgoing: Vec<u8>,
    outgoing_cost: usize,
    /// The cost of the messages taken since the last grant.
    taken: usize,
}

impl ChannelQueues {
    pub fn new(profile: ChannelProfile, notifier: Arc<Notifier>) -> Self {
        Self { profile, state: Mutex::default(), changed: Changed::default(), notifier }
    }

    /// Calls `attempt` after each change, until it gives something.
    fn wait_for<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut MutexGuard<'_, State>) -> Option<T>,
    ) -> Result<T, ChannelError> {
        let mut state = self.state.lock();
        loop {
            match attempt(&mut state) {
                Some(found) => return Ok(found),
                None if state.is_closed => return Err(ChannelError::Closed),
                None => deadline.wait(&self.changed.threads, &mut state)?,
            }
        }
    }

    fn notify(&self, state: &State) {
        self.changed.notify_all();
        state.waker.iter().for_each(Waker::wake_by_ref);
    }

    pub fn changed(&self) -> &Changed {
        &self.changed
    }

    pub fn set_waker(&self, waker: Waker) {
        self.state.lock().waker = Some(waker);
    }

    pub fn changes(&self) -> u64 {
        self.state.lock().changes
    }

    pub fn pipes(&self) -> Vec<(PipeId, Name)> {
        self.state.lock().pipes.iter().map(|(&id, pipe)| (id, pipe.peer.clone())).collect()
    }

    pub fn find(&self, peer: &str, deadline: Deadline) -> Result<(PipeId, Name), ChannelError> {
        self.wait_for(deadline, |state| {
            state
                .pipes
                .iter()
                .find(|(_, pipe)| &*pipe.peer == peer)
                .map(|(&id, pipe)| (id, pipe.peer.clone()))
        })
    }

    pub fn queue(
        &self,
        id: PipeId,
        payload: &[u8],
        deadline: Deadline,
    ) -> Result<(), ChannelError> {
        if payload.len() > MAX_MESSAGE {
            return Err(ChannelError::TooLarge(payload.len()));
        }
        let is_first = self.wait_for(deadline, |state| {
            let State { pipes, ready, .. } = &mut **state;
            let Some(pipe) = pipes.get_mut(&id) else { return Some(Err(ChannelError::LinkDown)) };
            (pipe.outgoing_cost < CHANNEL_WINDOW).then(|| {
                let is_first = pipe.outgoing.is_empty();
                pipe.outgoing.extend_from_slice(&(payload.len() as u32).to_le_bytes());
                pipe.outgoing.extend_from_slice(payload);
                pipe.outgoing_cost += message_cost(payload.len());
                ready.extend(is_first.then_some(pipe.link));
                Ok(is_first)
            })
        })??;
        if is_first {
            self.notifier.notify();
        }
        Ok(())
    }

    pub fn take(&self, deadline: Deadline) -> Result<Incoming, ChannelError> {
        self.wait_for(deadline, |state| {
            let State { inbox, pipes, ready, .. } = &mut **state;
            let message = inbox.pop_front()?;
            if let Some(pipe) = pipes.get_mut(&message.pipe) {
                let was_owed = pipe.is_owed_credit();
                pipe.taken += message_cost(message.payload.len());
                if pipe.is_owed_credit() && !was_owed {
                    ready.push(pipe.link);
                    self.notifier.notify();
                }
            }
            Some(message)
        })
    }
}

impl ChannelPort for ChannelQueues {
    fn profile(&self) -> &ChannelProfile {
        &self.profile
    }

    fn take_ready(&self, visit: &mut dyn FnMut(ConnectionId)) {
        self.notifier.clear();
        self.state.lock().ready.drain(..).for_each(visit);
    }

    fn open_pipe(&self, link: ConnectionId, peer: Name) -> PipeId {
        let mut state = self.state.lock();
        state.last_pipe += 1;
        state.changes += 1;
        let id = state.last_pipe;
        state
            .pipes
            .insert(id, Pipe { link, peer, outgoing: Vec::new(), outgoing_cost: 0, taken: 0 });
        self.notify(&state);
        id
    }

    fn close_pipe(&self, id: PipeId) {
        let mut state = self.state.lock();
        let State { inbox, pipes, .. } = &mut *state;
        pipes.remove(&id);
        let mut orphaned = 0;
        inbox.retain(|message| {
            pipes.contains_key(&message.pipe) || {
                orphaned += message_cost(message.payload.len());
                orphaned <= MAX_ORPHANED
            }
        });
        state.changes += 1;
        self.notify(&state);
    }

    fn deliver(&self, id: PipeId, mut body: &[u8]) -> Result<usize, LinkError> {
        let mut state = self.state.lock();
        let State { inbox, pipes, .. } = &mut *state;
        let (Some(pipe), mut total) = (pipes.get(&id), 0) else { return Ok(0) };
        while !body.is_empty() {
            let split = body
                .split_first_chunk()
                .and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
            let (payload, rest) = split
                .filter(|(payload, _)| total + message_cost(payload.len()) <= MAX_CHANNEL_FRAME)
                .ok_or(LinkError::Violation("it sent a malformed frame on a channel"))?;
            inbox.push_back(Incoming {
                pipe: id,
                peer: pipe.peer.clone(),
                payload: payload.to_vec(),
            });
            (total, body) = (total + message_cost(payload.len()), rest);
        }
        self.notify(&state);
        Ok(total)
    }

    fn take_credit(&self, id: PipeId) -> Option<usize> {
        let mut state = self.state.lock();
        state
            .pipes
            .get_mut(&id)
            .filter(|pipe| pipe.is_owed_credit())
            .map(|pipe| mem::take(&mut pipe.taken))
    }

    fn drain(&self, id: PipeId, send: &mut dyn FnMut(&[u8])) -> usize {
        let mut state = self.state.lock();
        let Some(pipe) = state.pipes.get_mut(&id).filter(|pipe| !pipe.outgoing.is_empty()) else {
            return 0;
        };
        send(&pipe.outgoing);
        pipe.outgoing.clear();
        pipe.outgoing.shrink_to(16 << 10);
        let cost = mem::take(&mut pipe.outgoing_cost);
        if cost >= CHANNEL_WINDOW {
            self.notify(&state);
        }
        cost
    }

    fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.pipes.clear();
        state.changes += 1;
        self.notify(&state);
        state.waker = None;
    }
}

impl Pipe {
    fn is_owed_credit(&self) -> bool {
        self.taken >= CHANNEL_WINDOW / 4
    }
}
