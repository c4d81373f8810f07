//! A link's turns at reading and at writing.

use std::io::{self, IoSlice};

use super::links::{Link, Phase};
use super::{Life, Loop};
use crate::base::time::Now;
use crate::home::Home;
use crate::node::network::{LinkKey, turn_away};
use crate::protocol::{Arrival, Chunk, LinkError, MAX_BATCH, Pool};
use crate::wire::{Field, FrameHeader, FrameKind, Message};

/// The longest control message; before the handshake, one that needs no larger buffer.
const MAX_CONTROL: usize = 64 << 10;
const MAX_GREETING: usize = Pool::SMALLEST / 2;
/// The most control messages that may wait for a peer which does not read, in bytes.
const MAX_BACKLOG: usize = 16 << 20;

impl Link {
    /// Adds what has left to `sent`.
    fn send_all(&mut self, sent: &mut usize) -> io::Result<()> {
        loop {
            let outcome = match self.encoder.gather(&mut [IoSlice::new(&[]); 32]) {
                [] => self.socket.flush().map(|()| None),
                slices => self.socket.write(slices).map(Some),
            };
            match outcome {
                Ok(None) => return Ok(()),
                Ok(Some(len)) => {
                    *sent += len;
                    self.encoder.advance(len);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn check_backlog(&self) -> Result<(), LinkError> {
        if self.encoder.backlog() <= MAX_BACKLOG {
            Ok(())
        } else {
            Err(LinkError::Violation("it does not read what it is sent"))
        }
    }
}

impl Loop {
    pub(super) fn read(&mut self, key: LinkKey, now: Now) {
        if let Err(error) = self.try_read(key, now) {
            if matches!(error, LinkError::Tls(_)) && self.membership.tls().is_none() {
                turn_away(
                    &mut *self.links[key].socket,
                    "this port speaks plaintext: give both nodes certificates",
                );
            }
            self.end(key, error, now);
        }
    }

    fn try_read(&mut self, key: LinkKey, now: Now) -> Result<(), LinkError> {
        let mut taken = 0;
        while taken < MAX_BATCH / 2 {
            let link = &mut self.links[key];
            let space = link.decoder.space(&self.pool);
            let (room, outcome) = (space.len(), link.socket.read(space));
            let len = match outcome {
                Ok(0) => return Err(link.write_error.take().unwrap_or(LinkError::Closed)),
                Ok(len) => len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    link.decoder.rest();
                    return link.write_error.take().map_or(Ok(()), Err);
                }
                Err(error) => return Err(error.into()),
            };
            self.membership.events().traffic().received.add(len);
            link.session.handle_bytes(now.instant);
            link.decoder.advance(len);
            self.decode(key, now)?;
            let link = &mut self.links[key];
            link.decoder.rest();
            link.check_backlog()?;
            if len < room && !link.has_hung_up {
                return Ok(());
            }
            taken += len;
        }
        self.links.want_read(key);
        Ok(())
    }

    fn decode(&mut self, key: LinkKey, now: Now) -> Result<(), LinkError> {
        while let Some(arrival) = self.links[key].decoder.next()? {
            match arrival {
                Arrival::Header(header) if self.wants(key, &header)? => {}
                Arrival::Header(_) => self.links[key].decoder.skip_body(),
                Arrival::Body(..) if matches!(self.links[key].phase, Phase::Leaving(_)) => {}
                Arrival::Body(header, body) => self.handle_frame(key, &header, body, now)?,
            }
        }
        Ok(())
    }

    /// Whether a frame is worth the memory for its body.
    fn wants(&mut self, key: LinkKey, header: &FrameHeader) -> Result<bool, LinkError> {
        match (self.links[key].phase, header.kind()) {
            (Phase::Leaving(_), _) => Ok(false),
            (Phase::Greeting, Some(FrameKind::Control)) if header.body_len() <= MAX_GREETING => {
                Ok(true)
            }
            (Phase::Greeting, _) => Err(LinkError::Violation("it did not begin with a hello")),
            (Phase::Up, Some(FrameKind::Control)) if header.body_len() <= MAX_CONTROL => Ok(true),
            (Phase::Up, Some(FrameKind::Control)) => {
                Err(LinkError::Violation("it sent a message that is too large"))
            }
            (Phase::Up, Some(FrameKind::Batch)) => self.taking.wants(key, header),
            (Phase::Up, Some(FrameKind::Tail)) => self.wants_tail(key, header),
            (Phase::Up, Some(FrameKind::Channel)) => self.channels.wants(key, header),
            (Phase::Up, None) => Err(LinkError::Violation("it sent a frame of an unknown kind")),
        }
    }

    fn handle_frame(
        &mut self,
        key: LinkKey,
        header: &FrameHeader,
        body: Chunk,
        now: Now,
    ) -> Result<(), LinkError> {
        match header.kind() {
            Some(FrameKind::Batch) => self.taking.handle_batch(key, header, body),
            Some(FrameKind::Tail) => self.recalls.handle_tail(header, body),
            _ if !header.covers(&body) => Err(LinkError::Corrupt("a message")),
            Some(FrameKind::Channel) => self.channels.handle_frame(key, header, &body),
            _ => {
                let message = Message::take(&mut &*body)
                    .map_err(|_| LinkError::Violation("it sent a malformed message"))?;
                self.handle_message(key, message, now)
            }
        }
    }

    fn handle_message(
        &mut self,
        key: LinkKey,
        mut message: Message,
        now: Now,
    ) -> Result<(), LinkError> {
        if self.links[key].phase == Phase::Up && !self.screen(key, &mut message) {
            return Ok(());
        }
        let links = &mut self.links;
        match message {
            Message::Goodbye { reason } => return Err(LinkError::ByPeer(reason)),
            Message::Hello { hello } if links[key].phase == Phase::Greeting => {
                self.handle_hello(key, hello, now)
            }
            Message::Hello { .. } => return Err(LinkError::Violation("it said hello twice")),
            _ if links[key].phase == Phase::Greeting => {
                return Err(LinkError::Violation("it did not begin with a hello"));
            }
            Message::Heartbeat { heartbeat } => {
                let session = &mut links[key].session;
                let answer = session.handle_heartbeat(heartbeat, now);
                if let Some(peer) = self.membership.peers().get_mut(&key) {
                    (peer.round_trip, peer.clock_offset_us) =
                        (session.round_trip, session.clock_offset_us);
                    peer.unpaired_channels = self.channels.unpaired(key);
                }
                answer.iter().for_each(|answer| links.send(key, answer));
            }
            Message::Offer { producer, offer } => {
                self.serving.meet(&producer, offer.latest);
                self.recalls.meet(&producer, offer.latest);
                self.taking.handle_offer(key, producer, offer, links)?;
            }
            Message::Synced { stream, mark } => self.taking.handle_synced(key, stream, mark, links),
            Message::Recall { stream, producer, position } => self.taking.handle_recall(
                (key, stream),
                producer,
                position,
                &self.serving,
                links,
            )?,
            Message::Recalled { stream } => self.taking.handle_recalled((key, stream)),
            Message::Returned { stream, consumer, position } => {
                self.recalls.handle_returned(stream, &consumer, position)
            }
            Message::Roster { stream, changes, is_last } => {
                if let Some((producer, roster)) =
                    self.taking.handle_roster((key, stream), changes, is_last)?
                {
                    self.membership.set_roster(producer.clone(), roster);
                    self.serving.copy_of(&producer).inspect(|copy| self.membership.inherit(copy));
                }
            }
            Message::Halted { consumer, halt } => self.serving.handle_halted(&consumer, halt),
            Message::Withdraw { producer } => self.taking.handle_withdraw(key, &producer, links),
            Message::End { stream, ending } => {
                self.taking.handle_end(key, stream, ending, links, now.instant)
            }
            Message::Ahead { stream } => self.taking.handle_ahead(key, stream, links),
            Message::Ask { stream, asked } => self.taking.handle_ask(key, stream, asked),
            Message::Subscribe { stream, subscribe } => {
                let trust = self.may_hand_back(key, &subscribe.producer);
                if let Some(rival) = self.serving.handle_subscribe(
                    (key, stream),
                    subscribe,
                    trust,
                    &mut self.links,
                )? {
                    self.probe(rival, now);
                }
            }
            Message::Unsubscribe { stream, halt } => {
                self.serving.handle_unsubscribe(key, stream, halt)
            }
            Message::Report { stream, report } => {
                self.serving.handle_report(key, stream, report, links)?
            }
            Message::Open { stream, channel, credit } => {
                self.channels.handle_open(key, stream, channel, credit, links)?
            }
            Message::Denied { reason } => _ = self.note_denial(key, reason),
            Message::Close { stream } => self.channels.handle_close(key, stream, links),
            Message::Grant { stream, credit } => {
                self.channels.handle_grant(key, stream, credit, links)
            }
        }
        Ok(())
    }

    pub(super) fn write(&mut self, key: LinkKey, now: Now) {
        let link = &mut self.links[key];
        // Bulk data joins an encoder only once the last of it has gone, so that little can be in
        // front of what is urgent.
        let may_fill = link.phase == Phase::Up && !link.encoder.holds_bulk();
        if may_fill {
            self.fill(key);
        }
        let link = &mut self.links[key];
        let had_bulk = link.encoder.holds_bulk();
        let mut sent = 0;
        let outcome = link.send_all(&mut sent);
        self.membership.events().traffic().sent.add(sent);
        if let Err(error) = outcome {
            link.is_writable = false;
            if error.kind() != io::ErrorKind::WouldBlock {
                (link.write_error, link.has_hung_up) = (Some(error.into()), true);
                self.links.want_read(key);
            }
            return;
        }
        let is_leaving = matches!(self.life, Life::Leaving(_));
        match link.phase {
            Phase::Leaving(_) => link.socket.finish(),
            Phase::Up if is_leaving && !had_bulk => self.leave(key, self.farewell(), now),
            Phase::Up
                if is_leaving
                    || !may_fill
                    || !link.turns.is_empty()
                    || self.channels.is_held_back(key) =>
            {
                self.links.want_write(key);
            }
            Phase::Greeting | Phase::Up => {}
        }
    }

    /// Fills the encoder with about one batch's worth, by priority.
    fn fill(&mut self, key: LinkKey) {
        let (link, mut room) = (&mut self.links[key], MAX_BATCH as isize);
        self.channels.fill(key, link, 0..=i8::MAX, &mut room);
        self.serving.fill(key, link, &mut room);
        if !link.turns.is_empty() {
            room = 0;
        }
        self.channels.fill(key, link, i8::MIN..=-1, &mut room);
    }
}
