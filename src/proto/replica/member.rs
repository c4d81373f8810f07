//! One member of a set: its role, and what it does in that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arbiter::ArbiterClient;
use super::feeds::Feeds;
use super::fetch::Fetch;
use super::fetcher::{Fetcher, RETRY_PAUSE};
use super::leadership::{Decision, Leadership};
use super::peers::{Heard, LeaderSign, Peers};
use super::port::{Handover, ReplicaPort};
use super::reporter::Reporter;
use super::view::View;
use crate::base::buffer::Chunk;
use crate::base::time::Now;
use crate::error::LinkError;
use crate::event::Event;
use crate::log::{CutProgress, MemberLog};
use crate::proto::connection::Connections;
use crate::proto::peer::{ConnectionId, StreamId};
use crate::wire::{
    Ack, FrameHeader, MemberState, Name, Position, ReplicaMessage, RosterEntry, SetRecord, Stance,
};

/// The longest pause between two looks at everything.
const MAX_TICK: Duration = Duration::from_millis(250);
/// How long a released mark waits for a batch to go with.
const MARK_LINGER: Duration = Duration::from_millis(1);

/// What a member needs in order to act.
pub(super) struct Env<'a> {
    pub connections: &'a mut Connections,
    pub events: &'a mut VecDeque<Event>,
    pub now: Now,
}

pub(super) struct Member {
    view: View,
    port: Arc<dyn ReplicaPort>,
    role: Role,
    /// The latest term that it has tried to take since it started.
    claimed: Option<u32>,
    feeds: Feeds,
    fetcher: Fetcher,
    handover: Option<Handover>,
    reporter: Reporter,
    wake_at: Instant,
    /// When to send a released mark for which no batch has come.
    mark_due: Option<Instant>,
}

enum Role {
    /// With the time since which it could have taken the next term.
    Standby(Option<Instant>),
    Candidate,
    Leader(Leadership),
    /// Its ring has stopped.
    Gone,
}

impl Member {
    /// `first` is the record to propose if neither the ring nor the arbiter has one.
    pub fn new(
        log: Arc<MemberLog>,
        port: Arc<dyn ReplicaPort>,
        first: SetRecord,
        env: &Env<'_>,
    ) -> Self {
        let (stored, now) = (log.stored_record(), env.now.instant);
        let record = if stored.version == 0 { first } else { stored };
        if record.version > 0 {
            port.dial_members(&record);
        }
        Self {
            feeds: Feeds::new(log.log().clone()),
            reporter: Reporter::new(log.log().producer()),
            view: View {
                name: env.connections.identity().node.clone(),
                log,
                timeout: env.connections.identity().timeout,
                record,
                arbiter: ArbiterClient::new(now),
                peers: Peers::default(),
                since: now,
                lost_at: None,
                writers: port.writers_digest(),
                successor: None,
            },
            port,
            role: Role::Standby(None),
            claimed: None,
            fetcher: Fetcher::default(),
            handover: None,
            wake_at: now,
            mark_due: None,
        }
    }

    pub fn producer(&self) -> &Name {
        self.view.producer()
    }

    pub fn has_member(&self, node: &str) -> bool {
        self.view.record.member(node).is_some()
    }

    pub fn feeds(&mut self) -> &mut Feeds {
        &mut self.feeds
    }

    pub fn fetch(&self, id: StreamId) -> Option<&Fetch> {
        self.fetcher.current.as_ref().filter(|fetch| fetch.id == id)
    }

    pub fn poll_timeout(&self) -> Instant {
        self.mark_due.map_or(self.wake_at, |due| due.min(self.wake_at))
    }

    pub fn handle_timeout(&mut self, env: &mut Env<'_>) {
        if self.mark_due.take_if(|&mut due| env.now.instant >= due).is_some() {
            self.feeds.send_marks(env.connections);
        }
        if env.now.instant >= self.wake_at {
            self.advance(env);
        }
    }

    pub fn forget_link(&mut self, link: ConnectionId) {
        self.view.peers.remove(link);
        self.feeds.remove(link);
        self.fetcher.current.take_if(|fetch| fetch.id.connection == link);
    }

    /// `has_changed` says whether more than the log's head has.
    pub fn handle_log_ready(&mut self, has_changed: bool, env: &mut Env<'_>) {
        if has_changed {
            self.feeds.send_rosters(env.connections);
        }
        let Some(requests) = self.port.take_requests() else {
            return self.proceed(has_changed, env);
        };
        self.handover = requests.handover;
        let found =
            requests.reply.and_then(|reply| self.view.arbiter.handle_reply(reply, env.now.instant));
        found.into_iter().for_each(|record| self.adopt(record, env));
        self.advance(env);
    }

    pub fn handle_message(
        &mut self,
        link: ConnectionId,
        message: ReplicaMessage,
        env: &mut Env<'_>,
    ) -> Result<(), LinkError> {
        let on = |number| StreamId { connection: link, number };
        match message {
            ReplicaMessage::Ack { stream, ack } => return self.handle_ack(on(stream), ack, env),
            ReplicaMessage::Mark { stream, mark } => {
                self.fetcher.on(on(stream)).into_iter().for_each(|fetch| fetch.handle_mark(mark));
                self.proceed(false, env);
                return Ok(());
            }
            ReplicaMessage::Served { stream, consumers } => {
                if self.feeds.get_mut(on(stream)).is_some() {
                    self.view.log.note_served_elsewhere(&consumers);
                }
            }
            ReplicaMessage::State { state } => self.handle_state(link, *state, env)?,
            ReplicaMessage::Leave => self.forget_link(link),
            ReplicaMessage::Fetch { stream, term, after } => {
                self.handle_fetch(on(stream), term, after, env)
            }
            ReplicaMessage::Diverged { stream, last } => {
                self.fetcher.handle_diverged(on(stream), last, &self.view, env.connections)?
            }
            ReplicaMessage::End { stream } => self.fetcher.handle_end(on(stream), env.now.instant),
        }
        self.advance(env);
        Ok(())
    }

    fn handle_state(
        &mut self,
        link: ConnectionId,
        state: MemberState,
        env: &mut Env<'_>,
    ) -> Result<(), LinkError> {
        let MemberState { record, stance, writers } = state;
        if !record.is_valid() {
            return Err(LinkError::Violation("it sent a set's record that is not valid"));
        }
        let Some(peer) = env.connections.remote_peer(link).cloned() else { return Ok(()) };
        let heard = Heard { member: peer, set: record.id, term: record.term, stance, writers };
        // Only the arbiter can say which set this member belongs to.
        if self.view.record.version > 0 && record.id == self.view.record.id {
            self.adopt(record, env);
        }
        self.view.note_peer(link, heard);
        Ok(())
    }

    fn handle_fetch(
        &mut self,
        id: StreamId,
        term: u32,
        after: Option<Position>,
        env: &mut Env<'_>,
    ) {
        let peer = self.view.peers.member_on(id.connection).filter(|&peer| match self.role {
            Role::Leader(_) => true,
            Role::Standby(_) => {
                self.view.record.is_led_by(peer)
                    && self.view.is_ready()
                    && self.fetcher.current.is_none()
            }
            Role::Candidate | Role::Gone => false,
        });
        match peer.filter(|_| term == self.view.record.term).cloned() {
            Some(peer) => {
                self.feeds.open(id, peer, after, &self.view.log, env.connections, env.now.instant)
            }
            None => self.view.send(
                id.connection,
                ReplicaMessage::End { stream: id.number },
                env.connections,
            ),
        }
    }

    fn handle_ack(&mut self, id: StreamId, ack: Ack, env: &mut Env<'_>) -> Result<(), LinkError> {
        let Some(feed) = self.feeds.get_mut(id) else { return Ok(()) };
        feed.handle_ack(ack)?;
        if matches!(&self.role, Role::Leader(leadership) if leadership.is_starting()) {
            self.view.since = env.now.instant;
        }
        if feed.is_catching_up() {
            self.advance(env)
        } else {
            self.proceed(true, env)
        }
        Ok(())
    }

    pub fn handle_batch(
        &mut self,
        header: &FrameHeader,
        body: Chunk,
        env: &mut Env<'_>,
    ) -> Result<(), LinkError> {
        let Some(fetch) = &mut self.fetcher.current else { return Ok(()) };
        fetch.handle_batch(header, body, &self.view.log)?;
        self.view.since = env.now.instant;
        self.proceed(true, env);
        Ok(())
    }

    pub fn handle_roster(
        &mut self,
        changes: Vec<(Name, Option<RosterEntry>)>,
        is_last: bool,
    ) -> Result<(), LinkError> {
        self.fetcher
            .current
            .as_mut()
            .map_or(Ok(()), |fetch| fetch.handle_roster(changes, is_last, &self.view.log))
    }

    /// Takes a record that the arbiter has held, if it is newer. A higher term ends whatever it was doing.
    fn adopt(&mut self, record: SetRecord, env: &mut Env<'_>) {
        let is_newer = record != self.view.record && record.follows(&self.view.record);
        if !is_newer || matches!(self.role, Role::Gone) {
            return;
        }
        let old = self.view.replace_record(record);
        if old.term != self.view.record.term {
            // A term that it took before it restarted is of no use: it may have lost what it sent then.
            let is_mine = self.view.record.is_led_by(&self.view.name)
                && self.claimed == Some(self.view.record.term);
            self.change_role(if is_mine { Role::Candidate } else { Role::Standby(None) }, env);
        } else if let Role::Leader(leadership) = &mut self.role {
            leadership.handle_new_record();
        }
        self.port.dial_members(&self.view.record);
        self.feeds.end(|member| self.view.record.member(member).is_none(), env.connections);
        for gone in old.members.iter().filter(|member| !self.has_member(&member.name)) {
            self.view.log.forget_consumers_on(&gone.name);
        }
        self.reporter.note_record(&old, &self.view.record, env.events);
    }

    fn change_role(&mut self, role: Role, env: &mut Env<'_>) {
        if let Role::Leader(_) = std::mem::replace(&mut self.role, role) {
            self.view.log.set_leadership(None);
            self.port.set_led_term(None);
            self.feeds.send_marks(env.connections);
        }
        self.view.since = env.now.instant;
        self.view.successor = None;
        self.feeds.end(|_| true, env.connections);
        self.fetcher.current = None;
    }

    /// Replicates. That is all that a steady leader or standby needs, but any other member also
    /// [advances](Self::advance) if something has happened that may let it, as `is_eventful` says.
    fn proceed(&mut self, is_eventful: bool, env: &mut Env<'_>) {
        self.replicate(env);
        let is_steady = match &self.role {
            Role::Leader(leadership) => leadership.is_steady(),
            Role::Standby(_) => self.fetcher.current.as_ref().is_some_and(Fetch::is_steady),
            Role::Candidate | Role::Gone => false,
        };
        if is_eventful && (!is_steady || self.view.log.stopped().is_some()) {
            self.advance(env);
        }
    }

    /// Moves records, acknowledgements and marks.
    fn replicate(&mut self, env: &mut Env<'_>) {
        self.fetcher.poll(&self.view, env.connections);
        self.feeds.request_turns(env.connections);
        if let Role::Leader(leadership) = &mut self.role {
            let before = self.feeds.mark;
            self.feeds.mark.round = self.port.asked_round();
            leadership.release(&self.view.record, &mut self.feeds, &self.view.log);
            if self.feeds.mark.round != before.round {
                self.feeds.send_marks(env.connections);
            } else if self.feeds.mark != before {
                self.mark_due.get_or_insert(env.now.instant + MARK_LINGER);
            }
        }
    }

    /// Looks at everything, and does what follows from it.
    pub fn advance(&mut self, env: &mut Env<'_>) {
        let now = env.now.instant;
        self.wake_at = now + MAX_TICK.min(self.view.timeout / 4);
        if self.view.log.stopped().is_some() {
            return self.leave(env);
        }
        if self.view.log.poll_cut() == CutProgress::Leased {
            env.connections.return_leases();
            if self.view.log.poll_cut() == CutProgress::Leased {
                self.wake_by(now + RETRY_PAUSE);
            }
        }
        self.view.verify_standing();
        let proposal = self.play_role(env).or_else(|| self.view.propose_own_entry());
        self.replicate(env);
        self.feeds.send_marks(env.connections);
        self.fetcher.report_consumers(&self.view, env.connections);
        if self.fetcher.current.as_ref().is_some_and(Fetch::is_blocked) {
            self.wake_by(now + RETRY_PAUSE);
        }
        if let (Role::Leader(leadership), Some(proposal)) = (&mut self.role, &proposal)
            && self.view.arbiter.is_free()
        {
            leadership.note_proposal(proposal);
        }
        self.view.arbiter.poll(&self.view.record, proposal, &*self.port, now);
        if self.view.record.version > 0 {
            let state = self.view.state(self.stance(now));
            self.view.peers.announce(self.view.log.log().producer(), state, env.connections);
        }
        self.publish(env);
    }

    pub fn wake_by(&mut self, time: Instant) {
        self.wake_at = self.wake_at.min(time);
    }

    /// Tells the others that it has gone, so that they need wait for no timeout.
    pub fn leave(&mut self, env: &mut Env<'_>) {
        if !matches!(self.role, Role::Gone) {
            self.change_role(Role::Gone, env);
        }
        for link in self.view.peers.links() {
            self.view.send(link, ReplicaMessage::Leave, env.connections);
        }
        self.view.peers = Peers::default();
    }

    /// Returns the record that it wants next, if its role wants one.
    fn play_role(&mut self, env: &mut Env<'_>) -> Option<SetRecord> {
        let now = env.now.instant;
        let is_taking_over =
            matches!(self.role, Role::Candidate | Role::Leader(_)) && !self.view.record.is_active;
        if is_taking_over && now >= self.view.since + 2 * self.view.timeout {
            self.change_role(Role::Standby(None), env);
        }
        if let Role::Candidate = self.role {
            self.gather(env);
        }
        let leadership = match &mut self.role {
            Role::Standby(_) => return self.follow_or_claim(env),
            Role::Candidate | Role::Gone => return None,
            Role::Leader(leadership) => leadership,
        };
        match leadership.decide(&self.view, &mut self.feeds, self.handover.as_ref(), now) {
            Decision::None => None,
            Decision::Propose(record) => Some(record),
            Decision::StepDownFor(successor) => {
                self.change_role(Role::Standby(None), env);
                self.view.successor = Some(successor);
                None
            }
        }
    }

    fn stance(&self, now: Instant) -> Stance {
        match self.role {
            Role::Candidate => Stance::Gathering,
            Role::Leader(_) => Stance::Leading,
            _ if self.fetcher.current.is_some() => Stance::Following,
            _ => self.view.answer(now).map_or(Stance::Busy, |answer| Stance::Idle { answer }),
        }
    }

    fn follow_or_claim(&mut self, env: &mut Env<'_>) -> Option<SetRecord> {
        let now = env.now.instant;
        match self.view.leader_sign(now) {
            LeaderSign::Leading(link) => {
                self.feeds.end(|_| true, env.connections);
                self.fetch_from(link, env);
            }
            _ => self.fetcher.current = None,
        }
        let (could_claim, Role::Standby(since)) = (self.view.could_claim(now), &mut self.role)
        else {
            return None;
        };
        *since = could_claim.map(|_| since.unwrap_or(now));
        // The favourite may be unable to reach the arbiter, so the others try a little later.
        if !could_claim? && now < (*since)? + MAX_TICK.min(self.view.timeout / 2) {
            return None;
        }
        let (term, leader) = (self.view.record.term + 1, Some(self.view.name.clone()));
        self.claimed = Some(term);
        Some(SetRecord {
            term,
            leader,
            is_active: false,
            successor: None,
            ..self.view.record.next()
        })
    }

    /// Begins to lead once it has the best history.
    fn gather(&mut self, env: &mut Env<'_>) {
        let (Some(best), term) = (self.view.best_history(env.now.instant), self.view.record.term)
        else {
            return;
        };
        if best != self.view.name {
            let link = self.view.peers.link_to_idle(&best, term);
            return link.into_iter().for_each(|link| self.fetch_from(link, env));
        }
        match self.view.log.open_epoch(term, env.now.wall_us) {
            Some(opening) => self.change_role(Role::Leader(Leadership::new(opening)), env),
            None => self.wake_by(env.now.instant + RETRY_PAUSE),
        }
    }

    fn fetch_from(&mut self, link: ConnectionId, env: &mut Env<'_>) {
        let again_at = self.fetcher.fetch_from(link, &self.view, env.connections, env.now.instant);
        again_at.into_iter().for_each(|time| self.wake_by(time));
    }

    fn publish(&mut self, env: &mut Env<'_>) {
        let (now, fetch) = (env.now.instant, self.fetcher.current.as_ref());
        let is_leader = matches!(self.role, Role::Leader(_));
        self.view.note_leader_sign(!is_leader && fetch.is_none(), now);
        let keeps_up = is_leader || fetch.is_some_and(Fetch::has_caught_up);
        self.view.log.set_current(keeps_up, self.view.record.term);
        let mut status = self.view.status(now);
        status.problems.extend(match (&self.role, fetch) {
            (Role::Leader(leadership), _) => leadership.explain_wait(&self.view, &self.feeds, now),
            (_, Some(fetch)) => fetch.problem(self.view.is_overdue(now)),
            (Role::Candidate, None) if !self.view.is_overdue(now) => None,
            (_, None) => self.view.explain_wait(now),
        });
        self.reporter.note_problems(&status.problems, env.events);
        status.leader.take_if(|_| !is_leader && fetch.is_none());
        status.survives_loss &= status.leader.is_some() && status.problems.is_empty();
        for (shown, member) in status.members.iter_mut().zip(&self.view.record.members) {
            let held = self.feeds.held_by(&member.name).filter(|_| is_leader);
            shown.lag_ops = held.map(|held| status.appended.saturating_sub(held.seq.0));
        }
        self.port.publish(status);
        if is_leader && self.view.record.is_active {
            self.port.set_led_term(Some(self.view.record.term));
        }
    }
}
