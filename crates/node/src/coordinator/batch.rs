//! Answers several queries from one snapshot. They share a session, so each shard's first answer fixes its position.

use std::sync::Arc;

use lockstep_model::{Error, QueryBatch, QueryReply, ReadOptions, Result, limits};
use lockstep_shard::query::row_bytes;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::fetch::check_reply_size;
use super::plan::Plan;
use super::query::answer;
use super::session::Session;
use crate::peers::{Failure, Step};

impl Coordinator {
    pub async fn queries(self: &Arc<Self>, table: &str, batch: QueryBatch) -> Result<Vec<QueryReply>> {
        let options = shared_options(&batch)?;
        self.attempt(|| (TableRef::Name(table), options.consistency), |attempt| run(attempt, &batch, options)).await
    }
}

fn shared_options(batch: &QueryBatch) -> Result<&ReadOptions> {
    if batch.queries.len() > limits::BATCH_QUERIES {
        let (count, most) = (batch.queries.len(), limits::BATCH_QUERIES);
        return Err(Error::invalid_argument(format!("there are {count} queries, and the most is {most}")));
    }
    let (mut shared, unstated) = (&batch.options, ReadOptions::default());
    for (number, query) in batch.queries.iter().enumerate() {
        let refuse = |cause| Err(in_query(number, Error::invalid_argument(cause)));
        if query.cursor.is_some() {
            return refuse("a cursor has a snapshot of its own; send its query by itself");
        } else if *shared == unstated {
            shared = &query.options;
        } else if query.options != unstated && query.options != *shared {
            return refuse(
                "the queries read together; state consistency, after, snapshot and replica once, beside them",
            );
        }
    }
    Ok(shared)
}

async fn run(attempt: Attempt, batch: &QueryBatch, options: &ReadOptions) -> Step<Vec<QueryReply>> {
    let now = attempt.now(None);
    let mut session = Session::open(attempt.clone(), options).await?;
    let (mut replies, mut bytes) = (Vec::<QueryReply>::new(), 0);
    for (number, query) in batch.queries.iter().enumerate() {
        // Planned in its turn, since a plan can be far larger than its request.
        let plan = Plan::new(&attempt, query, now).map_err(|error| in_query(number, error))?;
        let reply = answer(&mut session, &plan, query).await.map_err(|failure| match failure {
            Failure::Final(error) => Failure::Final(in_query(number, error)),
            passing => passing,
        })?;
        bytes += row_bytes(&reply.rows) + bytes_beside_rows(&reply);
        replies.push(reply);
        check_reply_size(bytes)?;
        session.reserve_only(bytes)?;
    }
    // A later query may have read shards that an earlier one did not.
    replies.iter_mut().for_each(|reply| reply.snapshot = session.token());
    Ok(replies)
}

fn bytes_beside_rows(reply: &QueryReply) -> usize {
    let values = reply.facets.iter().flat_map(|facet| &facet.counts).map(|(value, _)| value.bytes());
    let snippets = reply.highlights.iter().flatten().flat_map(|row| row.values()).map(|highlight| highlight.text.len());
    values.chain(snippets).sum()
}

fn in_query(number: usize, error: Error) -> Error {
    error.at(format_args!("query {number}"))
}
