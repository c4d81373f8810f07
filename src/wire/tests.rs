use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::record::{self, HEADER_LEN, Kind, Records, intact_prefix};
use super::*;

/// The same cases at every run, unless `PROPTEST_RNG_SEED` asks for others.
pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed =
        if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..config }
}

pub(crate) const fn at(ordinal: u64, seq: u64) -> Position {
    Position { epoch: Epoch { term: 0, ordinal }, seq: Seq(seq) }
}

pub(crate) fn record_of(kind: Kind, body: &[u8], before: Position) -> Vec<u8> {
    let mut bytes = [&[0; HEADER_LEN], body].concat();
    record::finish(&mut bytes, kind, false, before, 1_700_000_000_000_000);
    bytes
}

type Owned = (Option<Vec<u8>>, Vec<(String, Vec<u8>)>, Vec<u8>);

fn op() -> impl Strategy<Value = Owned> {
    let bytes = |len| vec(any::<u8>(), 0..len);
    (proptest::option::of(bytes(9)), vec((".{0,6}", bytes(9)), 0..3), bytes(200))
}

fn group_of(ops: &[Owned], before: Position) -> Vec<u8> {
    let headers: Vec<Vec<_>> = ops
        .iter()
        .map(|op| op.1.iter().map(|(name, value)| (&**name, &**value)).collect())
        .collect();
    let drafts = ops.iter().zip(&headers).map(|((key, _, payload), headers)| {
        key.iter().fold(Draft::new(payload).headers(headers), |draft, key| draft.key(key))
    });
    let mut body = vec![0; group_len(drafts.clone(), MAX_RECORD).unwrap()];
    assert_eq!(encode_group(drafts, &mut body), Some((body.len(), ops.len() as u32)));
    record_of(Kind::Group, &body, before)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_group_reads_back_as_it_was_drafted(ops in vec(op(), 1..6), seq in 0..u64::MAX / 2) {
        let bytes = group_of(&ops, at(7, seq));
        prop_assert_eq!(intact_prefix(&bytes, at(7, seq)), (bytes.len(), at(7, seq + ops.len() as u64), true));
        let own = |op: Op<'_>| {
            let headers = op.headers().map(|(name, value)| (name.into(), value.into())).collect();
            (op.seq().0, (op.key().map(Vec::from), headers, op.payload().into()))
        };
        let read: Vec<(u64, Owned)> = Ops::new("p", Records::new(&bytes, at(7, seq))).map(own).collect();
        prop_assert_eq!(read, Vec::from_iter((seq + 1..).zip(ops)));
    }

    #[test]
    fn a_record_with_any_bit_flipped_or_any_end_cut_is_not_intact(body in vec(any::<u8>(), 0..300)) {
        let bytes = record_of(Kind::Plain, &body, at(7, 9));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(intact_prefix(&flipped, at(7, 9)).0, 0);
            prop_assert_eq!(intact_prefix(&bytes[..bit / 8], at(7, 9)).0, 0);
        }
    }

    #[test]
    fn a_record_is_intact_only_at_its_own_seq_and_epoch(body in vec(any::<u8>(), 0..300), ordinal: u64, seq: u64, step in 1..u64::MAX) {
        let own = at(ordinal, seq);
        let bytes = record_of(Kind::Plain, &body, own);
        prop_assert_eq!(intact_prefix(&bytes, own).0, bytes.len());
        let other_term = Position { epoch: Epoch { term: 1, ordinal }, ..own };
        for other in [at(ordinal.wrapping_add(step), seq), at(ordinal, seq.wrapping_add(step)), other_term] {
            prop_assert_eq!(intact_prefix(&bytes, other).0, 0);
        }
    }

    #[test]
    fn a_group_with_a_right_checksum_passes_only_if_it_holds_the_ops_that_it_counts(
        count in 0u32..4,
        rest in vec(prop_oneof![4 => Just(0u8), 1 => 0u8..4, 1 => any::<u8>()], 0..16),
    ) {
        let bytes = record_of(Kind::Group, &[&count.to_le_bytes()[..], &rest].concat(), at(1, 0));
        let (len, after, _) = intact_prefix(&bytes, at(1, 0));
        prop_assert_eq!(Ops::new("p", Records::new(&bytes[..len], at(1, 0))).count() as u64, after.seq.0);
    }

    #[test]
    fn whatever_parses_as_a_message_encodes_to_the_same_message(
        tag in 0u8..21,
        rest in vec(prop_oneof![Just(0u8), Just(1), Just(b'a'), any::<u8>()], 0..120),
    ) {
        if let Ok(message) = Message::take(&mut &[&[tag][..], &rest].concat()[..]) {
            let mut bytes = Vec::new();
            message.put(&mut bytes);
            prop_assert_eq!(Message::take(&mut &bytes[..]), Ok(message));
        }
    }
}

#[test]
fn an_epoch_record_must_name_the_previous_position_and_a_later_epoch() {
    let passes = |ordinal, parent| {
        let mut body = Vec::new();
        Opening { epoch: Epoch { term: 0, ordinal }, parent }.put(&mut body);
        intact_prefix(&record_of(Kind::Epoch, &body, at(5, 10)), at(5, 10)).1
    };
    assert_eq!(passes(6, at(5, 10)), at(6, 10));
    assert_eq!(passes(6, at(5, 9)), at(5, 10));
    assert_eq!(passes(5, at(5, 10)), at(5, 10));
}

#[test]
fn an_epoch_rises_even_when_the_clock_has_gone_back() {
    assert_eq!(at(100, 0).epoch.next(5000).ordinal, 5000);
    assert_eq!([0, 3].map(|wall_us| at(100, 0).epoch.next(wall_us).ordinal), [101, 104]);
}

#[test]
fn text_from_a_peer_cannot_reach_a_terminal_as_control_characters() {
    let mut bytes = Vec::new();
    String::from("a\x1b[2J\nb").put(&mut bytes);
    assert_eq!(String::take(&mut &bytes[..]).unwrap(), "a [2J b");
    assert_eq!(Name::take(&mut &b"\x02a\x1b"[..]), Err(Malformed));
}
