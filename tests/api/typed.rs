//! Ops that are written in place, and ops that are typed.

use std::sync::mpsc;

use oncewire::codec::InPlace;
use oncewire::*;
use zerocopy::little_endian::U64;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::support::*;

#[derive(Debug, PartialEq, TryFromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Quote {
    pence: U64,
    is_bid: bool,
}

#[test]
fn a_zerocopy_value_is_read_where_it_arrived_and_other_bytes_are_an_error() {
    let ((near, far), (sender, seen)) = (linked(), mpsc::channel());
    let mut quotes = producer(&near, "p");
    for pence in 0..3 {
        quotes.append_as::<InPlace<Quote>>(&Quote { pence: pence.into(), is_bid: true }).unwrap();
    }
    quotes.append(&[2; 9]).and(quotes.append("short")).unwrap();
    let read = move |op: Op<'_>| {
        let quote = op.decode::<InPlace<Quote>>();
        let place = |quote: &Quote| std::ptr::eq(quote.as_bytes(), op.payload());
        Ok(sender.send(quote.map(|it| (it.pence.get(), place(it))).map_err(|it| it.to_string()))?)
    };
    far.consumer("c").run(MemorySink::new(read)).unwrap();
    (0..3).for_each(|pence| assert_eq!(seen.recv_timeout(LONG).unwrap(), Ok((pence, true))));
    for len in ["9 bytes", "5 bytes"] {
        let error = seen.recv_timeout(LONG).unwrap().unwrap_err();
        assert!(error.contains(len) && error.contains("Quote"), "{error}");
    }
}

#[cfg(feature = "json")]
#[test]
fn json_goes_there_and_back_and_a_value_with_no_encoding_appends_nothing() {
    use std::collections::BTreeMap;

    use oncewire::codec::{Codec, Json};

    type Basket = Json<BTreeMap<String, u32>>;
    let (node, store) = (listener("desk"), Store::default());
    let (mut baskets, basket) = (producer(&node, "p"), BTreeMap::from([("tea".into(), 2)]));
    let refused = baskets.append_as::<Json<BTreeMap<(u8, u8), u8>>>(&[((1, 2), 3)].into());
    assert!(matches!(refused, Err(AppendError::Encode(_))));
    assert_eq!(baskets.append_as::<Basket>(&basket).unwrap(), Seq(1));
    node.consumer("c").run(store.clone()).unwrap().wait("p", Seq(1), LONG).unwrap();
    assert_eq!(store.of("p"), [br#"{"tea":2}"#]);
    assert_eq!(Basket::decode(&Basket::to_vec(&basket).unwrap()).unwrap(), basket);
    assert!(Basket::decode(b"[]").is_err());
}

#[test]
fn claims_come_out_whole_over_many_laps_while_the_clock_changes_under_them() {
    let ((near, far), store) = (linked(), Store::default());
    let mut claims = near.producer("p", Ring::memory(4 * KIB).unwrap()).unwrap();
    let mut causes = producer(&far, "causes");
    let follower = near.consumer("follower").from("causes").run(Store::default()).unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    for seq in 1..=1000 {
        claims.claim(300).unwrap().bytes().fill(0xff);
        assert!(claims.claim(1).unwrap().publish(2).is_err());
        let (mut claim, bytes) = (claims.claim(200).unwrap(), payload(seq));
        claim.bytes()[..bytes.len()].copy_from_slice(&bytes);
        if seq % 3 == 0 {
            follower.wait("causes", append(&mut causes, 1), LONG).unwrap();
        }
        assert_eq!(claim.publish(bytes.len()).unwrap(), Seq(seq));
    }
    consumer.wait("p", Seq(1000), LONG).unwrap();
    store.assert_holds("p", 1000);

    let claim = claims.claim(1).unwrap();
    drop(near);
    assert!(matches!(claim.publish(1), Err(AppendError::Stopped(_))));
}
