//! What a leader decides: what is released, who the standbys are, and when to hand over.

use std::collections::BTreeSet;
use std::time::Instant;

use super::election::starting_acks;
use super::feeds::Feeds;
use super::port::Handover;
use super::view::View;
use crate::error::SetProblem;
use crate::log::{MemberLog, Standing};
use crate::wire::{Ack, Name, Opening, Position, Quorum, SetRecord};

pub(super) struct Leadership {
    opening: Opening,
    phase: Phase,
    /// The quorums that have been proposed in place of the record's. Any of them may be the arbiter's by
    /// now, or become that later, until a newer record has been seen.
    proposed: Vec<Quorum>,
    /// The quorum that is to be proposed once it has all that is released. Releases wait for it
    /// meanwhile, or under load it might never have that.
    intended: Option<Quorum>,
    confirmed_round: u64,
}

enum Phase {
    /// It waits for enough members to have its epoch record, and then for the arbiter.
    Starting,
    /// It may begin a handover from this time on.
    Active(Instant),
    /// It takes no more appends, and waits until this time at most for its successor to have them all.
    HandingOver(Name, Instant),
}

pub(super) enum Decision {
    None,
    Propose(SetRecord),
    StepDownFor(Name),
}

impl Leadership {
    pub fn new(opening: Opening) -> Self {
        Self {
            opening,
            phase: Phase::Starting,
            proposed: Vec::new(),
            intended: None,
            confirmed_round: 0,
        }
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.phase, Phase::Starting)
    }

    /// Whether an acknowledgement can only release ops, and decide nothing else.
    pub fn is_steady(&self) -> bool {
        matches!(self.phase, Phase::Active(_)) && self.intended.is_none()
    }

    /// Why ops wait, if too few standbys keep up.
    pub fn explain_wait(&self, view: &View, feeds: &Feeds, now: Instant) -> Option<SetProblem> {
        let Quorum { standbys, acks } = &view.record.quorum;
        let is_short = standbys.intersection(&feeds.in_sync()).count() < usize::from(*acks);
        (is_short && view.is_overdue(now) && !self.is_starting()).then(|| {
            SetProblem::new(format!(
                "nothing is released, as that needs {acks} of the standbys {standbys:?} to keep up: bring \
                them back, or see what their status says"
            ))
        })
    }

    /// Notes that the record has a newer version, so no earlier proposal can take effect any more.
    pub fn handle_new_record(&mut self) {
        self.proposed.clear();
        self.intended = None;
    }

    /// Call before a proposal is sent.
    pub fn note_proposal(&mut self, proposal: &SetRecord) {
        if !self.proposed.contains(&proposal.quorum) {
            self.proposed.push(proposal.quorum.clone());
        }
    }

    /// The highest value that every quorum which may be in force has reached.
    fn agreed<T: Copy + Ord>(
        &self,
        record: &SetRecord,
        feeds: &Feeds,
        value: impl Fn(&Ack) -> Option<T> + Copy,
        all: T,
    ) -> Option<T> {
        let quorums = [&record.quorum].into_iter().chain(&self.proposed).chain(&self.intended);
        quorums.map(|quorum| feeds.agreed(quorum, value, all)).min().flatten()
    }

    /// Releases what the standbys have, and confirms the reads that they have echoed.
    pub fn release(&mut self, record: &SetRecord, feeds: &mut Feeds, log: &MemberLog) {
        if self.is_starting() {
            return;
        }
        if record.quorum.acks == 0 {
            log.watch_appends();
        }
        let mark = self.agreed(record, feeds, |ack| ack.held, Position::END);
        if let Some(mark) = mark.filter(|&mark| mark > feeds.mark.released) {
            feeds.mark.released = log.release(mark, true);
        }
        if feeds.mark.round > self.confirmed_round {
            let round = self.agreed(record, feeds, |ack| Some(ack.round), feeds.mark.round);
            if let Some(round) = round.filter(|&round| round > self.confirmed_round) {
                self.confirmed_round = round;
                log.confirm_round(round);
            }
        }
    }

    pub fn decide(
        &mut self,
        view: &View,
        feeds: &mut Feeds,
        handover: Option<&Handover>,
        now: Instant,
    ) -> Decision {
        let View { ref record, ref log, timeout, .. } = *view;
        let in_sync = feeds.check_lag(log.head(), timeout, now);
        if self.is_starting() {
            if !record.is_active {
                return self.propose_start(view, feeds).map_or(Decision::None, Decision::Propose);
            }
            feeds.mark.released = log.release(self.opening.start(), true);
            log.set_leadership(Some(self.opening));
            self.phase = Phase::Active(now);
        }
        self.intended = wanted_quorum(record, &in_sync)
            .filter(|wanted| view.arbiter.is_usable(now) && *wanted != record.quorum);
        self.release(record, feeds, log);
        match self.hand_over(view, feeds, &in_sync, handover, now) {
            Some(successor) => Decision::StepDownFor(successor),
            None => self.propose_change(view, feeds).map_or(Decision::None, Decision::Propose),
        }
    }

    /// It becomes active with the members that have its epoch record as its standbys. Until enough have
    /// that, a later takeover could choose a history that lacks some of what it would release.
    fn propose_start(&self, view: &View, feeds: &Feeds) -> Option<SetRecord> {
        let View { record, log, .. } = view;
        let start = self.opening.start();
        log.vouch().filter(|&held| held >= start)?;
        if log.standing() != Standing::Intact {
            log.store_standing(Standing::Intact);
            log.vouch()?;
        }
        let quorum = Quorum { standbys: feeds.holders_of(start), acks: starting_acks(record) };
        let mut next = record.next();
        next.activate(start.seq);
        (quorum.standbys.len() >= quorum.acks.into()).then_some(SetRecord { quorum, ..next })
    }

    fn propose_change(&self, view: &View, feeds: &Feeds) -> Option<SetRecord> {
        let mut next = view.record.clone();
        let is_covered = |quorum: &&Quorum| {
            feeds.agreed(quorum, |ack| ack.held, Position::END) >= Some(feeds.mark.released)
        };
        if let Some(quorum) = self.intended.as_ref().filter(is_covered) {
            next.quorum = quorum.clone();
        }
        next.members.retain(|member| {
            !member.is_leaving
                || member.name == view.name
                || next.quorum.standbys.contains(&member.name)
        });
        next.successor.take_if(|successor| *successor == view.name);
        next.accepts_loss = false;
        (next != view.record).then(|| next.next())
    }

    /// Returns the successor once that has everything.
    fn hand_over(
        &mut self,
        view: &View,
        feeds: &Feeds,
        in_sync: &BTreeSet<Name>,
        handover: Option<&Handover>,
        now: Instant,
    ) -> Option<Name> {
        let View { ref record, ref log, timeout, .. } = *view;
        // With no arbiter the successor could not take over.
        if matches!(self.phase, Phase::Active(from) if now >= from && view.arbiter.is_usable(now)) {
            let named = record.successor.clone().map(Handover::To);
            let own = (!record.is_staying(&view.name)).then_some(&Handover::ToAny);
            let wanted = handover.or(named.as_ref()).or(own)?;
            let fit = in_sync.iter().filter(|&member| match wanted {
                Handover::To(successor) => member == successor,
                Handover::ToAny => true,
            });
            let fit = fit.filter(|member| record.is_staying(member));
            let successor = fit.max_by_key(|member| feeds.held_by(member))?;
            log.set_leadership(None);
            self.phase = Phase::HandingOver(successor.clone(), now + timeout);
        }
        let Phase::HandingOver(successor, until) = &self.phase else { return None };
        let head = log.head();
        if feeds.mark.released >= head && feeds.held_by(successor) >= Some(head) {
            return Some(successor.clone());
        }
        if now >= *until {
            log.set_leadership(Some(self.opening));
            self.phase = Phase::Active(now + timeout);
        }
        None
    }
}

/// The standbys should be the members that keep up, unless those are too few. Members that are
/// leaving are relied on only while the set cannot do without them.
fn wanted_quorum(record: &SetRecord, in_sync: &BTreeSet<Name>) -> Option<Quorum> {
    let staying = BTreeSet::from_iter(in_sync.iter().filter(|it| record.is_staying(it)).cloned());
    let (wanted, least) = (record.wanted_acks(), starting_acks(record));
    let options = [(&staying, wanted), (in_sync, wanted), (&staying, least), (in_sync, least)];
    let mut options = options.into_iter();
    let (standbys, acks) = options.find(|&(standbys, acks)| standbys.len() >= acks.into())?;
    Some(Quorum { standbys: standbys.clone(), acks })
}
