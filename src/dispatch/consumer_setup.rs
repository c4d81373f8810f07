//! Consumer options that the application gives before the consumer exists.

use crate::ConsumerBuilder;

/// Builder calls, recorded so that they can be applied later. A group member applies them many
/// times: once for each partition that it starts.
#[derive(Default)]
pub(super) struct ConsumerSetup(Vec<Box<dyn Fn(ConsumerBuilder) -> ConsumerBuilder + Send>>);

impl ConsumerSetup {
    pub fn push(&mut self, step: impl Fn(ConsumerBuilder) -> ConsumerBuilder + Send + 'static) {
        self.0.push(Box::new(step));
    }

    pub fn apply(&self, consumer: ConsumerBuilder) -> ConsumerBuilder {
        self.0.iter().fold(consumer, |consumer, step| step(consumer))
    }
}
