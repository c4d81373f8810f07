use std::sync::Arc;

use super::pair::Pair;
use super::ports::FakeChannel;
use crate::proto::{CHANNEL_WINDOW, ChannelPort, message_cost};

#[test]
pub fn messages_flow_within_their_credit_until_a_close() {
    let mut pair = Pair::linked();
    let [sender, receiver] = [&mut pair.holder, &mut pair.reader].map(|end| {
        let channel = Arc::new(FakeChannel::new());
        end.channels.push(end.endpoint.add_channel(channel.clone()));
        channel
    });
    sender.pipe().outgoing = vec![vec![7; CHANNEL_WINDOW]; 3];
    for count in 1..=2 {
        pair.settle();
        assert_eq!(receiver.pipe().incoming.len(), count);
        receiver.pipe().taken = message_cost(CHANNEL_WINDOW);
    }
    pair.reader.endpoint.remove_channel(&(receiver as Arc<dyn ChannelPort>));
    pair.settle();
    assert!(sender.pipe().link.is_none());
}
