//! Aggregates: shards give exact partial groups, so the order in which they are merged cannot show.

use std::sync::Arc;

use lockstep_env::Cost;
use lockstep_model::{AggregateReply, AggregateRequest, Result};
use lockstep_shard::query::{Aggregation, Groups, ShardRead};
use lockstep_shard::search::text;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::selection::Selection;
use super::session::{Session, expecting};
use crate::peers::Step;

impl Coordinator {
    pub async fn aggregate(self: &Arc<Self>, table: &str, request: AggregateRequest) -> Result<AggregateReply> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| run(attempt, &request)).await
    }
}

/// What to compute, the rows of the filter, and those of `text.statistics`.
fn plan(
    attempt: &Attempt,
    request: &AggregateRequest,
    now: i64,
) -> Result<(Aggregation, Selection, Option<Selection>)> {
    let scope = &mut attempt.scope(&request.params, now);
    let aggregation =
        Aggregation::new(scope, &request.group_by, &request.metrics)?.ordered(&request.order_by, request.limit)?;
    let selection = Selection::new(scope, request.filter.as_deref())?;
    Ok((aggregation, selection, Selection::of_statistics(scope, request.text.as_ref())?))
}

async fn run(attempt: Attempt, request: &AggregateRequest) -> Step<AggregateReply> {
    let (env, table) = (attempt.env().clone(), &attempt.table);
    let statistics_sql = request.text.iter().flat_map(|text| &text.statistics);
    let texts = request.filter.iter().chain(statistics_sql).chain(&request.group_by).chain(&request.metrics);
    let (aggregation, selection, statistics) =
        env.compute(Cost::Filter(texts.map(String::len).sum()), || plan(&attempt, request, attempt.now(None)))?;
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
    let cost = if aggregation.has_fixed_size() { Cost::Rows(1) } else { Cost::Unbounded };
    let rows = env.compute(cost, || {
        let mut groups = Groups::default();
        shares.into_iter().try_for_each(|share| groups.merge(share))?;
        aggregation.finish(groups)
    })?;
    Ok(AggregateReply { rows, snapshot: session.token() })
}
