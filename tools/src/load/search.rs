//! `load --find-rate`: closes in on the highest rate that passes, by bisection.

/// It gives up below this rate, and stops once the answer is known to within this ratio.
const LOWEST: u64 = 100;
const PRECISION: f64 = 1.05;

pub struct Search {
    passed: Option<u64>,
    /// The lowest rate that has failed, or at first the rate flat out.
    failed: u64,
}

impl Search {
    pub fn below(flat_out: u64) -> Self {
        Self { passed: None, failed: flat_out }
    }

    /// The next rate to test, until the search is over.
    pub fn next(&self) -> Option<u64> {
        let rate = match self.passed {
            None => (self.failed > LOWEST).then(|| (self.failed / 4).max(LOWEST))?,
            Some(passed) if self.failed as f64 <= passed as f64 * PRECISION => return None,
            Some(passed) => (passed as f64 * self.failed as f64).sqrt() as u64,
        };
        // Three digits say enough.
        Some(rate - rate % 10u64.pow(rate.ilog10().saturating_sub(2)))
    }

    pub fn note(&mut self, rate: u64, has_passed: bool) {
        if has_passed {
            self.passed = Some(rate);
        } else {
            self.failed = rate;
        }
    }

    pub fn highest(&self) -> Option<u64> {
        self.passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_soon_just_below_any_limit_or_with_nothing() {
        for limit in [0, 99, 100, 104, 7_777, 200_000, 9_999_999] {
            let (mut search, mut tests) = (Search::below(10_000_000), 0);
            while let Some(rate) = search.next() {
                search.note(rate, rate <= limit);
                tests += 1;
                assert!(tests <= 15, "{limit}");
            }
            match search.highest() {
                Some(found) => assert!(found <= limit && found as f64 * PRECISION >= limit as f64),
                None => assert!(limit < LOWEST),
            }
        }
    }
}
