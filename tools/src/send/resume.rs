//! Passing over the lines that an earlier run has appended.
//!
//! The lines are counted, and each whose op is still in the ring is compared with that op.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, bail};
use oncewire::{MAX_RECORD, Ring, Seq};

use crate::args::Send;
use crate::console::say;
use crate::format::Decoder;
use crate::lines::{Line, LineBuffer};

/// How far the input agrees with the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Agreement {
    /// There is a line for every op.
    Whole,
    /// The input ends first. `is_checked` says whether any of its lines could be compared.
    Shorter { is_checked: bool },
    /// The line that is now first in the buffer is not this op.
    DiffersAt(Seq),
}

/// Passes over the lines that became the ops after `after`, up to `last`. `read_more` adds to the
/// buffer, and returns false at the end of the input.
pub fn pass_over(
    ring: &Path,
    (after, last): (Seq, Seq),
    decoder: &Decoder,
    lines: &mut LineBuffer,
    read_more: impl FnMut(&mut LineBuffer) -> io::Result<bool>,
) -> anyhow::Result<Agreement> {
    if last <= after {
        return Ok(Agreement::Whole);
    }
    let mut walk = Walk { decoder, lines, read_more, passed: after, is_checked: false };
    let mut outcome = Ok(Agreement::Whole);
    let exported = Ring::export(ring, after, |op| {
        if op.seq() <= last {
            outcome = walk.pass_through(op.seq(), Some(op.payload()));
        }
        // An error is how an export is cut short.
        if matches!(outcome, Ok(Agreement::Whole)) {
            Ok(())
        } else {
            Err(io::ErrorKind::Other.into())
        }
    });
    if matches!(outcome, Ok(Agreement::Whole)) {
        exported?;
        outcome = walk.pass_through(last, None);
    }
    outcome.context("cannot read the input")
}

struct Walk<'a, R> {
    decoder: &'a Decoder,
    lines: &'a mut LineBuffer,
    read_more: R,
    /// The last op whose line has been passed.
    passed: Seq,
    is_checked: bool,
}

impl<R: FnMut(&mut LineBuffer) -> io::Result<bool>> Walk<'_, R> {
    /// Passes the lines up to that of op `seq`, which must have this payload if one is given.
    fn pass_through(&mut self, seq: Seq, payload: Option<&[u8]>) -> io::Result<Agreement> {
        while self.passed < seq {
            let (next, is_first) = (Seq(self.passed.0 + 1), self.lines.count() == 0);
            let expected = payload.filter(|_| next == seq);
            let decoded = match self.lines.peek() {
                Some(Line::Whole(line)) => self.decoder.decode(line, is_first),
                Some(Line::TooLong) => return Ok(Agreement::DiffersAt(next)),
                None => {
                    if (self.read_more)(self.lines)? || self.lines.peek().is_some() {
                        continue;
                    }
                    return Ok(Agreement::Shorter { is_checked: self.is_checked });
                }
            };
            match decoded {
                Ok(None) => {}
                Ok(Some(op)) if expected.is_none_or(|payload| *payload == *op.payload) => {
                    self.passed = next;
                    self.is_checked |= expected.is_some();
                }
                _ => return Ok(Agreement::DiffersAt(next)),
            }
            self.lines.advance();
        }
        Ok(Agreement::Whole)
    }
}

/// Fails unless the input is the one that the ring's `appended` ops came from.
pub fn require(agreement: Agreement, lines: &LineBuffer, appended: Seq) -> anyhow::Result<()> {
    const WAY_OUT: &str = "Nothing has been sent. To send all of a new file, use `oncewire send` without --resume; \
        for a log that grows or is rotated, use --follow, or `follow` in a config";
    let count = lines.count();
    match agreement {
        Agreement::Whole => {}
        // No input at all is how a ring is served as it is.
        Agreement::Shorter { .. } if count == 0 => {}
        Agreement::Shorter { is_checked: true } => say(format_args!(
            "the input ends after line {count}, but {appended} ops were appended before: is it the same input?"
        )),
        Agreement::Shorter { is_checked: false } => bail!(
            "cannot resume: the input ends after line {count}, but {appended} ops were appended before, so it has been replaced or cut. {WAY_OUT}"
        ),
        Agreement::DiffersAt(seq) => bail!(
            "cannot resume: line {} is not what was sent as op {seq}, so the input has been replaced or changed, or that line was sent half-written. {WAY_OUT}",
            count + 1
        ),
    }
    Ok(())
}

/// Fails if a node could not resume `file`, and changes nothing.
pub fn check(mut file: File, args: &Send) -> anyhow::Result<()> {
    let Ok(ring) = Ring::inspect(args.ring()) else { return Ok(()) };
    let decoder = Decoder::new(args)?;
    let mut lines = LineBuffer::new(decoder.max_line(MAX_RECORD));
    let read_more = |lines: &mut LineBuffer| {
        let has_more = lines.fill(|room| file.read(room))? > 0;
        if !has_more {
            lines.finish();
        }
        Ok(has_more)
    };
    let agreement =
        pass_over(args.ring(), (Seq(0), ring.head.seq), &decoder, &mut lines, read_more)?;
    require(agreement, &lines, ring.head.seq)
}
