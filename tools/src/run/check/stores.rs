//! Stand-ins that show a consumer what a real store holds, and take no write.

use oncewire::groups::GroupStore;
use oncewire::replica::Arbiter;
use oncewire::{Checkpoint, Consumer, ConsumerBuilder, Fault, Group, Sink};

const READ_ONLY: &str = "a check changes nothing";

pub struct ReadOnlySink(pub Checkpoint);

impl Sink for ReadOnlySink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.0.clone())
    }

    fn commit(&mut self, _: Group<'_>) -> Result<(), Fault> {
        Err(READ_ONLY.into())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

pub struct ReadOnlyGroup(Box<dyn GroupStore>);

impl ReadOnlyGroup {
    pub fn new(store: impl GroupStore) -> Self {
        Self(Box::new(store))
    }
}

impl GroupStore for ReadOnlyGroup {
    fn read(&mut self, group: &str) -> Result<(Vec<u8>, u64), Fault> {
        self.0.read(group)
    }

    fn swap(&mut self, _: &str, _: &[u8], _: &[u8]) -> Result<bool, Fault> {
        Err(READ_ONLY.into())
    }

    fn run(&mut self, _: &str, _: u64, _: u16, _: ConsumerBuilder) -> Result<Consumer, Fault> {
        Err(READ_ONLY.into())
    }
}

/// It never answers, so a member dials none of the others.
pub struct NoArbiter;

impl Arbiter for NoArbiter {
    fn read(&mut self, _: &str) -> Result<Option<Vec<u8>>, Fault> {
        Err("this is only a check".into())
    }

    fn compare_and_set(&mut self, set: &str, _: Option<&[u8]>, _: &[u8]) -> Result<bool, Fault> {
        self.read(set).map(|_| false)
    }
}
