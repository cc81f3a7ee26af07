//! Aggregates: shards give exact partial groups, so the order in which they are merged cannot show.

use std::sync::Arc;

use lockstep_env::Cost;
use lockstep_model::{AggregateReply, AggregateRequest, Result};
use lockstep_shard::query::{Aggregation, Groups, Scope, ShardRead};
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

async fn run(attempt: Attempt, request: &AggregateRequest) -> Step<AggregateReply> {
    let (env, table) = (attempt.env().clone(), &attempt.table);
    let texts = request.filter.iter().chain(&request.group_by).chain(&request.metrics);
    let (aggregation, Selection { filter, shards, .. }) =
        env.compute(Cost::Filter(texts.map(String::len).sum()), || {
            let scope = &mut Scope::new(table, &request.params, attempt.now(None));
            let aggregation = Aggregation::new(scope, &request.group_by, &request.metrics)?;
            Result::<_>::Ok((
                aggregation.ordered(&request.order_by, request.limit)?,
                Selection::new(scope, request.filter.as_deref())?,
            ))
        })?;
    if let Some(query) = &request.text {
        text::check(table, query)?;
    }
    let mut session = Session::open(attempt, &request.options).await?;
    let read = ShardRead::Aggregate { filter, text: request.text.clone(), aggregation: aggregation.clone() };
    let shares = session.ask_all(&shards, read, expecting!(Groups)).await?;
    let cost = if aggregation.has_fixed_size() { Cost::Rows(1) } else { Cost::Unbounded };
    let rows = env.compute(cost, || {
        let mut groups = Groups::default();
        shares.into_iter().try_for_each(|share| groups.merge(share))?;
        aggregation.finish(groups)
    })?;
    Ok(AggregateReply { rows, snapshot: session.token() })
}
