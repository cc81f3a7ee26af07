//! What a recovery tells the operator before it acts.

use std::fmt;

use lockstep_model::{ShardId, quoted};

/// What a recovery would do, and what it may lose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryPlan {
    pub node: String,
    /// The other members, which can never come back.
    pub abandoned_nodes: Vec<String>,
    pub shards: Vec<ShardRecovery>,
    /// An interrupted recovery has already settled what is kept, so `shards` is empty.
    pub resumes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardRecovery {
    pub table: String,
    pub shard: ShardId,
    pub loss: ShardLoss,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShardLoss {
    /// Every majority of the shard's replicas includes a survivor.
    Nothing,
    /// The writes after this log index, which the lost replicas may have acknowledged without the survivors.
    WritesAfter(u64),
    /// No survivor has a replica, so the shard begins again empty.
    Everything,
}

impl fmt::Display for RecoveryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Node {} becomes a new cluster of one.", quoted(&self.node))?;
        if !self.abandoned_nodes.is_empty() {
            let nodes = self.abandoned_nodes.join(", ");
            writeln!(f, "These nodes can come back only with empty data directories, by --join: {nodes}.")?;
        }
        if self.resumes {
            return write!(f, "This ends a recovery that was interrupted, and loses nothing more.");
        }
        writeln!(f, "What may be lost:")?;
        writeln!(f, "  changes to tables and aliases that no survivor had received")?;
        writeln!(f, "  every token, cursor, named snapshot and remembered request id")?;
        for ShardRecovery { table, shard, loss } in &self.shards {
            write!(f, "  table {}, shard {shard}: ", quoted(table))?;
            match loss {
                ShardLoss::Nothing => writeln!(f, "no acknowledged write")?,
                ShardLoss::WritesAfter(index) => {
                    writeln!(f, "any write after log entry {index}, the last that survives")?
                }
                ShardLoss::Everything => writeln!(f, "ALL ROWS, since no data directory given has a replica")?,
            }
        }
        write!(f, "Writes in the surviving logs that were never acknowledged are applied.")
    }
}
