//! Links over real shared memory. `tests/loom.rs` has every interleaving of their wake-ups.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use socket2::{Domain, Type};

use super::SharedMemorySocket;
use super::memory::SharedMemory;
use super::pipes::{CAPACITY, MEMORY_LEN, Pipes, WORD_GAP};
use crate::proto::Side;
use crate::transport::network::Socket;
use crate::transport::stream::Stream;

/// The end that has dialled, and its peer's view of the memory.
fn near_and_far_memory() -> (Pipes, SharedMemory) {
    let (memory, descriptor) = SharedMemory::create(MEMORY_LEN).unwrap();
    (Pipes::new(memory, Side::Dialled), SharedMemory::open(descriptor, MEMORY_LEN).unwrap())
}

#[test]
fn bytes_come_out_as_they_went_in_over_many_laps() {
    let (mut rng, (mut near, memory)) = (fastrand::Rng::with_seed(1), near_and_far_memory());
    let mut far = Pipes::new(memory, Side::Accepted);
    let mut sent = vec![0; 10 * CAPACITY];
    rng.fill(&mut sent);
    let (mut received, mut written, mut read) = (vec![0; sent.len()], 0, 0);
    while read < sent.len() {
        let bytes = &sent[written..sent.len().min(written + rng.usize(..CAPACITY))];
        let (first, second) = bytes.split_at(rng.usize(..=bytes.len()));
        written += near.write(&[IoSlice::new(first), IoSlice::new(second)]).unwrap();
        assert!(written - read <= CAPACITY && !near.has_input());
        let end = sent.len().min(read + rng.usize(..CAPACITY / 2));
        read += far.read(&mut received[read..end]).unwrap();
    }
    assert!(received == sent);
}

#[test]
fn counters_that_a_peer_has_spoilt_are_an_error_and_never_a_panic() {
    let (mut rng, mut buf, mut errors) = (fastrand::Rng::with_seed(2), vec![0; CAPACITY], 0);
    let ((mut near, far), mut read, mut written) = (near_and_far_memory(), 0u64, 0u64);
    for _ in 0..2000 {
        // How far the peer has written in the second ring, or read in the first.
        let (offset, base) = if rng.bool() { (MEMORY_LEN / 2, read) } else { (WORD_GAP, written) };
        let shift = rng.i64(..) >> rng.u32(..64);
        far.word(offset).store(base.wrapping_add_signed(shift), Relaxed);
        let len = rng.usize(..CAPACITY / 8);
        let outcomes = [near.read(&mut buf[..len]), near.write(&[IoSlice::new(&buf[..len])])];
        for (outcome, total) in outcomes.into_iter().zip([&mut read, &mut written]) {
            errors += usize::from(outcome.map(|len| *total += len as u64).is_err());
        }
    }
    assert!(errors > 1000);
}

#[test]
fn memory_that_could_shrink_or_is_too_short_is_refused() {
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(MEMORY_LEN as u64).unwrap();
    let (_, short) = SharedMemory::create(MEMORY_LEN / 2).unwrap();
    for descriptor in [unsealed.into(), short] {
        assert!(SharedMemory::open(descriptor, MEMORY_LEN).is_err());
    }
}

#[test]
fn the_first_bytes_wake_an_end_that_has_written_and_never_read() {
    let registry = Arc::new(mio::Poll::new().unwrap().registry().try_clone().unwrap());
    let (near, far) = socket2::Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    let [near, far] = [near, far].map(|socket| Stream::unix(socket, registry.clone()).unwrap());
    let mut ends = [SharedMemorySocket::dialled(near).unwrap(), SharedMemorySocket::accepted(far)];
    for end in &mut ends {
        end.write(&[IoSlice::new(b"hello")]).unwrap();
    }
    for end in &mut ends {
        assert_eq!(end.socket.read(&mut [0; 8]).unwrap(), 1, "there is no wake-up");
    }
}
