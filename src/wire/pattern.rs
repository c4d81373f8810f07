//! Which producers a consumer follows.

use wildmatch::WildMatchPattern;

use super::Name;

/// Names in which `*` stands for any text. No name holds NUL, so nothing else is special.
#[derive(Clone, Debug)]
pub(crate) struct Patterns(Vec<WildMatchPattern<'*', '\0'>>);

impl Patterns {
    /// No pattern at all means every producer.
    pub fn new(patterns: &[Name]) -> Self {
        Self(patterns.iter().map(|pattern| WildMatchPattern::new(pattern)).collect())
    }

    /// Whether a pattern is this very name.
    pub fn names(&self, producer: &str) -> bool {
        self.0.iter().any(|pattern| pattern.pattern() == producer)
    }

    pub fn matches(&self, producer: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(producer))
    }
}
