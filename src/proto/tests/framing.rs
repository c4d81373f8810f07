use std::io::IoSlice;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::error::LinkError;
use crate::proto::connection::{Arrival, Decoder, Encoder};
use crate::proto::peer::StreamId;
use crate::proto::subscriber::Subscription;
use crate::proto::{CheckedBatch, ConnectionId};
use crate::wire::record::Kind;
use crate::wire::tests::{at, record_of, seeded};
use crate::wire::{FrameHeader, Progress};

/// A batch for each payload length, as a socket that takes `step` bytes at a time would get them.
fn stream_of(lens: &[usize], step: usize) -> Vec<u8> {
    let (mut encoder, mut bytes) = (Encoder::new(), Vec::new());
    let mut write = |encoder: &mut Encoder<Vec<u8>>| {
        let taken: Vec<u8> = encoder
            .gather(&mut [IoSlice::new(&[]); 3])
            .iter()
            .flat_map(|slice| slice.iter())
            .take(step)
            .copied()
            .collect();
        encoder.advance(taken.len());
        bytes.extend(taken);
    };
    for (seq, &len) in (0..).zip(lens) {
        encoder.batch(
            1,
            at(1, seq),
            at(1, seq + 1),
            record_of(Kind::Plain, &vec![seq as u8; len], at(1, seq)),
        );
        write(&mut encoder);
    }
    while !encoder.is_empty() {
        write(&mut encoder);
    }
    bytes
}

/// Hands the batches in `bytes` to `subscription`, in reads of at most `step` bytes, up to the first error.
fn receive(
    mut bytes: &[u8],
    step: usize,
    subscription: &mut Subscription,
    batches: &mut Vec<CheckedBatch>,
) -> Result<(), LinkError> {
    let (mut decoder, pool) = (Decoder::default(), Arc::default());
    while !bytes.is_empty() {
        let space = decoder.space(&pool);
        let len = space.len().min(step).min(bytes.len());
        space[..len].copy_from_slice(bytes.split_off(..len).unwrap());
        decoder.advance(len);
        while let Some(arrival) = decoder.next()? {
            match arrival {
                Arrival::Header(header) => subscription.handle_header(&header)?,
                Arrival::Body(header, body) => {
                    batches.push(subscription.handle_body(&header, body)?)
                }
            }
        }
        decoder.release_buffer();
    }
    Ok(())
}

fn subscription_with(credit: i64) -> Subscription {
    let mut subscription =
        Subscription::new(StreamId { connection: ConnectionId::default(), number: 1 }, at(1, 0));
    subscription.poll_report(Progress::at(at(1, 0)), credit, None);
    subscription
}

fn lens() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![0..100usize, 3900..4200usize, 8000..40_000usize], 1..12)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn batches_survive_any_cutting_of_writes_and_reads(lens in lens(), write in 1..9000usize, read in 1..9000usize) {
        let mut batches = Vec::new();
        receive(&stream_of(&lens, write), read, &mut subscription_with(1 << 30), &mut batches).unwrap();
        prop_assert_eq!(Vec::from_iter(batches.iter().map(|batch| batch.records.len() - 16)), lens);
        prop_assert!(batches.iter().all(|batch| batch.charge >= batch.records.len()));
    }

    #[test]
    fn a_flipped_bit_anywhere_in_a_stream_is_an_error(lens in lens(), place: proptest::sample::Index, bit in 0..8) {
        let mut bytes = stream_of(&lens, usize::MAX);
        *place.get_mut(&mut bytes) ^= 1u8 << bit;
        let mut batches = Vec::new();
        prop_assert!(receive(&bytes, usize::MAX, &mut subscription_with(1 << 30), &mut batches).is_err());
        prop_assert!(batches.len() < lens.len());
    }
}

#[test]
fn a_whole_frame_that_is_repeated_fails_its_checksum() {
    let bytes = stream_of(&[5], usize::MAX);
    let outcome = receive(
        &[&bytes[..], &bytes[8..]].concat(),
        100,
        &mut subscription_with(1 << 30),
        &mut Vec::new(),
    );
    assert!(matches!(outcome, Err(LinkError::Corrupt(_))));
}

#[test]
fn any_positive_credit_admits_one_batch_and_no_more() {
    let mut batches = Vec::new();
    let outcome =
        receive(&stream_of(&[30_000, 1], usize::MAX), 100, &mut subscription_with(1), &mut batches);
    assert!(matches!(outcome, Err(LinkError::Violation(_))) && batches.len() == 1);
}

#[test]
fn a_length_past_the_limit_is_refused_by_its_header() {
    let header = FrameHeader::new(0, crate::wire::FrameKind::Batch, 1, &[], 1 << 31);
    assert!(matches!(subscription_with(1).handle_header(&header), Err(LinkError::Violation(_))));
}
