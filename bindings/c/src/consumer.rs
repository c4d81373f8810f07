//! Consuming into a sink whose methods are C's callbacks.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use oncewire::{Checkpoint, Fault, Group, Seq};

use crate::boundary::{Bytes, bytes, guard, optional_text, output, required, text, timeout};
use crate::node::Node;
use crate::status::Status;

/// One op. What it points to is valid only within the commit that it is given to.
#[repr(C)]
pub struct Op {
    pub producer: *const c_char,
    pub seq: u64,
    /// It may lie at any alignment.
    pub payload: Bytes,
    /// Its `data` is NULL if the op has no key.
    pub key: Bytes,
}

/// Where a consumer commits. Delivery is exactly once if `commit` stores effects and checkpoint atomically.
///
/// Each callback is given `context`, and returns 0, or any other number for a failure. They are called one at a
/// time, and from any thread. None may throw or jump out. After a failure `load` is called, and then the ops come again.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sink {
    pub context: *mut c_void,
    /// Stores the effects of the ops, with the checkpoint. There may be no op, if only a position moves.
    pub commit: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            ops: *const Op,
            count: usize,
            checkpoint: Bytes,
        ) -> c_int,
    >,
    /// Gives the checkpoint that was last stored, or leaves it empty if there is none. Its bytes must stay valid
    /// until the next callback. It is NULL for a sink in memory, whose failed commits must change nothing.
    pub load: Option<unsafe extern "C" fn(context: *mut c_void, checkpoint: *mut Bytes) -> c_int>,
    /// Makes all earlier commits survive a power loss. It is NULL if there is nothing to do for that.
    pub sync: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    /// Called last, even if the consumer fails to start, so that `context` can be freed. It may be NULL.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Commits on the node's loop, where no thread has to be woken for an op but every link waits meanwhile.
    pub is_inline: bool,
}

/// A running consumer.
pub struct Consumer(oncewire::Consumer);

struct Callbacks {
    sink: Sink,
    checkpoint: Checkpoint,
}

// SAFETY: The header says that the callbacks are called from any thread.
unsafe impl Send for Callbacks {}

fn check(callback: &str, code: c_int) -> Result<(), Fault> {
    if code == 0 { Ok(()) } else { Err(format!("its {callback} callback returned {code}").into()) }
}

impl oncewire::Sink for Callbacks {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        if let Some(load) = self.sink.load {
            let mut stored = Bytes::of(None);
            // SAFETY: The header asks for such a function, and for bytes that outlast the call.
            let stored = unsafe {
                check("load", load(self.sink.context, &mut stored))?;
                bytes(stored.data.cast(), stored.len, "checkpoint")
            };
            self.checkpoint =
                match stored.map_err(|_| "its load callback gave a length and no bytes")? {
                    [] => Checkpoint::default(),
                    stored => Checkpoint::from_bytes(stored)?,
                };
        }
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let names = group.batches().map(|batch| CString::new(batch.producer()));
        let (names, mut ops) = (names.collect::<Result<Vec<_>, _>>()?, Vec::new());
        for (batch, name) in group.batches().zip(&names) {
            ops.extend(batch.ops().map(|op| Op {
                producer: name.as_ptr(),
                seq: op.seq().0,
                payload: Bytes::of(Some(op.payload())),
                key: Bytes::of(op.key()),
            }));
        }
        let mut checkpoint = self.checkpoint.clone();
        checkpoint.apply(&group);
        let (encoded, commit) = (checkpoint.to_bytes(), self.sink.commit.expect("it was checked"));
        // SAFETY: The header asks for such a function. All that it is given outlasts the call.
        let code = unsafe {
            commit(self.sink.context, ops.as_ptr(), ops.len(), Bytes::of(Some(&encoded)))
        };
        check("commit", code).map(|()| self.checkpoint = checkpoint)
    }

    fn sync(&mut self) -> Result<(), Fault> {
        // SAFETY: The header asks for such a function.
        self.sink.sync.map_or(Ok(()), |sync| check("sync", unsafe { sync(self.sink.context) }))
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        // SAFETY: The header asks for such a function.
        self.sink.release.inspect(|release| unsafe { release(self.sink.context) });
    }
}

/// Starts a consumer of the producers that match a pattern such as "till-*", or of all if that is NULL.
///
/// Producers know it by its name, so keep that with its sink. `sink` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_consumer_run(
    node: Option<&Node>,
    name: *const c_char,
    producers: *const c_char,
    sink: Option<&Sink>,
    consumer: Option<&mut MaybeUninit<Option<Box<Consumer>>>>,
) -> Status {
    guard(|| {
        let place = output(consumer, "consumer");
        let sink = Callbacks { sink: *required(sink, "sink")?, checkpoint: Checkpoint::default() };
        let place = place?;
        required(sink.sink.commit, "sink->commit")?;
        // SAFETY: The header asks for text.
        let (name, pattern) =
            unsafe { (text(name, "name")?, optional_text(producers, "producers")?) };
        let builder = required(node, "node")?.0.consumer(name).from(pattern.unwrap_or("*"));
        let builder = if sink.sink.is_inline { builder.inline() } else { builder };
        *place = Some(Box::new(Consumer(builder.run(sink)?)));
        Ok(())
    })
}

/// Waits until op `seq` of a producer is committed, or that producer halts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_consumer_wait(
    consumer: Option<&Consumer>,
    producer: *const c_char,
    seq: u64,
    timeout_ms: i64,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let producer = unsafe { text(producer, "producer") }?;
        Ok(required(consumer, "consumer")?.0.wait(producer, Seq(seq), timeout(timeout_ms))?)
    })
}

/// Syncs and releases the sink, and frees the consumer even if that fails. It may be NULL.
///
/// Its producers keep ops for it until it runs again. Within a callback, or on the thread of another
/// node's driver, this returns before the sink has been released.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_consumer_close(consumer: Option<Box<Consumer>>) -> Status {
    guard(|| Ok(consumer.map_or(Ok(()), |consumer| consumer.0.close())?))
}
