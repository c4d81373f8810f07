//! Where a consumer commits.

use super::checkpoint::Checkpoint;
use super::group::Group;
use crate::base::fault::Fault;

/// A store that keeps the effects of ops together with the positions that they reach.
///
/// Exactly-once delivery rests on one promise: whatever a crash or a failure leaves behind,
/// [`load`](Self::load) returns the positions of just the ops whose effects are there.
///
/// `T` is what [`prepare`](super::ConsumerBuilder::prepare) makes of a batch. A panic in any method
/// counts as a failure.
///
/// ```
/// use oncewire::{Checkpoint, Fault, Group, Sink};
///
/// #[derive(Default)]
/// struct Total {
///     sum: u64,
///     checkpoint: Checkpoint,
/// }
///
/// impl Sink for Total {
///     fn load(&mut self) -> Result<Checkpoint, Fault> {
///         Ok(self.checkpoint.clone())
///     }
///
///     fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
///         let mut sum = self.sum;
///         for op in group.ops() {
///             sum += str::from_utf8(op.payload())?.parse::<u64>()?;
///         }
///         self.sum = sum; // Nothing changes until nothing can fail.
///         self.checkpoint.apply(&group);
///         Ok(())
///     }
///
///     fn sync(&mut self) -> Result<(), Fault> {
///         Ok(())
///     }
/// }
/// ```
pub trait Sink<T = ()>: Send + 'static {
    /// Is told its consumer's name before anything else, for a store that several consumers share.
    fn attach(&mut self, consumer: &str) {
        let _ = consumer;
    }

    /// Whether its commits wait for the node's loop, so that no preset may put them there.
    #[doc(hidden)]
    fn waits_for_loop(&self) -> bool {
        false
    }

    /// Reads the stored positions: at the start, and after any other method has failed.
    ///
    /// # Errors
    /// If the store cannot be read. At the start that fails `run`, and later it is tried again.
    fn load(&mut self) -> Result<Checkpoint, Fault>;

    /// Stores the effects of the group's ops and the positions that it advances to, atomically.
    ///
    /// A group may move a position and hold no op. Under [`OnFork::Continue`](super::OnFork::Continue)
    /// that lowers its seq, and the ops that follow reuse the seqs of those that were kept.
    ///
    /// # Errors
    /// If it may not have been stored. The sink is loaded again, and [`OnFailure`](super::OnFailure) applies
    /// unless the fault is [`Transient`](crate::Transient).
    fn commit(&mut self, group: Group<'_, T>) -> Result<(), Fault>;

    /// Makes all earlier commits survive a power loss. Producers then reuse those ops' space.
    ///
    /// # Errors
    /// If they may not. Nothing more is reported as durable, and the sink is loaded again.
    fn sync(&mut self) -> Result<(), Fault>;

    /// How far the last sync went, for a sink whose syncs may fall short of its commits. It is then
    /// synced again every 50 ms, and ops are kept for it from there. The default says that it went all the way.
    fn synced(&self) -> Option<Checkpoint> {
        None
    }

    /// As [`commit`](Self::commit), but sets the ops aside instead of applying them.
    ///
    /// The group is one record, which kept failing with `fault` under
    /// [`OnFailure::Park`](super::OnFailure::Park). The default refuses, so the record is retried.
    ///
    /// # Errors
    /// As for `commit`. The record is retried.
    fn park(&mut self, group: Group<'_>, fault: &str) -> Result<(), Fault> {
        let _ = (group, fault);
        Err("this sink cannot park ops: implement `Sink::park`, or choose another policy".into())
    }

    /// How many parked ops the store holds, for the node's [status](crate::Node::status).
    ///
    /// A sink that gives a number is asked again every 2 s, which also shows when its store fails
    /// while no op comes. The default gives none.
    ///
    /// # Errors
    /// If the store cannot be read. The sink is loaded again.
    fn count_parked(&mut self) -> Result<Option<u64>, Fault> {
        Ok(None)
    }

    /// Takes the next piece of a snapshot, if the consumer [accepts](super::ConsumerBuilder::accept_snapshots) them.
    ///
    /// Keep the pieces aside; one at offset 0 begins again. With the last, replace all effects of
    /// that producer by the snapshot and store the positions, atomically. The default refuses.
    ///
    /// # Errors
    /// If the piece is not taken. The snapshot begins again.
    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        let _ = piece;
        Err("this sink cannot take a snapshot: implement `Sink::restore`".into())
    }

    /// Undoes one producer's ops after a seq, and stores the position there, atomically.
    ///
    /// The group has no ops and one [advance](Group::advances), whose `to().seq` is the last op to
    /// keep. It is called under [`OnFork::RollBack`](super::OnFork::RollBack). The default refuses.
    ///
    /// # Errors
    /// If the ops cannot be undone. The consumer stays where it is in that producer.
    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let _ = group;
        Err("this sink cannot roll back: implement `Sink::rollback`, or choose another policy"
            .into())
    }
}

/// Up to 256 KiB of a producer's snapshot.
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The name of the producer.
    pub producer: &'a str,
    /// Where in the snapshot these bytes lie.
    pub offset: u64,
    /// The application's bytes.
    pub bytes: &'a [u8],
    /// With the last piece, a group of no ops that advances to where the snapshot stands.
    pub end: Option<Group<'a>>,
}

impl<T: 'static> Sink<T> for Box<dyn Sink<T>> {
    fn attach(&mut self, consumer: &str) {
        (**self).attach(consumer);
    }

    fn waits_for_loop(&self) -> bool {
        (**self).waits_for_loop()
    }

    fn load(&mut self) -> Result<Checkpoint, Fault> {
        (**self).load()
    }

    fn commit(&mut self, group: Group<'_, T>) -> Result<(), Fault> {
        (**self).commit(group)
    }

    fn sync(&mut self) -> Result<(), Fault> {
        (**self).sync()
    }

    fn synced(&self) -> Option<Checkpoint> {
        (**self).synced()
    }

    fn park(&mut self, group: Group<'_>, fault: &str) -> Result<(), Fault> {
        (**self).park(group, fault)
    }

    fn count_parked(&mut self) -> Result<Option<u64>, Fault> {
        (**self).count_parked()
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        (**self).restore(piece)
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        (**self).rollback(group)
    }
}
