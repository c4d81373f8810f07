//! Cuts input into lines, in bounded memory and without changing a byte.

use std::io;

/// How much is asked for at a time.
pub const READ_LEN: usize = 64 << 10;

/// Bytes that have been read, and are not yet dealt with as lines.
///
/// A line stays first until [`advance`](Self::advance) is called, so it can be tried again.
pub struct LineBuffer {
    /// The data is at `start..end`, and the rest is room.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// How many bytes after `start` are known not to be newlines.
    searched: usize,
    max_len: usize,
    /// While the rest of a line that is too long is passed over, how much of it has gone.
    discarded: Option<u64>,
    has_ended: bool,
    offset: u64,
    count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line<'a> {
    /// The bytes before the newline.
    Whole(&'a [u8]),
    TooLong,
}

impl LineBuffer {
    pub fn new(max_len: usize) -> Self {
        Self::at(max_len, 0, 0)
    }

    /// For input that is read from `offset` on, with `count` lines before that.
    pub fn at(max_len: usize, offset: u64, count: u64) -> Self {
        Self {
            bytes: Vec::new(),
            start: 0,
            end: 0,
            searched: 0,
            max_len,
            discarded: None,
            has_ended: false,
            offset,
            count,
        }
    }

    /// Where in the input the first line that is not dealt with begins.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// How many lines come before that one.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// How many bytes it holds.
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Has `read` add up to [`READ_LEN`] bytes, and returns how many it did.
    pub fn fill(&mut self, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        let len = read(self.room(READ_LEN))?;
        self.end += len;
        Ok(len)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
            // A long line does not leave its memory taken for good.
            self.bytes.truncate(self.end + len);
            self.bytes.shrink_to(4 * (self.end + len));
        }
        if self.bytes.len() < self.end + len {
            self.bytes.resize(self.end + len, 0);
        }
        self.has_ended = false;
        &mut self.bytes[self.end..][..len]
    }

    /// Says that the input has ended, which makes a line of any bytes after the last newline.
    pub fn finish(&mut self) {
        self.has_ended = true;
    }

    /// The first line, as soon as it is whole or is known to be too long.
    pub fn peek(&mut self) -> Option<Line<'_>> {
        if let Some(discarded) = self.discarded {
            self.pass_line(discarded);
        }
        let is_whole = self.find_newline() || self.has_ended && self.len() > 0;
        if self.searched > self.max_len {
            return Some(Line::TooLong);
        }
        is_whole.then(|| Line::Whole(&self.bytes[self.start..][..self.searched]))
    }

    /// Moves past the line that [`peek`](Self::peek) has given.
    pub fn advance(&mut self) {
        self.pass_line(0);
    }

    /// Drops the first line as far as it has been read. `before` bytes of it have gone already.
    fn pass_line(&mut self, before: u64) {
        let has_newline = self.find_newline();
        let len = std::mem::take(&mut self.searched) + usize::from(has_newline);
        self.start += len;
        self.discarded = Some(before + len as u64);
        if let Some(whole_len) = self.discarded.take_if(|_| has_newline || self.has_ended) {
            self.offset += whole_len;
            self.count += 1;
        }
    }

    /// Moves `searched` to the first newline, or to the end if there is none.
    fn find_newline(&mut self) -> bool {
        let unsearched = &self.bytes[self.start + self.searched..self.end];
        let found = memchr::memchr(b'\n', unsearched);
        self.searched += found.unwrap_or(unsearched.len());
        found.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line, or `None` for one that is too long, with the offset at which it begins.
    fn cut(input: &[u8], piece_len: usize) -> Vec<(u64, Option<Vec<u8>>)> {
        let (mut buffer, mut lines) = (LineBuffer::new(5), Vec::new());
        for piece in input.chunks(piece_len).map(Some).chain([None]) {
            match piece {
                Some(piece) => buffer.push(piece),
                None => buffer.finish(),
            }
            while let Some(line) = buffer.peek() {
                let bytes = if let Line::Whole(bytes) = line { Some(bytes.to_vec()) } else { None };
                lines.push((buffer.offset(), bytes));
                buffer.advance();
            }
        }
        assert_eq!((buffer.offset(), buffer.count()), (input.len() as u64, lines.len() as u64));
        lines
    }

    #[test]
    fn only_a_newline_is_special_however_the_input_comes() {
        let input = b"\xef\xbb\xbfa\r\n\nmuch too long\n\0\xff\nlast";
        let whole = |bytes: &[u8]| Some(bytes.to_vec());
        let lines = [
            (0, whole(b"\xef\xbb\xbfa\r")),
            (6, whole(b"")),
            (7, None),
            (21, whole(b"\0\xff")),
            (24, whole(b"last")),
        ];
        for piece_len in 1..=input.len() {
            assert_eq!(cut(input, piece_len), lines);
        }
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit_and_takes_no_more_memory() {
        let mut buffer = LineBuffer::new(1000);
        buffer.push(&[b'x'; 1001]);
        assert_eq!(buffer.peek(), Some(Line::TooLong));
        buffer.advance();
        for _ in 0..100 {
            buffer.push(&[b'x'; 1001]);
            assert_eq!(buffer.peek(), None);
            assert_eq!((buffer.len(), buffer.offset()), (0, 0));
        }
    }
}
