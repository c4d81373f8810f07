//! An operator's changes to a replica set. They are made in the arbiter, where the members find them.

use std::fmt;

use super::arbiter::{Arbiter, MAX_ATTEMPTS, read_record};
use crate::base::fault::Fault;
use crate::error::Error;
use crate::proto::ReplicaStatus;
use crate::transport::Address;
use crate::wire::{InvalidName, MAX_ADDRESS, MAX_MEMBERS, Member, Name, SetRecord};

/// A replica set as its arbiter has it. It needs no node.
///
/// The members read the arbiter four times a second, so a change begins to take effect in that time.
pub struct Set {
    producer: Name,
    arbiter: Box<dyn Arbiter>,
}

/// A set could not be read or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetError {
    /// The arbiter has failed. A change may have been made even so.
    #[error("the arbiter failed: {0}")]
    Arbiter(Fault),
    /// There is no record of the set.
    #[error("there is no replica set {0:?}: check its name and its arbiter, or start its members")]
    Missing(String),
    /// Others changed the record before each of many attempts.
    #[error("the set's record keeps changing: try again")]
    Contended,
    /// The change cannot be made, for this reason.
    #[error("{0}")]
    Refused(String),
}

impl Set {
    /// Names a set. The arbiter is not called yet.
    ///
    /// # Errors
    /// If the name is not valid.
    pub fn new(producer: &str, arbiter: impl Arbiter) -> Result<Self, InvalidName> {
        Ok(Self { producer: Name::new(producer)?, arbiter: Box::new(arbiter) })
    }

    /// Its term, its leader and its members. What only a running member knows is left at 0 or empty.
    ///
    /// # Errors
    /// If the arbiter fails, or has no such set.
    pub fn status(&mut self) -> Result<ReplicaStatus, SetError> {
        self.read().map(|record| ReplicaStatus::of(&self.producer, &record))
    }

    /// Adds a member, or gives one a new address. It becomes a standby once it has joined and caught up.
    ///
    /// # Errors
    /// If the name or the address is not valid, the set has nine members, or the arbiter fails.
    pub fn add_member(&mut self, name: &str, address: &str) -> Result<(), SetError> {
        self.change(|record| {
            let place = record.members.iter().position(|member| &*member.name == name);
            let old = place.map(|place| record.members.remove(place));
            let new = check_member(record, name, address).map_err(|error| error.to_string())?;
            if record.members.len() == MAX_MEMBERS {
                return Err(format!("a set has at most {MAX_MEMBERS} members: remove one first"));
            }
            let opening = old.map_or(new.opening, |old| old.opening);
            record.members.insert(place.unwrap_or(record.members.len()), Member { opening, ..new });
            Ok(())
        })
    }

    /// Has the leader remove a member, once the set no longer relies on it. A leader hands over first.
    ///
    /// # Errors
    /// If there is no such member, too few would be left, or the arbiter fails.
    pub fn remove_member(&mut self, name: &str) -> Result<(), SetError> {
        self.change(|record| {
            find_member(record, name)?.is_leaving = true;
            let staying = record.members.iter().filter(|member| !member.is_leaving).count();
            if staying <= record.wanted_acks().into() {
                return Err(format!("the set needs more members than the {staying} that would be left: add one first"));
            }
            record.successor.take_if(|successor| &**successor == name);
            Ok(())
        })
    }

    /// Has the leader hand over to a member once that has caught up, or with `None` withdraws that.
    ///
    /// # Errors
    /// If there is no such member, or the arbiter fails.
    pub fn set_successor(&mut self, name: Option<&str>) -> Result<(), SetError> {
        self.change(|record| {
            record.successor = match name.map(|name| find_member(record, name)).transpose()? {
                Some(Member { name, is_leaving: true, .. }) => {
                    return Err(format!("member {name:?} is being removed: choose another"));
                }
                member => member.map(|member| member.name.clone()),
            };
            Ok(())
        })
    }

    /// Lets a set that has no leader go on with the best history among the members that are running.
    ///
    /// Released ops that none of those has are lost, and consumers that have them find a fork. So first
    /// bring back every member that can be. A leader that is in fact running withdraws this.
    ///
    /// # Errors
    /// If the arbiter fails.
    pub fn accept_loss(&mut self) -> Result<(), SetError> {
        self.change(|record| {
            record.accepts_loss = true;
            Ok(())
        })
    }

    fn read(&mut self) -> Result<SetRecord, SetError> {
        let found = read_record(&mut self.arbiter, &self.producer).map_err(SetError::Arbiter)?;
        found.ok_or_else(|| SetError::Missing(self.producer.to_string()))
    }

    fn change(
        &mut self,
        change: impl Fn(&mut SetRecord) -> Result<(), String>,
    ) -> Result<(), SetError> {
        for _ in 0..MAX_ATTEMPTS {
            let old = self.read()?;
            let mut new = old.clone();
            change(&mut new).map_err(SetError::Refused)?;
            let mut swap = || {
                self.arbiter.compare_and_set(
                    &self.producer,
                    Some(&old.encode()),
                    &SetRecord { version: old.version + 1, ..new.clone() }.encode(),
                )
            };
            if new == old || swap().map_err(SetError::Arbiter)? {
                return Ok(());
            }
        }
        Err(SetError::Contended)
    }
}

fn find_member<'a>(record: &'a mut SetRecord, name: &str) -> Result<&'a mut Member, String> {
    let names = Vec::from_iter(record.members.iter().map(|member| member.name.clone()));
    record
        .member_mut(name)
        .ok_or_else(|| format!("{name:?} is not a member: choose one of {names:?}"))
}

/// A new member of `record`, if it can be one.
pub(super) fn check_member(record: &SetRecord, name: &str, address: &str) -> Result<Member, Error> {
    let name = Name::new(name)?;
    Address::parse(address)?;
    if address.len() > MAX_ADDRESS {
        return Err(Error::Setting(format!(
            "a member's address has at most {MAX_ADDRESS} bytes: use a shorter name"
        )));
    }
    match record.members.iter().find(|other| other.name == name || other.address == address) {
        Some(Member { name: other, address: taken, .. }) => Err(Error::Setting(format!(
            "{name:?} at {address} clashes with {other:?} at {taken}: give each member its own name and address"
        ))),
        None => Ok(Member::new(name, address.into())),
    }
}

impl fmt::Debug for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Set").field(&self.producer).finish()
    }
}
