//! Appending ops, by copy or in place, and waiting for them to arrive.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use oncewire::{Claim, Draft, Ring, Seq, Until};

use crate::boundary::{Outcome, bytes, guard, output, path, required, store, text, timeout};
use crate::node::Node;
use crate::status::{Failure, Status};

/// The op is on the producer's disk.
pub const ONCEWIRE_UNTIL_SYNCED: u32 = 1;
/// It is in each consumer's memory.
pub const ONCEWIRE_UNTIL_RECEIVED: u32 = 2;
/// It is committed to each consumer's sink.
pub const ONCEWIRE_UNTIL_COMMITTED: u32 = 3;
/// It is committed, and each sink has been synced.
pub const ONCEWIRE_UNTIL_DURABLE: u32 = 4;

/// A named sequence of ops, numbered from 1.
pub struct Producer {
    /// It borrows from `producer`, which is not touched meanwhile.
    claim: Option<Claim<'static>>,
    /// From a `Box`. It is a pointer so that a reference to this struct says nothing of what the claim borrows.
    producer: NonNull<oncewire::Producer>,
}

impl Producer {
    fn get(&mut self) -> Outcome<&mut oncewire::Producer> {
        if self.claim.is_some() {
            return Err(Failure::invalid(
                "the producer has a claim: publish or discard that first",
            ));
        }
        // SAFETY: It is live, and nothing borrows from it.
        Ok(unsafe { self.producer.as_mut() })
    }
}

/// Opens a producer, in a ring of `size` bytes in the directory `ring`, or in memory if that is NULL.
///
/// `expect` is NULL, or an array of consumers' names that ends with NULL. Ops are kept for those even before
/// they first subscribe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_producer_open(
    node: Option<&Node>,
    name: *const c_char,
    ring: *const c_char,
    size: u64,
    mut expect: *const *const c_char,
    producer: Option<&mut MaybeUninit<Option<Box<Producer>>>>,
) -> Status {
    guard(|| {
        let (place, node) = (output(producer, "producer")?, required(node, "node")?);
        // SAFETY: The header asks for text.
        let (name, dir) = unsafe { (text(name, "name")?, path(ring)) };
        let mut ring = dir.map_or_else(|| Ring::memory(size), |dir| Ring::open(dir, size))?;
        // SAFETY: The header asks for an array of text that ends with null, and this stops there.
        unsafe {
            while let Some(&consumer) = expect.as_ref().filter(|name| !name.is_null()) {
                ring.expect_consumer(text(consumer, "expect")?)?;
                expect = expect.add(1);
            }
        }
        let producer = Box::leak(Box::new(node.0.producer(name, ring)?)).into();
        *place = Some(Box::new(Producer { claim: None, producer }));
        Ok(())
    })
}

/// Gives the seq of the last op ever appended, in this opening or an earlier one.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_producer_appended(
    producer: Option<&mut Producer>,
    seq: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        required(seq, "seq")?.write(required(producer, "producer")?.get()?.appended().0);
        Ok(())
    })
}

/// Appends one op. It waits for no sync and no peer, only for room in the ring. `seq` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_append(
    producer: Option<&mut Producer>,
    payload: *const c_void,
    len: usize,
    timeout_ms: i64,
    seq: Option<&mut MaybeUninit<u64>>,
) -> Status {
    // SAFETY: The header asks the same of both calls.
    unsafe { oncewire_append_keyed(producer, std::ptr::null(), 0, payload, len, timeout_ms, seq) }
}

/// The same with a key, by which consumers can filter and share the work. If `key` is NULL, there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_append_keyed(
    producer: Option<&mut Producer>,
    key: *const c_void,
    key_len: usize,
    payload: *const c_void,
    len: usize,
    timeout_ms: i64,
    seq: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let producer = required(producer, "producer")?.get()?;
        // SAFETY: The header asks for so many bytes at each.
        let (payload, key_bytes) =
            unsafe { (bytes(payload, len, "payload")?, bytes(key, key_len, "key")?) };
        let op = Draft::new(payload);
        let op = if key.is_null() { op } else { op.key(key_bytes) };
        store(seq, producer.append_timeout(op, timeout(timeout_ms))?.0);
        Ok(())
    })
}

/// Reserves `max_len` bytes in the ring, for an op that you write there and then publish or discard.
///
/// Until then `room` stays valid, and the producer takes no other call. It may lie at any alignment.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_claim(
    producer: Option<&mut Producer>,
    max_len: usize,
    timeout_ms: i64,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guard(|| {
        let room = required(room, "room")?.write(std::ptr::null_mut());
        let handle = required(producer, "producer")?;
        handle.get()?.set_timeout(Some(timeout(timeout_ms)));
        // SAFETY: Nothing else borrows it, and `get` and the close see to it that nothing does while the claim lives.
        let claim = unsafe { handle.producer.as_mut() }.claim(max_len)?;
        *room = handle.claim.insert(claim).bytes().as_mut_ptr().cast();
        Ok(())
    })
}

/// Appends the first `len` bytes of the claim as one op, and ends the claim even if it fails. `seq` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_publish(
    producer: Option<&mut Producer>,
    len: usize,
    seq: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let claim = required(producer, "producer")?.claim.take();
        let claim = claim.ok_or_else(|| Failure::invalid("there is no claim: make one first"))?;
        store(seq, claim.publish(len)?.0);
        Ok(())
    })
}

/// Ends the claim, if there is one, and appends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_discard(producer: Option<&mut Producer>) {
    if let Some(producer) = producer {
        producer.claim = None;
    }
}

/// Waits until op `seq` has reached an ONCEWIRE_UNTIL stage, at every consumer for which ops are kept.
///
/// With no such consumer, it waits for the first.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_producer_wait(
    producer: Option<&mut Producer>,
    seq: u64,
    until: u32,
    timeout_ms: i64,
) -> Status {
    guard(|| {
        let until = match until {
            ONCEWIRE_UNTIL_SYNCED => Until::Synced,
            ONCEWIRE_UNTIL_RECEIVED => Until::Received,
            ONCEWIRE_UNTIL_COMMITTED => Until::Committed,
            ONCEWIRE_UNTIL_DURABLE => Until::Durable,
            _ => {
                return Err(Failure::invalid(
                    "`until` must be one of the ONCEWIRE_UNTIL constants",
                ));
            }
        };
        Ok(required(producer, "producer")?.get()?.wait(Seq(seq), until, timeout(timeout_ms))?)
    })
}

/// Syncs the ring, takes the producer off its node, and frees it even if that fails. It may be NULL.
///
/// It waits for no consumer. What they lack is delivered when the ring is next opened.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_producer_close(producer: Option<Box<Producer>>) -> Status {
    guard(|| {
        let Some(producer) = producer.map(|handle| handle.producer) else { return Ok(()) };
        // SAFETY: It came from a `Box`, and any claim has been dropped with the handle.
        Ok(unsafe { Box::from_raw(producer.as_ptr()) }.close()?)
    })
}
