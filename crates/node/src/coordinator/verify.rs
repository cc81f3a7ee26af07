//! Compares a shard's replicas by the hash of their logical rows at one position.

use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use lockstep_model::{
    Code, Consistency, Error, NodeId, Position, ReadOptions, ReplicaDigest, Result, ShardId, ShardVerdict, Table,
    TableId, Verdict, VerifyReport, limits,
};
use lockstep_shard::query::{Digest, ShardRead};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::session::{Session, expecting};
use crate::peers::{Failure, Step};

const SHARDS_AT_ONCE: usize = 8;
const SPLIT_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

impl Coordinator {
    pub async fn verify(self: &Arc<Self>, table: &str) -> Result<VerifyReport> {
        self.metadata.despite_splits(table, |record| self.verify_shards(record.table.clone())).await
    }

    async fn verify_shards(self: &Arc<Self>, table: Arc<Table>) -> Result<VerifyReport> {
        let verdicts = stream::iter(table.shard_ids()).map(|shard| self.verify_shard(table.id, shard));
        let shards: Vec<ShardVerdict> = verdicts.buffered(SHARDS_AT_ONCE).try_collect().await?;
        Ok(VerifyReport { status: shards.iter().map(|shard| shard.status).max().unwrap_or(Verdict::Identical), shards })
    }

    async fn verify_shard(self: &Arc<Self>, table: TableId, shard: ShardId) -> Result<ShardVerdict> {
        self.attempt(|| (TableRef::Id(table), Consistency::Linearizable), |attempt| compare(attempt, shard)).await
    }
}

async fn compare(attempt: Attempt, shard: ShardId) -> Step<ShardVerdict> {
    if attempt.table.shards.is_split(shard) {
        return Err(Error::unavailable(format!("shard {shard} has been split")).into());
    }
    let nodes = &attempt.record.placement(shard).nodes;
    let mut session = Session::open(attempt.clone(), &ReadOptions::default()).await?;
    let nothing = ShardRead::Contains { keys: Vec::new(), since: None };
    let (position, digests) = match session.ask_all(&[shard], nothing, expecting!(Flags)).await {
        Ok(_) => {
            let position = session.positions().get(&shard).copied().unwrap_or_default();
            (position, join_all(nodes.iter().map(|&node| digest(&attempt, shard, node, position))).await)
        }
        Err(Failure::Passing(error)) => {
            (Position::ABSENT, nodes.iter().map(|_| Err(Failure::Passing(error.clone()))).collect())
        }
        Err(failure) => return Err(failure),
    };
    let mut replicas = Vec::new();
    for (&node, digest) in nodes.iter().zip(digests) {
        let node = attempt.catalog.node_name(node).to_owned();
        replicas.push(match digest {
            Ok(Digest { rows, hash }) => ReplicaDigest { node, rows, hash: Some(format!("{hash:032x}")), error: None },
            Err(Failure::Passing(error)) => ReplicaDigest { node, rows: 0, hash: None, error: Some(error.message) },
            Err(Failure::Final(error)) if error.code == Code::SnapshotExpired => {
                return Err(Failure::unavailable(error));
            }
            Err(failure) => return Err(failure),
        });
    }
    // Replicas that are being split, or are being made by a split, will answer in a moment.
    let status = verdict(&replicas);
    let now = attempt.coordinator.metadata.refresh_within(SPLIT_PATIENCE);
    if status == Verdict::Incomplete
        && let Some(record) = now.await.as_ref().and_then(|now| now.live_table(attempt.table.id))
    {
        let is_new = attempt.record.unfinished_parent(shard).is_some()
            && attempt.env().now() + SPLIT_PATIENCE < attempt.deadline;
        if is_new || record.table.shards.is_split(shard) {
            return Err(Failure::unavailable(format!("shard {shard} is part of a split")));
        }
    }
    Ok(ShardVerdict { shard, status, position, replicas })
}

async fn digest(attempt: &Attempt, shard: ShardId, node: NodeId, position: Position) -> Step<Digest> {
    let attempt = Attempt { deadline: attempt.env().now() + limits::PATIENCE, ..attempt.clone() };
    let local = ReadOptions { consistency: Consistency::Local, ..ReadOptions::default() };
    let mut session = Session::open(attempt, &local).await?;
    session.read_only_on(node);
    session.read_exactly(&[(shard, position)].into())?;
    Ok(session.ask(vec![(shard, Arc::new(ShardRead::Digest))], expecting!(Digest)).await?.remove(0))
}

fn verdict(replicas: &[ReplicaDigest]) -> Verdict {
    let answers: Vec<_> = replicas.iter().filter_map(|replica| Some((replica.rows, replica.hash.as_ref()?))).collect();
    if answers.windows(2).any(|pair| pair[0] != pair[1]) {
        Verdict::Diverged
    } else if answers.len() < replicas.len() {
        Verdict::Incomplete
    } else {
        Verdict::Identical
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_outweighs_a_missing_replica() {
        let of = |hashes: [Option<&str>; 3]| {
            verdict(&hashes.map(|hash| ReplicaDigest {
                node: "n".into(),
                rows: 1,
                hash: hash.map(Into::into),
                error: None,
            }))
        };
        assert_eq!(of([Some("a"), Some("a"), Some("a")]), Verdict::Identical);
        assert_eq!(of([Some("a"), None, Some("a")]), Verdict::Incomplete);
        assert_eq!(of([Some("a"), None, Some("b")]), Verdict::Diverged);
    }
}
