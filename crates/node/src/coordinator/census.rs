//! Counts the kinds of value at a JSON path, over a whole table.

use std::sync::Arc;

use lockstep_model::{Consistency, ReadOptions, Result, ShardId, TableId, Target};
use lockstep_shard::query::{Census, ShardRead};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::session::{Session, expecting};

impl Coordinator {
    /// One for each shard.
    pub async fn census(self: &Arc<Self>, table: TableId, target: &Target) -> Result<Vec<Census>> {
        let census = |attempt: Attempt| async move {
            let shards: Vec<ShardId> = attempt.table.shard_ids().collect();
            let mut session = Session::open(attempt, &ReadOptions::default()).await?;
            session.ask_all(&shards, ShardRead::Census(target.clone()), expecting!(Census)).await
        };
        self.attempt(|| (TableRef::Id(table), Consistency::Linearizable), census).await
    }
}
