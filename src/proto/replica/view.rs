//! What one member knows of its set and of itself, and what it may conclude from that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arbiter::ArbiterClient;
use super::election::{self, Answers};
use super::peers::{Heard, LeaderSign, Peers};
use super::status::{ReplicaStatus, misfit};
use crate::error::{Remedy, SetProblem};
use crate::log::{MemberLog, Standing};
use crate::proto::connection::Connections;
use crate::proto::peer::ConnectionId;
use crate::wire::{Answer, MemberState, Message, Name, ReplicaMessage, SetRecord, Stance};

/// How long the members of a new set wait to hear from all the others.
const FOUNDING_WAIT: Duration = Duration::from_secs(1);

pub(super) struct View {
    pub name: Name,
    pub log: Arc<MemberLog>,
    /// The silence after which the node drops a link.
    pub timeout: Duration,
    pub record: SetRecord,
    pub arbiter: ArbiterClient,
    pub peers: Peers,
    /// When the member's role began, or last got any further.
    pub since: Instant,
    /// Since when it has had no leader.
    pub lost_at: Option<Instant>,
    /// A hash of the patterns of the writers that it takes in when it leads.
    pub writers: u64,
    /// The member to which it has handed over in this term.
    pub successor: Option<Name>,
}

impl View {
    pub fn producer(&self) -> &Name {
        self.log.log().producer()
    }

    /// Sends a message about this set.
    pub fn send(&self, link: ConnectionId, message: ReplicaMessage, connections: &mut Connections) {
        connections.send(link, &Message::replica(self.producer(), message));
    }

    pub fn state(&self, stance: Stance) -> MemberState {
        MemberState { record: self.record.clone(), stance, writers: self.writers }
    }

    /// Has a newer record stored, and returns the old one.
    pub fn replace_record(&mut self, record: SetRecord) -> SetRecord {
        if record.id != self.record.id {
            self.peers = Peers::default();
        }
        self.peers.retain_members(&record);
        self.log.store_record(&record);
        std::mem::replace(&mut self.record, record)
    }

    pub fn note_peer(&mut self, link: ConnectionId, heard: Heard) {
        if self.record.version > 0 && self.record.member(&heard.member).is_some() {
            self.peers.handle_state(link, heard, self.record.id);
        }
    }

    /// Settles whether the ring is a restored backup, once the arbiter has answered.
    pub fn verify_standing(&self) {
        if let Standing::Unverified { opening } = self.log.standing()
            && self.arbiter.has_answered()
        {
            let is_latest =
                self.record.member(&self.name).is_some_and(|own| own.opening <= opening);
            self.log.store_standing(if is_latest { Standing::Intact } else { Standing::InDoubt });
        }
    }

    /// Whether it may answer, fetch or lead. A member that may have lost its promise first has to
    /// learn the term from the arbiter, where every term was taken before it was promised.
    pub fn is_ready(&self) -> bool {
        self.record.version > 0
            && (self.arbiter.has_answered() || self.log.standing() == Standing::Intact)
            && misfit(&self.record, &self.name, self.log.counts_synced()).is_none()
            && self.log.vouch().is_some()
    }

    /// Proposes the set's first record, or notes this opening of the ring in it.
    pub fn propose_own_entry(&self) -> Option<SetRecord> {
        let is_outdated = self.record.member(&self.name)?.opening != self.log.opening();
        if self.record.version > 0 && !(is_outdated && self.is_ready()) {
            return None;
        }
        let mut next = self.record.next();
        next.member_mut(&self.name)?.opening = self.log.opening();
        Some(next)
    }

    /// What a member that does not lead knows of the one that has taken the term.
    pub fn leader_sign(&self, now: Instant) -> LeaderSign {
        let Some(leader) = self.record.leader.as_ref().filter(|&leader| *leader != self.name)
        else {
            return LeaderSign::Gone;
        };
        match self.peers.sign_of(leader, self.record.term) {
            LeaderSign::Unheard if now >= self.since + self.timeout => LeaderSign::Gone,
            sign => sign,
        }
    }

    /// Whether it must keep out of a set's first election. An arbiter with no record may have lost one,
    /// and then only the members that still have their rings know of the set.
    fn holds_back_founding(&self, now: Instant) -> bool {
        let is_unheard = |member: &Name| *member != self.name && !self.peers.is_linked(member);
        let is_waiting = || {
            now < self.since + FOUNDING_WAIT
                && self.record.members.iter().any(|member| is_unheard(&member.name))
        };
        self.record.term == 0 && (is_waiting() || !self.peers.rivals().is_empty())
    }

    /// Its own answer, if it is ready. It must not be following a leader.
    pub fn answer(&self, now: Instant) -> Option<Answer> {
        (self.is_ready() && !self.holds_back_founding(now)).then(|| Answer {
            head: self.log.head(),
            is_intact: self.log.standing() == Standing::Intact,
            has_lost_leader: self.leader_sign(now) == LeaderSign::Gone,
            successor: self.successor.clone(),
        })
    }

    /// That answer, with those of the others.
    pub fn answers(&self, now: Instant) -> Option<Answers> {
        let mut answers = self.peers.answers(self.record.term);
        answers.insert(self.name.clone(), self.answer(now)?);
        Some(answers)
    }

    /// `None` if this member cannot take the next term now, and otherwise whether it is the favourite for
    /// that. A member that is merely cut off finds too few others that have lost the leader.
    pub fn could_claim(&self, now: Instant) -> Option<bool> {
        let mut lost = self.answers(now)?;
        lost.retain(|_, answer| answer.has_lost_leader);
        let could = lost.contains_key(&self.name)
            && self.record.is_staying(&self.name)
            && election::can_take_over(&self.record, &lost);
        could.then(|| election::favourite(&self.record, &lost).as_ref() == Some(&self.name))
    }

    /// For a candidate: the member with the best history, once enough have answered to tell.
    pub fn best_history(&self, now: Instant) -> Option<Name> {
        let answers =
            self.answers(now).filter(|answers| election::is_quorum(&self.record, answers))?;
        // An operator who accepts a loss still wants the best history of those that are there.
        let is_awaited =
            |member: &Name| self.peers.is_linked(member) && !answers.contains_key(member);
        if self.record.accepts_loss && self.record.members.iter().any(|it| is_awaited(&it.name)) {
            return None;
        }
        let (best, answer) = election::best(&answers)?;
        Some(if answer.head > answers[&self.name].head { best } else { &self.name }.clone())
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        now >= self.since + self.timeout
    }

    /// `is_alone` says that it neither leads nor fetches.
    pub fn note_leader_sign(&mut self, is_alone: bool, now: Instant) {
        let is_lost = is_alone && self.leader_sign(now) == LeaderSign::Gone;
        self.lost_at = is_lost.then(|| self.lost_at.unwrap_or(now));
    }

    /// Why a member has had no leader for a whole timeout, if it has not.
    pub fn explain_wait(&self, now: Instant) -> Option<SetProblem> {
        self.lost_at.filter(|&time| now >= time + self.timeout)?;
        if self.record.members.is_empty() {
            return Some(SetProblem::new(
                "its arbiter has given no record of it: check its name, or name its first members",
            ));
        }
        election::explain_wait(&self.record, &self.answers(now)?)
    }

    fn explain_rivals(&self) -> Option<SetProblem> {
        let rivals = Some(self.peers.rivals()).filter(|rivals| !rivals.is_empty())?;
        Some(if self.record.term == 0 {
            let detail = format!(
                "it does not begin, as {rivals:?} hold an earlier set of this name. To begin anew, empty their \
                rings. To go on with that set, have one of them give the arbiter its record (Replica::restore_record)"
            );
            SetProblem::with_remedy(detail, Remedy::RestoreRecord)
        } else {
            SetProblem::new(format!(
                "{rivals:?} hold another set of this name. Stop the members of the set that is not wanted, \
                and empty their rings"
            ))
        })
    }

    /// The status, as far as it does not depend on the member's role.
    pub fn status(&self, now: Instant) -> ReplicaStatus {
        let mut status = ReplicaStatus::of(self.producer(), &self.record);
        status.appended = self.log.head().seq.0;
        status.released = self.log.released().seq.0;
        if self.record.version > 0 {
            status.problems.extend(misfit(&self.record, &self.name, self.log.counts_synced()));
        }
        let odd = self.peers.with_other_writers(self.writers);
        status.problems.extend((!odd.is_empty()).then(|| {
            SetProblem::new(format!("{odd:?} would take in other writers than this member does: give each member the same patterns"))
        }));
        status.problems.extend(self.explain_rivals());
        status.problems.extend(self.arbiter.problem(now));
        for (shown, member) in status.members.iter_mut().zip(&self.record.members) {
            shown.is_linked = member.name == self.name || self.peers.is_linked(&member.name);
        }
        status
    }
}
