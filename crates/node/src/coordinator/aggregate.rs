//! Aggregates: shards give exact partial groups, so the order in which they are merged cannot show.

use lockstep_model::{AggregateReply, AggregateRequest, Result};
use lockstep_shard::query::{Aggregation, Groups, ShardRead};
use lockstep_shard::search::text;

use super::attempt::{Attempt, Step, TableRef};
use super::compute;
use super::plan::Selection;
use super::session::{Session, expecting};
use crate::Node;

impl Node {
    pub async fn aggregate(&self, table: &str, request: AggregateRequest) -> Result<AggregateReply> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| run(attempt, &request)).await
    }
}

async fn run(attempt: Attempt, request: &AggregateRequest) -> Step<AggregateReply> {
    let table = &attempt.table;
    let aggregation = Aggregation::new(table, &request.group_by, &request.metrics)?;
    let Selection { filter, shards, .. } = Selection::new(table, request.filter.as_deref(), &request.params)?;
    if let Some(query) = &request.text {
        text::check(table, query)?;
    }
    let mut session = Session::open(attempt, &request.options).await?;
    let read = ShardRead::Aggregate { filter, text: request.text.clone(), aggregation: aggregation.clone() };
    let shares = session.ask_all(&shards, read, expecting!(Groups)).await?;
    let rows = compute(!request.group_by.is_empty(), || {
        let mut groups = Groups::default();
        shares.into_iter().try_for_each(|share| groups.merge(share))?;
        aggregation.finish(groups)
    })?;
    Ok(AggregateReply { rows, snapshot: session.token() })
}
