//! The members that one member feeds, and how far a quorum of them has got.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::feed::Feed;
use crate::log::{FeedEnded, FeedReader, FeedStart, Log, MemberLog};
use crate::proto::connection::{Connection, Connections, Payload};
use crate::proto::peer::{ConnectionId, StreamId};
use crate::wire::record::put_skip;
use crate::wire::{Ack, MAX_MEMBERS, Mark, Message, Name, Position, Quorum, ReplicaMessage};

/// Each member has at most one feed.
pub(super) struct Feeds {
    log: Arc<Log>,
    by_link: BTreeMap<ConnectionId, Feed>,
    /// What they are to be told. Each has a goal of its own.
    pub mark: Mark,
}

impl Feeds {
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, by_link: BTreeMap::new(), mark: Mark::default() }
    }

    /// Answers a fetch, and begins a feed unless the two histories have diverged.
    pub fn open(
        &mut self,
        id: StreamId,
        member: Name,
        after: Option<Position>,
        log: &MemberLog,
        connections: &mut Connections,
        now: Instant,
    ) {
        let StreamId { connection: link, number: stream } = id;
        self.end(|other| *other == member, connections);
        let reader = match FeedReader::open(&self.log, after) {
            FeedStart::Diverged(last) => {
                return connections.send(
                    link,
                    &Message::replica(
                        self.log.producer(),
                        ReplicaMessage::Diverged { stream, last },
                    ),
                );
            }
            FeedStart::Found(reader) => reader,
            FeedStart::Tail(reader, clock) => {
                let (mut skip, tail) = (Vec::new(), reader.position());
                put_skip(&mut skip, &clock, Position::START, tail);
                let Some(connection) = connections.get_mut(link) else { return };
                // A member that asks again and again without reading would fill the memory.
                if connection.encoder.holds_bulk() {
                    return connections.send(
                        link,
                        &Message::replica(self.log.producer(), ReplicaMessage::End { stream }),
                    );
                }
                connection.encoder.replicated_batch(
                    stream,
                    Position::START,
                    tail,
                    Payload::Owned(skip),
                );
                reader
            }
        };
        let mark = Mark { released: log.released(), goal: log.head(), round: self.mark.round };
        self.mark.released = mark.released;
        connections.send(
            link,
            &Message::replica(self.log.producer(), ReplicaMessage::Mark { stream, mark }),
        );
        self.by_link.insert(link, Feed::new(member, stream, reader, mark, now));
        self.send_rosters(connections);
    }

    pub fn get_mut(&mut self, id: StreamId) -> Option<&mut Feed> {
        self.by_link.get_mut(&id.connection).filter(|feed| feed.stream == id.number)
    }

    pub fn remove(&mut self, link: ConnectionId) {
        self.by_link.remove(&link);
    }

    /// Ends the feeds of the members that `is_ended` picks.
    pub fn end(&mut self, is_ended: impl Fn(&Name) -> bool, connections: &mut Connections) {
        for (link, feed) in
            Vec::from_iter(self.by_link.extract_if(.., |_, feed| is_ended(&feed.member)))
        {
            connections.send(
                link,
                &Message::replica(self.log.producer(), ReplicaMessage::End { stream: feed.stream }),
            );
        }
    }

    pub fn held_by(&self, member: &Name) -> Option<Position> {
        self.by_link.values().find(|feed| feed.member == *member)?.ack().held
    }

    /// The highest value that enough of a quorum have reached, or `all` if it needs none.
    pub fn agreed<T: Copy + Ord>(
        &self,
        quorum: &Quorum,
        value: impl Fn(&Ack) -> Option<T>,
        all: T,
    ) -> Option<T> {
        let Some(rank) = quorum.acks.checked_sub(1) else { return Some(all) };
        let counted = self.by_link.values().filter(|feed| quorum.standbys.contains(&feed.member));
        let mut values: SmallVec<[T; MAX_MEMBERS]> =
            counted.filter_map(|feed| value(feed.ack())).collect();
        values.sort_unstable_by(|a, b| b.cmp(a));
        values.get(usize::from(rank)).copied()
    }

    /// The members that hold everything up to a position.
    pub fn holders_of(&self, position: Position) -> BTreeSet<Name> {
        let holding = self.by_link.values().filter(|feed| feed.ack().held >= Some(position));
        holding.map(|feed| feed.member.clone()).collect()
    }

    /// The members that keep up.
    pub fn check_lag(&mut self, head: Position, timeout: Duration, now: Instant) -> BTreeSet<Name> {
        self.by_link.values_mut().for_each(|feed| feed.check_lag(head, timeout, now));
        self.in_sync()
    }

    /// The same, as of the last check.
    pub fn in_sync(&self) -> BTreeSet<Name> {
        let in_sync = self.by_link.values().filter(|feed| feed.is_in_sync());
        in_sync.map(|feed| feed.member.clone()).collect()
    }

    pub fn request_turns(&mut self, connections: &mut Connections) {
        for (&link, feed) in &mut self.by_link {
            if feed.can_proceed() {
                connections.request_turn(link);
            }
        }
    }

    pub fn has_turn(&mut self, link: ConnectionId) -> bool {
        self.by_link.get_mut(&link).is_some_and(Feed::can_proceed)
    }

    /// Returns the bytes that it has sent.
    pub fn take_turn(&mut self, link: ConnectionId, connection: &mut Connection) -> usize {
        let Some(feed) = self.by_link.get_mut(&link) else { return 0 };
        let stream = feed.stream;
        feed.take_turn(&self.log, self.mark, connection).unwrap_or_else(|FeedEnded| {
            connection
                .encoder
                .control(&Message::replica(self.log.producer(), ReplicaMessage::End { stream }));
            self.by_link.remove(&link);
            0
        })
    }

    /// Sends the mark now, with no batch for it to go with.
    pub fn send_marks(&mut self, connections: &mut Connections) {
        for (&link, feed) in &mut self.by_link {
            feed.poll_mark(&self.log, self.mark).inspect(|mark| connections.send(link, mark));
        }
    }

    pub fn send_rosters(&mut self, connections: &mut Connections) {
        for (&link, feed) in &mut self.by_link {
            feed.poll_roster(&self.log).iter().for_each(|message| connections.send(link, message));
        }
    }
}
