//! Stand-ins that show a consumer what a real store holds, and take no write.

use oncewire::groups::GroupStore;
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
