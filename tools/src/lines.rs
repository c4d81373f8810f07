//! Cuts input into lines, in bounded memory and without changing a byte.

use std::io::{self, BufRead, BufReader, Read};

pub struct Lines<R> {
    input: BufReader<R>,
    line: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    Whole(&'a [u8]),
    TooLong,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input: BufReader::with_capacity(256 << 10, input), line: Vec::new() }
    }

    /// Passes over up to `count` lines of any length, and returns how many there were.
    pub fn skip(&mut self, count: u64) -> io::Result<u64> {
        for skipped in 0..count {
            if self.input.skip_until(b'\n')? == 0 {
                return Ok(skipped);
            }
        }
        Ok(count)
    }

    /// The bytes before the next newline, or before the end. It returns as soon as they are there.
    pub fn next(&mut self, max_len: usize) -> io::Result<Option<Line<'_>>> {
        self.line.clear();
        if (&mut self.input).take(max_len as u64 + 1).read_until(b'\n', &mut self.line)? == 0 {
            return Ok(None);
        }
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        Ok(Some(if line.len() <= max_len { Line::Whole(line) } else { Line::TooLong }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_newline_is_special() {
        let mut lines = Lines::new(&b"\xef\xbb\xbfa\r\n\n\0\xff\nlast"[..]);
        for line in [&b"\xef\xbb\xbfa\r"[..], b"", b"\0\xff", b"last"] {
            assert_eq!(lines.next(5).unwrap(), Some(Line::Whole(line)));
        }
        assert_eq!(lines.next(5).unwrap(), None);
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        assert_eq!(Lines::new(io::repeat(b'x')).next(1000).unwrap(), Some(Line::TooLong));
    }

    #[test]
    fn skipping_counts_a_last_line_without_its_newline() {
        assert_eq!(Lines::new(&b"a\n\nc"[..]).skip(9).unwrap(), 3);
    }
}
