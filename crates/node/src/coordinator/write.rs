//! Proposes a write to its shards and gathers their results.
//!
//! Invariant: every attempt carries the same request id, so no retry applies twice; and a failure says
//! `not_applied` only if no attempt, by this node or by a client's earlier call, can have applied.

use std::collections::{BTreeMap, BTreeSet};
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
use super::divide::{Part, divide, recall_entry};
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
    /// Whether the request's name for the table was an alias, at the first attempt.
    came_by_alias: OnceLock<bool>,
    client_may_have_sent_it: bool,
    /// A request that the schema refuses now may have been taken before.
    schema_has_narrowed: AtomicBool,
    /// It may name shards that have since been split.
    written: Mutex<BTreeMap<ShardId, Written>>,
}

/// What one shard made of its share.
struct Written {
    position: Position,
    results: Vec<OpResult>,
    /// The digest of the share, if a descendant recalled it and so could not check it.
    unchecked_digest: Option<u64>,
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
            came_by_alias: OnceLock::new(),
            client_may_have_sent_it: request_id.is_some(),
            schema_has_narrowed: AtomicBool::new(false),
            written: Mutex::default(),
        };
        let aim = || {
            (progress.begun_on.get().map_or(TableRef::Name(table), |&id| TableRef::Id(id)), Consistency::Linearizable)
        };
        let (progress, build) = (&progress, &build);
        let write = |attempt: Attempt| async move {
            // Dropping an alias shuts out those who write through it, even in the middle of a request.
            if *progress.came_by_alias.get_or_init(|| attempt.table.name != table) {
                attempt.catalog.resolve(table)?;
            }
            progress.run(attempt, build).await
        };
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
        // A filter that no shard can match has changed nothing; every other op gets a shard's result.
        let nothing =
            |op: &Op| if matches!(op, Op::UpdateWhere { .. }) { OpResult::Updated(0) } else { OpResult::Deleted(0) };
        let mut results = Vec::from_iter(request.ops.iter().map(nothing));
        let has_expressions = request.ops.iter().any(Op::has_expressions);
        let cost = if has_expressions { Cost::Unbounded } else { Cost::Bytes(request.rows.get_array_memory_size()) };
        let done = BTreeSet::from_iter(self.written.lock().keys().copied());
        let share_of = |shard| attempt.table.shards.lineage(shard).find(|other| done.contains(other)).unwrap_or(shard);
        let has_grown = attempt.table.shards.has_grown();
        let (request_id, all_or_nothing) = (request.request_id.clone().filter(|_| has_grown), request.all_or_nothing);
        let copy_limit = attempt.coordinator.memory.copied_rows;
        let parts = attempt
            .env()
            .compute(cost, || divide(&attempt.table, request, self.own_id, self.now, copy_limit, &share_of));
        // These two refusals depend on how many shards the ops span.
        if let (Err(error), Some(id)) = (&parts, request_id)
            && done.is_empty()
            && (all_or_nothing || error.code == Code::TooLarge)
        {
            self.recall_from_ancestors(&attempt, &id).await?;
        }
        let mut parts = parts?;
        self.check_inherited(&parts)?;
        // Validation is progress, and uses up none of the time that the shards have.
        attempt.deadline += attempt.coordinator.env.elapsed(started);
        let attempt = &attempt;

        let pending = parts.iter_mut().filter(|part| !done.contains(&part.shard));
        let proposals: Vec<_> =
            pending.map(|part| self.propose(attempt, part.shard, std::mem::take(&mut part.entry), growth)).collect();
        // Every proposal is awaited, so that none is still in flight when the outcome is judged.
        let failures = join_all(proposals).await.into_iter().filter_map(Result::err);
        if let Some(failure) = failures.min_by_key(|failure| !matches!(failure, Failure::Final(_))) {
            return Err(failure);
        }

        let written = self.written.lock();
        for Part { shard, op_numbers, .. } in &parts {
            let shard_results = written.get(shard).map_or(&[][..], |written| &written.results);
            for (&number, &result) in op_numbers.iter().zip(shard_results) {
                results[number] = match (results[number], result) {
                    (OpResult::Deleted(elsewhere), OpResult::Deleted(here)) => OpResult::Deleted(elsewhere + here),
                    (OpResult::Updated(elsewhere), OpResult::Updated(here)) => OpResult::Updated(elsewhere + here),
                    _ => result,
                };
            }
        }
        let positions = written.iter().map(|(&shard, written)| (shard, written.position)).collect();
        Ok(WriteReply { results, after: attempt.issuer().token(&positions) })
    }

    /// Succeeds if no shard had the request before a split. If one had, the next attempt finds it among `written`.
    async fn recall_from_ancestors(&self, attempt: &Attempt, request_id: &str) -> Step<()> {
        let (Attempt { coordinator, table, deadline, .. }, entry) = (attempt, recall_entry(request_id)?);
        let ask = |shard| coordinator.router.propose(table.id, shard, entry.clone(), Growth::Frees, *deadline);
        for answer in join_all(Vec::from_iter(table.shard_ids().map(ask))).await {
            match answer.map_err(Failure::Passing)? {
                Applied::Inherited { ancestor, digest, first } => {
                    if let Applied::Written { position, results } = *first {
                        self.note_written(
                            table.id,
                            ancestor,
                            Written { position, results, unchecked_digest: Some(digest) },
                        );
                    }
                }
                Applied::Split => return Err(Failure::unavailable("a shard is being split")),
                _ => {}
            }
        }
        if self.written.lock().is_empty() { Ok(()) } else { Err(Failure::unavailable("the table has been split")) }
    }

    fn check_inherited(&self, parts: &[Part]) -> Result<()> {
        let written = self.written.lock();
        let recalled = |part: &Part| written.get(&part.shard)?.unchecked_digest;
        match parts.iter().all(|part| recalled(part).is_none_or(|digest| digest == part.digest)) {
            true => Ok(()),
            false => Err(id_reused()),
        }
    }

    fn note_written(&self, table: TableId, shard: ShardId, written: Written) {
        self.begun_on.get_or_init(|| table);
        self.written.lock().insert(shard, written);
    }

    async fn propose(&self, attempt: &Attempt, shard: ShardId, entry: Vec<u8>, growth: Growth) -> Step<()> {
        let Attempt { coordinator, table, deadline, .. } = attempt;
        let being_split = || Failure::unavailable(format!("shard {shard} is being split"));
        let applied = coordinator.router.propose(table.id, shard, entry, growth, *deadline).await.map_err(|error| {
            if error.outcome != Some(Outcome::NotApplied) {
                self.begun_on.get_or_init(|| table.id);
            }
            if coordinator.router.is_split(table.id, shard) { being_split() } else { error.into() }
        });
        match applied? {
            Applied::Written { position, results } => {
                self.note_written(table.id, shard, Written { position, results, unchecked_digest: None });
                Ok(())
            }
            Applied::Split => Err(being_split()),
            Applied::Inherited { ancestor, digest, first } => match *first {
                Applied::Written { position, results } => {
                    self.note_written(
                        table.id,
                        ancestor,
                        Written { position, results, unchecked_digest: Some(digest) },
                    );
                    // The next attempt divides the ops as they were divided then.
                    Err(being_split())
                }
                Applied::Refused(error) => Err(error.into()),
                other => Err(Error::internal(format!("shard {shard} recalls a write as {other:?}")).into()),
            },
            Applied::OtherSchema(version) => {
                if version < table.version {
                    // Its own result does not matter: the next attempt shows whether the schema arrived.
                    let _ = attempt.env().timeout_at(*deadline, coordinator.router.publish_schema(table.id)).await;
                }
                Err(Failure::unavailable("the table's schema is changing"))
            }
            Applied::Dropped => Err(Failure::unavailable("the table is being dropped")),
            Applied::IdReused => Err(id_reused().into()),
            Applied::Refused(error) => Err(error.into()),
            Applied::Done(_) | Applied::Each(_) => {
                Err(Error::internal(format!("shard {shard} took a write for another command")).into())
            }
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

fn id_reused() -> Error {
    Error::invalid_argument("this request_id was already used with other ops")
}
