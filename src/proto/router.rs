//! The parts of the protocol that run over links which are up, and which of them each message is for.

use super::access::{AccessRules, Action};
use super::batch::CheckedBatch;
use super::channel::Channels;
use super::connection::Connections;
use super::handback::Recalls;
use super::output::Outputs;
use super::peer::{ConnectionId, StreamId};
use super::publisher::{PeerTrust, Publisher};
use super::replica::Replicas;
use super::subscriber::Subscriber;
use crate::base::time::Now;
use crate::error::LinkError;
use crate::wire::{Ending, FrameHeader, FrameKind, Message, RefusalKind};

pub(super) struct Router {
    pub publisher: Publisher,
    pub subscriber: Subscriber,
    pub recalls: Recalls,
    pub channels: Channels,
    pub replicas: Replicas,
    pub access: AccessRules,
}

impl Router {
    pub fn new(access: AccessRules) -> Self {
        Self {
            publisher: Publisher::default(),
            subscriber: Subscriber::default(),
            recalls: Recalls::default(),
            channels: Channels::new(access.clone()),
            replicas: Replicas::default(),
            access,
        }
    }

    /// Whether a frame is worth the memory for its body.
    pub fn wants_body(
        &mut self,
        id: ConnectionId,
        kind: Option<FrameKind>,
        header: &FrameHeader,
        connections: &mut Connections,
        outputs: &mut Outputs,
    ) -> Result<bool, LinkError> {
        let stream = StreamId { connection: id, number: header.stream() };
        match kind {
            None => Ok(false),
            Some(FrameKind::Control) => Ok(true),
            Some(FrameKind::Batch) => self.subscriber.wants_batch(stream, header),
            Some(FrameKind::Replicated) => self.replicas.wants_batch(stream, header),
            Some(FrameKind::Channel) => self.channels.wants_frame(id, header),
            Some(FrameKind::Returned) => {
                CheckedBatch::check_len(header)?;
                let Some(producer) = self.recalls.producer(stream.number) else { return Ok(false) };
                let verdict =
                    self.access.check(connections.remote_peer(id), Action::HandBack { producer });
                Ok(verdict.map_err(|reason| outputs.deny(id, reason, connections)).is_ok())
            }
        }
    }

    pub fn handle_message(
        &mut self,
        id: ConnectionId,
        mut message: Message,
        connections: &mut Connections,
        outputs: &mut Outputs,
        now: Now,
    ) -> Result<(), LinkError> {
        let peer = connections.remote_peer(id);
        if let Err(reason) =
            self.access.screen(peer, &mut message, |stream| self.recalls.producer(stream))
        {
            self.deny_message(id, &message, reason, connections, outputs);
            return Ok(());
        }
        let Self { publisher, subscriber, recalls, channels, replicas, access } = self;
        let on = |number| StreamId { connection: id, number };
        let io = &mut (connections, now.instant);
        match message {
            Message::Hello { .. } => return Err(LinkError::Violation("it said hello twice")),
            Message::Goodbye { reason } => return Err(LinkError::ByPeer(reason)),
            Message::Heartbeat { heartbeat } => io.0.handle_heartbeat(id, heartbeat, now),
            Message::Denied { reason } => _ = outputs.report_denial(id, reason, io.0),

            Message::Subscribe { stream, mut subscribe } => {
                let offer = subscriber.offer_on(id, &subscribe.producer);
                replicas.qualify(id, &mut subscribe, offer.is_some_and(|it| it.is_member), io.0);
                let hand_back = Action::HandBack { producer: &subscribe.producer };
                let trust =
                    match io.0.remote_peer(id).map(|peer| access.check(Some(peer), hand_back)) {
                        None => PeerTrust::Local,
                        Some(Ok(())) => PeerTrust::MayHandBack,
                        Some(Err(reason)) => PeerTrust::Denied(reason),
                    };
                let rival = publisher.handle_subscribe(on(stream), subscribe, trust, io.0, io.1)?;
                rival.into_iter().for_each(|rival| io.0.probe(rival, now));
            }
            Message::Unsubscribe { stream, halt } => publisher.handle_unsubscribe(on(stream), halt),
            Message::Report { stream, report, obstacle } => {
                publisher.handle_report(on(stream), report.with(obstacle), io.0)?
            }
            Message::Halted { consumer, halt } => publisher.handle_halted(&consumer, halt),

            Message::Offer { producer, offer } => {
                // The node's own offer may be of a ring that it has closed since.
                if !io.0.is_local(id) {
                    publisher.observe(&producer, offer.latest);
                    recalls.observe(&producer, offer.latest);
                }
                subscriber.handle_offer(id, &producer, offer, io)?;
            }
            Message::Withdraw { producer } => subscriber.handle_withdraw(id, &producer, io),
            Message::End { stream, ending } => subscriber.handle_end(on(stream), ending, io),
            Message::Ask { stream, asked } => subscriber.handle_ask(on(stream), asked, io.1),
            Message::Ahead { stream } => subscriber.handle_ahead(on(stream), io),
            Message::Synced { stream, mark } => subscriber.handle_synced(on(stream), mark, io),
            Message::Roster { stream, changes, is_last } if replicas.is_fetching(on(stream)) => {
                replicas.handle_roster(on(stream), changes, is_last)?;
            }
            Message::Roster { stream, changes, is_last } => {
                subscriber.handle_roster(on(stream), changes, is_last, io.1)?;
            }

            Message::Recall { stream, producer, position } => {
                subscriber.handle_recall(on(stream), producer, position, publisher, io)?;
            }
            Message::Recalled { stream } => subscriber.handle_recalled(on(stream)),
            Message::Returned { stream, consumer, position } => {
                recalls.handle_returned(stream, &consumer, position);
            }

            Message::Open { stream, channel, credit } => {
                channels.handle_open(id, stream, channel, credit, io.0)?;
            }
            Message::Grant { stream, credit } => channels.handle_grant(id, stream, credit, io.0),
            Message::Close { stream } => channels.handle_close(id, stream, io.0),

            Message::Replica { producer, message } => {
                replicas.handle_message(id, &producer, message, (io.0, now))?;
            }
        }
        Ok(())
    }

    /// A subscription is answered as any refused one is, so that its consumer keeps asking.
    fn deny_message(
        &mut self,
        id: ConnectionId,
        message: &Message,
        reason: String,
        connections: &mut Connections,
        outputs: &mut Outputs,
    ) {
        let &Message::Subscribe { stream, ref subscribe } = message else {
            return outputs.deny(id, reason, connections);
        };
        self.publisher.note_denied(subscribe, &reason);
        let ending = Ending::refused(RefusalKind::Denied, &reason);
        connections.send(id, &Message::End { stream, ending });
        outputs.report_denial(id, reason, connections);
    }
}
