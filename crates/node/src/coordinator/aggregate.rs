//! Aggregates: shards give exact partial groups, so the order in which they are merged cannot show.

use std::sync::Arc;

use lockstep_env::Cost;
use lockstep_model::{AggregateReply, AggregateRequest, Result};
use lockstep_shard::query::{Aggregation, Groups, ShardRead};
use lockstep_shard::search::text;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::plan::Selection;
use super::session::{Session, expecting};
use crate::peers::Step;

impl Coordinator {
    pub async fn aggregate(self: &Arc<Self>, table: &str, request: AggregateRequest) -> Result<AggregateReply> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| run(attempt, &request)).await
    }
}

async fn run(attempt: Attempt, request: &AggregateRequest) -> Step<AggregateReply> {
    let (env, table) = (attempt.env().clone(), &attempt.table);
    let aggregation = Aggregation::new(table, &request.group_by, &request.metrics)?;
    let selection = Selection::new(&env, table, request.filter.as_deref(), &request.params)?;
    let statistics = Selection::of_statistics(&env, table, request.text.as_ref(), &request.params)?;
    let Selection { filter, shards, .. } = selection.within(statistics.as_ref());
    if let Some(query) = &request.text {
        text::check(table, query)?;
    }
    attempt.check_text_level(request.text.as_ref())?;
    let mut session = Session::open(attempt, &request.options).await?;
    let text_stats = match &request.text {
        Some(query) if text::uses_search_mode(query) => session.text_stats(query, statistics.as_ref()).await?,
        _ => None,
    };
    let read =
        ShardRead::Aggregate { filter, text: request.text.clone(), text_stats, aggregation: aggregation.clone() };
    let shares = session.ask_all(&shards, read, expecting!(Groups)).await?;
    let cost = if request.group_by.is_empty() { Cost::Rows(1) } else { Cost::Unbounded };
    let rows = env.compute(cost, || {
        let mut groups = Groups::default();
        shares.into_iter().try_for_each(|share| groups.merge(share))?;
        aggregation.finish(groups)
    })?;
    Ok(AggregateReply { rows, snapshot: session.token() })
}
