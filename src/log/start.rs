//! Turns a recovered store into a running log.

use std::sync::Arc;

use super::index::Index;
use super::member_state::MemberLogState;
use super::membership::Membership;
use super::release::{EagerRelease, ReleaseGate, SyncRule};
use super::retired::RetiredProducers;
use super::sent_mark::{self, SentMark};
use super::settings::{Role, Settings};
use super::shared::{Log, LogParts};
use super::state::LogState;
use super::store::{Store, StoreParts};
use super::{LogWriter, Syncer};
use crate::base::job::Executor;
use crate::base::notifier::Notifier;
use crate::base::time::Now;
use crate::wire::{Asked, Epoch, Name, Opening, Position};

/// What a log needs of the node in which it runs.
pub(crate) struct Environment {
    pub executor: Arc<dyn Executor>,
    pub retired: Arc<RetiredProducers>,
    /// Wakes the job that makes this log durable.
    pub syncer: Arc<Notifier>,
}

/// Opens a new epoch, unless the log is a copy or a member.
pub(super) fn start(
    store: Store,
    settings: Settings,
    producer: Name,
    role: Role,
    environment: &Environment,
) -> (LogWriter, Option<Syncer>) {
    let StoreParts { dir, mapping, disk, header, mut contents, mut registry, marks_dir, last_sent } =
        store.into_parts();
    let (tail, head) = (contents.tail, contents.head);
    let last_epoch = head.position.epoch;
    let opening = Opening {
        epoch: Epoch {
            term: last_epoch.term.max(header.term),
            ..last_epoch.next(Now::read().wall_us)
        },
        parent: head.position,
    };
    if matches!(role, Role::Origin | Role::Source) {
        contents.openings.push(opening);
        registry.truncate(head.position);
        marks_dir.iter().for_each(|marks_dir| sent_mark::remove(marks_dir, &producer, last_epoch));
    }
    let counts_synced = settings.counts_synced && disk.is_some();
    let member = (role == Role::Member).then(|| {
        let (old, marked) = (header.membership.clone().unwrap_or_default(), last_sent);
        marks_dir.iter().for_each(|marks_dir| sent_mark::remove(marks_dir, &producer, old.opening));
        let reopened = old.reopen(head.offset, marked.map(|it| it.seq.0), Now::read().wall_us);
        let create = |marks_dir| SentMark::create(marks_dir, &producer, reopened.opening, &dir);
        let sent_mark = marks_dir.as_deref().and_then(create);
        Box::new(MemberLogState::new(Membership { counts_synced, ..reopened }, sent_mark, head))
    });
    let rule = match role {
        Role::Member => SyncRule::Member { has_disk: disk.is_some(), counts_synced },
        Role::Origin | Role::Copy if disk.is_none() => SyncRule::None,
        Role::Origin if settings.is_eager => {
            let create =
                |marks_dir: &_| SentMark::create(marks_dir, &producer, opening.epoch, &dir);
            SyncRule::Eager(EagerRelease::new(opening, marks_dir.as_deref().and_then(create)))
        }
        Role::Origin | Role::Copy | Role::Source => SyncRule::Always,
    };

    let bookmark = header.bookmark.clone().map(|it| it.reopened(&contents.openings, head.position));
    let first = contents.openings.first().filter(|first| first.parent == Position::START);
    let state = LogState {
        tail,
        began: contents.began,
        birth: first.map_or(header.birth, |first| first.epoch),
        openings: contents.openings,
        // What the header does not vouch for is written again: it may have been read from a
        // cache that a failed sync left marked as clean.
        synced: header.synced,
        replicated: tail,
        member,
        cut: None,
        registry,
        stored_revision: 0,
        retention: settings.retention,
        reusable: tail.offset,
        wanted_tail: 0,
        evicted: Vec::new(),
        forgotten_standbys: Vec::new(),
        wants_leases_back: false,
        asked: Asked::default(),
        fetches: Vec::new(),
        stopped: None,
        bookmark,
        input_stall: None,
    };
    let (map_writer, map) = mapping.share(tail.offset..head.offset);
    let parts = LogParts {
        producer,
        role,
        index: Index::new(map, contents.indexer.marks().clone()),
        clocks: contents.indexer.clocks().clone(),
        gate: ReleaseGate::new(rule, header.synced.offset),
        standbys: if role == Role::Origin { settings.standbys } else { Vec::new() },
        demoted: header.demoted.filter(|&epoch| last_epoch <= epoch),
        snapshots: settings.snapshots,
        retired: environment.retired.clone(),
        executor: environment.executor.clone(),
        syncer: environment.syncer.clone(),
    };
    if role == Role::Member {
        parts.gate.set_replicated(tail.offset);
    }
    let log = Log::new(parts, state);
    let mut writer = LogWriter::new(log.clone(), map_writer, contents.indexer, head.position);
    if role == Role::Origin {
        writer.open_epoch(opening);
    }
    // Consumers stay marked as holding unsynced ops until the epoch record is synced, with all that
    // they have handed back. So a crash before that makes the next opening ask them again.
    log.change(|state| state.registry.cap_holds(writer.position()));
    (writer, disk.map(|disk| Syncer::new(log, disk, header)))
}
