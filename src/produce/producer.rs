//! Appending ops.

use std::fmt;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::claim::{Claim, overrun};
use super::dependencies::{DependencyTracker, DependsOn};
use super::wait::{self, Until};
use crate::base::deadline::is_done;
use crate::context::Context;
use crate::error::WaitError;
use crate::log::{AppendError, Bookmark, Log, LogWriter, Registered, Stopped, fill_group};
use crate::wire::record::{HEADER_LEN, Kind};
use crate::wire::{Clock, Codec, Draft, Epoch, GroupBody, InvalidName, Oversize, Seq, group_len};

/// A named sequence of ops, numbered from 1, with one writer.
///
/// An append returns once the op is in the ring. It waits for no sync and no peer, only for room.
/// Dropping the handle leaves the node serving what was appended; [`close`](Self::close) ends that.
pub struct Producer {
    writer: LogWriter,
    tracker: DependencyTracker,
    timeout: Option<Duration>,
    context: Arc<Context>,
    handed_back: Option<RangeInclusive<Seq>>,
    /// What [`Self::append_as`] encodes into, kept for its memory.
    scratch: Vec<u8>,
}

impl Producer {
    pub(super) fn new(
        writer: LogWriter,
        context: Arc<Context>,
        handed_back: Option<RangeInclusive<Seq>>,
    ) -> Self {
        let tracker = DependencyTracker::new(
            context.clock().clone(),
            writer.log().producer().clone(),
            writer.clock(),
        );
        Self { writer, tracker, timeout: None, context, handed_back, scratch: Vec::new() }
    }

    pub(super) fn log(&self) -> &Arc<Log> {
        self.writer.log()
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Appends one op: a reference to any bytes or string, or a [`Draft`] with a key and headers.
    ///
    /// # Errors
    /// If the op is too large, the producer has stopped, or the ring is full and stays so for
    /// longer than [`set_timeout`](Self::set_timeout) allows. Nothing is appended then.
    #[inline]
    pub fn append<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        self.append_one(op.into(), self.timeout)
    }

    /// As [`append`](Self::append), but returns [`AppendError::Full`] instead of waiting.
    ///
    /// # Errors
    /// As for `append`.
    #[inline]
    pub fn try_append<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        self.append_one(op.into(), Some(Duration::ZERO))
    }

    /// As [`append`](Self::append), but waits for room for at most `timeout`.
    ///
    /// # Errors
    /// As for `append`.
    #[inline]
    pub fn append_timeout<'a>(
        &mut self,
        op: impl Into<Draft<'a>>,
        timeout: Duration,
    ) -> Result<Seq, AppendError> {
        self.append_one(op.into(), Some(timeout))
    }

    /// Appends ops as one record, which survives a crash and is committed whole or not at all.
    ///
    /// Returns the seq of the last. The iterator is run twice, first to measure the ops.
    ///
    /// # Errors
    /// As for [`append`](Self::append); the limit on size applies to the whole group.
    #[inline]
    pub fn append_group<'a, I>(&mut self, ops: I) -> Result<Seq, AppendError>
    where
        I: IntoIterator<Item: Into<Draft<'a>>, IntoIter: Clone>,
    {
        self.append_record(ops.into_iter().map(Into::into), self.timeout)
    }

    /// As [`append_group`](Self::append_group), but returns [`AppendError::Full`] instead of waiting.
    ///
    /// # Errors
    /// As for `append_group`.
    pub fn try_append_group(&mut self, ops: &[Draft<'_>]) -> Result<Seq, AppendError> {
        self.append_record(ops.iter().copied(), Some(Duration::ZERO))
    }

    /// Appends each op as [`append`](Self::append) would, but faster if they are small and have only a payload.
    ///
    /// Unlike a group they are not atomic, and there may be any number. Returns the seq of the last.
    /// They are published in runs of some kilobytes, so the iterator should not block.
    ///
    /// # Errors
    /// As for `append`, at the first op that fails. That op has been taken from the iterator and
    /// not stored. Those before it stay, so go on from [`appended`](Self::appended).
    #[inline]
    pub fn append_each<'a>(
        &mut self,
        ops: impl IntoIterator<Item: Into<Draft<'a>>>,
    ) -> Result<Seq, AppendError> {
        let mut run = self.writer.begin_run();
        for op in ops.into_iter().map(Into::into) {
            if !(op.is_plain() && self.tracker.is_settled() && run.push(op.payload)) {
                drop(run);
                self.append(op)?;
                run = self.writer.begin_run();
            }
        }
        drop(run);
        Ok(self.appended())
    }

    /// Serialises one op straight into the ring.
    ///
    /// `encode` is given `max_len` bytes, which hold leftovers, and returns how many it has written.
    ///
    /// ```
    /// # use std::io::Write;
    /// # let node = oncewire::Node::builder("shop").spawn()?;
    /// # let mut orders = node.producer("orders", oncewire::Ring::memory(1 << 20)?)?;
    /// orders.append_with(64, |mut out| {
    ///     write!(out, "{} teas", 2)?;
    ///     Ok(64 - out.len())
    /// })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`append`](Self::append), and if `encode` fails.
    #[inline]
    pub fn append_with(
        &mut self,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> Result<Seq, AppendError> {
        self.store(Kind::Plain, max_len, self.timeout, |body| match encode(body) {
            Ok(len) if len <= max_len => Ok((len, 1)),
            Ok(_) => Err(overrun()),
            Err(error) => Err(AppendError::Encode(error)),
        })
    }

    /// Reserves `max_len` bytes in the ring, for an op that the caller writes there and then publishes.
    ///
    /// It is [`append_with`](Self::append_with) for code that cannot pass a closure.
    ///
    /// # Errors
    /// As for [`append`](Self::append).
    pub fn claim(&mut self, max_len: usize) -> Result<Claim<'_>, AppendError> {
        Claim::new(&mut self.writer, &mut self.tracker, max_len, self.timeout)
    }

    /// As [`claim`](Self::claim), but returns [`AppendError::Full`] instead of waiting.
    ///
    /// # Errors
    /// As for `claim`.
    pub fn try_claim(&mut self, max_len: usize) -> Result<Claim<'_>, AppendError> {
        Claim::new(&mut self.writer, &mut self.tracker, max_len, Some(Duration::ZERO))
    }

    /// Appends one value, as the [codec](crate::codec) `C` encodes it.
    ///
    /// # Errors
    /// As for [`append`](Self::append), and if the value cannot be encoded.
    #[inline]
    pub fn append_as<C: Codec>(&mut self, value: &C::Value) -> Result<Seq, AppendError> {
        self.append_encoded::<C>(value, self.timeout)
    }

    /// As [`append_as`](Self::append_as), but returns [`AppendError::Full`] instead of waiting.
    ///
    /// # Errors
    /// As for `append_as`.
    pub fn try_append_as<C: Codec>(&mut self, value: &C::Value) -> Result<Seq, AppendError> {
        self.append_encoded::<C>(value, Some(Duration::ZERO))
    }

    #[inline]
    fn append_encoded<C: Codec>(
        &mut self,
        value: &C::Value,
        timeout: Option<Duration>,
    ) -> Result<Seq, AppendError> {
        if let Some(bytes) = C::as_bytes(value) {
            return self.append_one(Draft::new(bytes), timeout);
        }
        let mut bytes = std::mem::take(&mut self.scratch);
        bytes.clear();
        C::encode(value, &mut bytes)
            .map_err(|fault| AppendError::Encode(io::Error::other(fault)))?;
        let outcome = self.append_one(Draft::new(&bytes), timeout);
        self.scratch = bytes;
        outcome
    }

    #[inline(always)]
    fn append_one(&mut self, op: Draft<'_>, timeout: Option<Duration>) -> Result<Seq, AppendError> {
        if !op.is_plain() {
            return self.append_record(std::iter::once(op), timeout);
        }
        let payload = op.payload;
        self.store(
            Kind::Plain,
            payload.len(),
            timeout,
            #[inline(always)]
            move |body| {
                body.copy_from_slice(payload);
                Ok((body.len(), 1))
            },
        )
    }

    #[inline]
    fn append_record<'a>(
        &mut self,
        ops: impl Iterator<Item = Draft<'a>> + Clone,
        timeout: Option<Duration>,
    ) -> Result<Seq, AppendError> {
        let len = group_len(ops.clone(), self.writer.max_body())?;
        self.store(Kind::Group, len, timeout, |body| fill_group(ops, body))
    }

    #[inline(always)]
    fn store(
        &mut self,
        kind: Kind,
        max_len: usize,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut [u8]) -> Result<(usize, u32), AppendError>,
    ) -> Result<Seq, AppendError> {
        if self.tracker.is_settled() && self.writer.has_room(max_len.saturating_add(HEADER_LEN)) {
            return self.writer.write(kind, &[], max_len, fill);
        }
        self.store_slow_path(kind, max_len, timeout, fill)
    }

    /// Out of line, so that the usual case is small enough to join its caller's loop.
    #[inline(never)]
    fn store_slow_path(
        &mut self,
        kind: Kind,
        max_len: usize,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut [u8]) -> Result<(usize, u32), AppendError>,
    ) -> Result<Seq, AppendError> {
        let before = self.writer.seq();
        let seq = self.writer.append(kind, self.tracker.pending()?, max_len, timeout, fill)?;
        if seq != before {
            self.tracker.recorded();
        }
        Ok(seq)
    }

    /// Appends a group whose record also holds these clock entries.
    pub(super) fn append_with_entries(
        &mut self,
        group: &GroupBody,
        entries: &Clock,
    ) -> Result<(), AppendError> {
        let clock = self.tracker.pending_with(entries)?;
        let fill = |body: &mut [u8]| Ok(group.write(body));
        self.writer.append(Kind::Group, &clock, group.encoded_len(), self.timeout, fill)?;
        self.tracker.recorded();
        Ok(())
    }

    /// Every clock entry that the ring's records have held.
    pub(super) fn clock(&self) -> Clock {
        self.writer.clock()
    }

    /// Says which of the node's consumers the ops from now on depend on: by default all.
    ///
    /// No consumer commits an op before those that these had committed, or were committing, when
    /// it was appended. Run them before the first append, so that their sinks have been loaded.
    ///
    /// # Errors
    /// If a name is not valid.
    pub fn depend_on(&mut self, consumers: DependsOn<'_>) -> Result<(), InvalidName> {
        self.tracker.depend_on(consumers)
    }

    /// Limits how long appends wait for room. `None`, the default, waits for as long as it takes.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.log().producer()
    }

    /// The last op ever appended, in this opening or an earlier one.
    #[inline]
    pub fn appended(&self) -> Seq {
        self.writer.seq()
    }

    /// The ops that the ring had lost and that consumers handed back, as it was opened.
    ///
    /// Every op up to [`appended`](Self::appended) is in the history. Any that the application
    /// appended after those, before the power failed, reached no running consumer and are gone.
    pub fn handed_back(&self) -> Option<RangeInclusive<Seq>> {
        self.handed_back.clone()
    }

    /// The largest payload that fits: [`MAX_RECORD`](crate::MAX_RECORD), or less in a small ring.
    pub fn max_payload(&self) -> usize {
        self.writer.max_body()
    }

    /// Waits until op `seq` has got so far at every consumer for which ops are kept. With none, it waits for the first.
    ///
    /// [`Duration::MAX`] never runs out, and [`Duration::ZERO`] only asks.
    ///
    /// # Errors
    /// If the time runs out, the producer stops, or a consumer halts short of `seq`.
    pub fn wait(&self, seq: Seq, until: Until, timeout: Duration) -> Result<(), WaitError> {
        wait::wait(&self.writer, None, seq, until, timeout)
    }

    /// Whether op `seq` has got so far.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self, seq: Seq, until: Until) -> Result<bool, WaitError> {
        is_done(self.wait(seq, until, Duration::ZERO))
    }

    /// As [`wait`](Self::wait), but for these consumers only, whether or not they have come yet.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn wait_for(
        &self,
        consumers: &[&str],
        seq: Seq,
        until: Until,
        timeout: Duration,
    ) -> Result<(), WaitError> {
        wait::wait(&self.writer, Some(consumers), seq, until, timeout)
    }

    /// Whether op `seq` has got so far at these consumers.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait_for(
        &self,
        consumers: &[&str],
        seq: Seq,
        until: Until,
    ) -> Result<bool, WaitError> {
        is_done(self.wait_for(consumers, seq, until, Duration::ZERO))
    }

    /// Stores a note of where the application's input stands after the ops so far, in place of the last.
    ///
    /// It waits until those ops and the note are synced, so a ring never opens with a bookmark that is
    /// ahead of its ops. A relay's copy has no bookmark.
    ///
    /// # Errors
    /// If there are more than [`Bookmark::MAX_LEN`] bytes, the producer has stopped, or this thread may not wait.
    pub fn store_bookmark(&mut self, bytes: &[u8]) -> Result<(), AppendError> {
        Oversize::check("bookmark", bytes.len(), Bookmark::MAX_LEN)?;
        wait::store_bookmark(&self.writer, bytes, &self.context).map_err(|error| match error {
            WaitError::Stopped(stopped) => stopped.into(),
            _ => AppendError::WouldBlock,
        })
    }

    /// The last bookmark that was stored, in this opening or an earlier one.
    pub fn bookmark(&self) -> Option<Bookmark> {
        self.log().lock().bookmark.clone()
    }

    /// Says why the application is not appending what it should, for the node's
    /// [status](crate::status::ProducerStatus::input_stall), or with `None` that all is well again.
    pub fn set_input_stall(&self, reason: Option<&str>) {
        self.log().lock().input_stall = reason.map(|text| text.replace(char::is_control, " "));
    }

    /// The epoch of this opening. With a seq, it names an op in every history.
    pub fn epoch(&self) -> Epoch {
        self.writer.position().epoch
    }

    /// The consumers for which ops are kept, by name.
    pub fn consumers(&self) -> Vec<Registered> {
        self.log().lock().registry.describe(self.appended())
    }

    /// Stops keeping ops for a consumer, and returns whether it was registered.
    ///
    /// One that is subscribed goes on for as long as it keeps up. One that subscribes again is
    /// registered anew. Either halts at a gap if its ops are gone.
    pub fn forget(&self, consumer: &str) -> bool {
        self.log().forget(consumer)
    }

    /// Syncs the ring, takes the producer off its node, and lets go of the ring's directory.
    ///
    /// It waits for no consumer: what they lack is delivered when the ring is next opened. Inside
    /// a handler or a task, the directory is let go only at the loop's next step.
    ///
    /// # Errors
    /// If the ring could not be synced, or the producer had been superseded.
    pub fn close(self) -> Result<(), Stopped> {
        close(self.log(), &self.context)
    }
}

pub(super) fn close(log: &Arc<Log>, context: &Context) -> Result<(), Stopped> {
    context.logs().remove(log);
    context.await_loop();
    match log.stopped() {
        None | Some(Stopped::Closed) => Ok(()),
        Some(failure) => Err(failure),
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("name", &self.name())
            .field("appended", &self.appended())
            .finish_non_exhaustive()
    }
}
