//! Proposes a write to its shards and gathers their results.
//!
//! Invariant: every attempt carries the same request id, so no retry applies twice; and a failure says
//! `not_applied` only if no attempt, by this node or by a client's earlier call, can have applied.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use lockstep_env::Cost;
use lockstep_model::{
    Applied, Code, Consistency, Error, Op, OpResult, Outcome, Position, RequestId, Result, ShardId, Table, TableId,
    WriteReply, WriteRequest,
};
use parking_lot::Mutex;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::split::{Part, split};
use crate::peers::{Failure, Step};
use crate::replica::SchemaPublisher;
use crate::routing::Growth;

/// What the attempts of one write have achieved so far.
struct WriteProgress {
    own_id: RequestId,
    /// What `now()` stands for, in every shard and every attempt.
    now: i64,
    /// Set once a shard may have applied its part. The rest must then go to the same table, even if an alias moves.
    begun_on: OnceLock<TableId>,
    client_may_have_sent_it: bool,
    /// A request that the schema refuses now may have been taken before.
    schema_has_narrowed: AtomicBool,
    written: Mutex<BTreeMap<ShardId, (Position, Vec<OpResult>)>>,
}

impl Coordinator {
    /// `build` makes the request under a schema, and is called again if that schema was out of date.
    pub async fn write(
        self: &Arc<Self>,
        table: &str,
        request_id: Option<&str>,
        build: impl Fn(&Table) -> Result<WriteRequest> + Send + Sync,
    ) -> Result<WriteReply> {
        let progress = WriteProgress {
            own_id: RequestId(self.env.random()),
            now: self.env.wall_clock(),
            begun_on: OnceLock::new(),
            client_may_have_sent_it: request_id.is_some(),
            schema_has_narrowed: AtomicBool::new(false),
            written: Mutex::default(),
        };
        let aim = || {
            (progress.begun_on.get().map_or(TableRef::Name(table), |&id| TableRef::Id(id)), Consistency::Linearizable)
        };
        let (progress, build) = (&progress, &build);
        let write = |attempt: Attempt| async move { progress.run(attempt, build).await };
        self.attempt(aim, write).await.map_err(|error| {
            let outcome = progress.outcome(&error);
            error.with_outcome(outcome)
        })
    }
}

impl WriteProgress {
    async fn run(
        &self,
        mut attempt: Attempt,
        build: &(dyn Fn(&Table) -> Result<WriteRequest> + Send + Sync),
    ) -> Step<WriteReply> {
        self.schema_has_narrowed.store(attempt.table.has_lost_a_column(), Ordering::Relaxed);
        let started = attempt.env().now();
        let request = build(&attempt.table)?;
        let only_deletes = request.ops.iter().all(|op| matches!(op, Op::Delete { .. } | Op::DeleteWhere { .. }));
        let growth = if only_deletes { Growth::Frees } else { Growth::Adds };
        // A delete_where that no shard can match has deleted nothing; every other op gets a shard's result.
        let mut results = vec![OpResult::Deleted(0); request.ops.len()];
        let has_filters = request.ops.iter().any(|op| !op.takes_row());
        let cost = if has_filters { Cost::Unbounded } else { Cost::Bytes(request.rows.get_array_memory_size()) };
        let mut parts = attempt.env().compute(cost, || split(&attempt.table, request, self.own_id, self.now))?;
        // Validation is progress, and uses up none of the time that the shards have.
        attempt.deadline += attempt.coordinator.env.elapsed(started);
        let attempt = &attempt;

        let pending = parts.iter_mut().filter(|part| !self.written.lock().contains_key(&part.shard));
        let proposals: Vec<_> =
            pending.map(|part| self.propose(attempt, part.shard, std::mem::take(&mut part.entry), growth)).collect();
        // Every proposal is awaited, so that none is still in flight when the outcome is judged.
        let failures = join_all(proposals).await.into_iter().filter_map(Result::err);
        if let Some(failure) = failures.min_by_key(|failure| !matches!(failure, Failure::Final(_))) {
            return Err(failure);
        }

        let written = self.written.lock();
        for Part { shard, op_numbers, .. } in &parts {
            let shard_results = written.get(shard).map_or(&[][..], |(_, results)| results);
            for (&number, &result) in op_numbers.iter().zip(shard_results) {
                results[number] = match (results[number], result) {
                    (OpResult::Deleted(elsewhere), OpResult::Deleted(here)) => OpResult::Deleted(elsewhere + here),
                    _ => result,
                };
            }
        }
        let positions = written.iter().map(|(&shard, &(position, _))| (shard, position)).collect();
        Ok(WriteReply { results, after: attempt.issuer().token(&positions) })
    }

    async fn propose(&self, attempt: &Attempt, shard: ShardId, entry: Vec<u8>, growth: Growth) -> Step<()> {
        let Attempt { coordinator, table, deadline, .. } = attempt;
        let applied =
            coordinator.router.propose(table.id, shard, entry, growth, *deadline).await.inspect_err(|error| {
                if error.outcome != Some(Outcome::NotApplied) {
                    self.begun_on.get_or_init(|| table.id);
                }
            });
        match applied? {
            Applied::Written { position, results } => {
                self.begun_on.get_or_init(|| table.id);
                self.written.lock().insert(shard, (position, results));
                Ok(())
            }
            Applied::OtherSchema(version) => {
                if version < table.version {
                    // Its own result does not matter: the next attempt shows whether the schema arrived.
                    let _ = attempt.env().timeout_at(*deadline, coordinator.router.publish_schema(table.id)).await;
                }
                Err(Failure::unavailable("the table's schema is changing"))
            }
            Applied::Dropped => Err(Failure::unavailable("the table is being dropped")),
            Applied::IdReused => Err(Error::invalid_argument("this request_id was already used with other ops").into()),
            Applied::Refused(error) => Err(error.into()),
            Applied::Done(_) => Err(Error::internal(format!("shard {shard} took a write for another command")).into()),
        }
    }

    fn outcome(&self, error: &Error) -> Outcome {
        let refused_every_time = match error.code {
            Code::InvalidArgument => !self.schema_has_narrowed.load(Ordering::Relaxed),
            code => matches!(code, Code::TooLarge | Code::NotFound),
        };
        let sent_before = self.client_may_have_sent_it && !refused_every_time;
        if self.begun_on.get().is_some() || sent_before { Outcome::Unknown } else { Outcome::NotApplied }
    }
}
