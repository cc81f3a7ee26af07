//! Gives each vector index a codebook, and a new one once enough of its rows have changed.
//!
//! The catalog's leader samples the table, trains, records the next epoch in the catalog, stages the
//! codebook in each shard's log, waits for the live replicas to encode, and switches it on.
//!
//! Invariant: the next step follows from the catalog and the shards' replicated state alone. So any
//! node can tell that an index is `building`, and a new leader carries on where a crashed one stopped.

mod questions;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use lockstep_catalog::{Change, TableRecord};
use lockstep_env::{Env, Instant, Priority};
use lockstep_model::{CodebookInfo, Command, Error, Index, IndexId, IndexKind, Metric, Result, ShardId, TableId};

use self::questions::Subject;
use self::step::{IndexCounts, TrainingStep, next_step};
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::Replicas;
use crate::routing::Router;

const IDLE_POLL: Duration = Duration::from_secs(1);
const BUSY_POLL: Duration = Duration::from_millis(200);
/// Training waits for writes to pause, so that a bulk load is trained on once, but no longer than this.
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(20);
/// Under writes that never pause, a training is followed by a rest of this many times its length.
const REST_FACTOR: u32 = 20;
/// A replica that has not encoded its rows by now does so at its first search.
const LONGEST_WAIT_FOR_CODES: Duration = Duration::from_secs(600);

pub struct Trainer {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
    pub router: Arc<Router>,
}

impl Trainer {
    /// Whether `index` awaits a codebook, or may: a shard that does not answer counts as waiting.
    pub async fn is_due(&self, record: &TableRecord, index: &Index) -> bool {
        let Some(job) = Job::new(self, record, index) else { return false };
        !job.survey(true).await.is_ok_and(|surveys| next_step(job.recorded, &surveys) == TrainingStep::Rest)
    }

    pub async fn serve_peer(&self, request: Bytes) -> Bytes {
        questions::serve(&self.env, &self.replicas, &request).await
    }

    pub async fn run(self: Arc<Self>) {
        let mut pacing = BTreeMap::<(TableId, IndexId), Pacing>::new();
        loop {
            let catalog = self.metadata.catalog();
            let mut earlier = std::mem::take(&mut pacing);
            for record in catalog.live_tables().filter(|_| self.metadata.led_group().is_some()) {
                for job in record.table.indexes.iter().filter_map(|index| Job::new(&self, record, index)) {
                    let id = (record.table.id, job.index.id);
                    let mut waits = earlier.remove(&id).unwrap_or_default();
                    if let Err(error) = job.advance(&mut waits).await {
                        tracing::debug!(table = record.table.name, index = job.index.name, %error, "a codebook must wait");
                    }
                    pacing.insert(id, waits);
                }
            }
            let is_busy = pacing.values().any(|waits| waits.pending_since.is_some());
            self.env.sleep(if is_busy { BUSY_POLL } else { IDLE_POLL }).await;
        }
    }

    /// Training keeps several cores busy, so it runs on threads of a lower priority than requests have.
    async fn behind_requests<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let thread = self.env.spawn_thread("lockstep-train", Priority::Background, async { work() });
        let thread = thread.map_err(|error| Error::internal(format!("cannot start a thread: {error}")))?;
        thread.join().await.ok_or_else(|| Error::internal("the training thread failed"))?
    }
}

/// Decides when a step is taken, never which. Losing it costs only time.
#[derive(Default)]
struct Pacing {
    pending_since: Option<Instant>,
    /// At the last look.
    rows_written: u64,
    last_training: Duration,
}

/// One vector index, as the catalog had it a moment ago.
struct Job<'a> {
    trainer: &'a Trainer,
    record: &'a TableRecord,
    index: &'a Index,
    metric: Metric,
    dimensions: usize,
    recorded: Option<&'a CodebookInfo>,
}

impl<'a> Job<'a> {
    fn new(trainer: &'a Trainer, record: &'a TableRecord, index: &'a Index) -> Option<Self> {
        let IndexKind::Vector { metric, codebook } = &index.kind else { return None };
        let dimensions = record.table.column_by_id(index.target.column)?.ty.dimensions()? as usize;
        Some(Self { trainer, record, index, metric: *metric, dimensions, recorded: codebook.as_ref() })
    }

    async fn advance(&self, pacing: &mut Pacing) -> Result<()> {
        let env = &self.trainer.env;
        // The first look asks no leader, so that idle groups stay idle.
        if next_step(self.recorded, &self.survey(false).await?) == TrainingStep::Rest {
            pacing.pending_since = None;
            return Ok(());
        }
        let waited = env.elapsed(*pacing.pending_since.get_or_insert_with(|| env.now()));
        let surveys = self.survey(true).await?;
        let rows_written = surveys.iter().map(|survey| survey.rows_written).sum();
        let is_quiet = std::mem::replace(&mut pacing.rows_written, rows_written) == rows_written;
        match next_step(self.recorded, &surveys) {
            TrainingStep::Train { epoch }
                if is_quiet || waited >= LONGEST_WAIT_FOR_QUIET.max(pacing.last_training * REST_FACTOR) =>
            {
                let started = env.now();
                let outcome = self.train(epoch, rows_written).await;
                (pacing.pending_since, pacing.last_training) = (Some(env.now()), env.elapsed(started));
                outcome
            }
            TrainingStep::Activate(staged) => {
                for (shard, epoch) in staged {
                    if waited >= LONGEST_WAIT_FOR_CODES || self.is_encoded(shard, epoch).await {
                        self.propose(shard, Command::ActivateCodebook { index: self.index.id, epoch }).await?;
                    }
                }
                Ok(())
            }
            TrainingStep::Train { .. } | TrainingStep::Rest => Ok(()),
        }
    }

    async fn train(&self, epoch: u64, rows_written: u64) -> Result<()> {
        let (env, started) = (&self.trainer.env, self.trainer.env.now());
        let counts = try_join_all(self.subjects().map(|subject| subject.count_vectors())).await?;
        let trained_rows: u64 = counts.iter().sum();
        let (metric, dimensions, sample) = (self.metric, self.dimensions, self.sample(&counts).await?);
        let codebook = self
            .trainer
            .behind_requests(move || lockstep_vector::train(metric, dimensions, sample, trained_rows))
            .await?;

        let (table, index) = (self.record.table.id, self.index.id);
        let info = CodebookInfo { epoch, cells: codebook.cell_count() as u32, trained_rows, rows_written };
        let catalog =
            self.trainer.metadata.commit(Change::RecordCodebook { table, index, codebook: info.clone() }).await?;
        let now = catalog.live_table(table).and_then(|record| record.table.index_by_id(index));
        if !now.is_some_and(|now| now.kind == IndexKind::Vector { metric, codebook: Some(info) }) {
            return Err(Error::unavailable("the index was dropped, or another node trained it first"));
        }
        let bytes = Bytes::from(codebook.to_bytes());
        for shard in self.record.table.shard_ids() {
            self.propose(shard, Command::StageCodebook { index, epoch, codebook: bytes.clone() }).await?;
        }
        let seconds = env.elapsed(started).as_secs_f64();
        metrics::histogram!("lockstep_codebook_training_seconds").record(seconds);
        tracing::info!(
            table = self.record.table.name,
            index = self.index.name,
            epoch,
            trained_rows,
            seconds,
            "trained a codebook"
        );
        Ok(())
    }

    /// A uniform sample of a table whose shards have these numbers of vectors.
    async fn sample(&self, counts: &[u64]) -> Result<Vec<f32>> {
        let wanted = lockstep_vector::sample_rows(self.dimensions);
        let share = (wanted as f64 / counts.iter().sum::<u64>() as f64).min(1.0);
        let mut sample = Vec::new();
        for (subject, &count) in self.subjects().zip(counts) {
            let expected = (count as f64 * share) as usize * self.dimensions;
            // Chance may give a few more than were asked for, and a burst of writes many more.
            let room = (wanted + wanted / 8) * self.dimensions - sample.len();
            subject.sample_into(&mut sample, share, expected, room).await?;
        }
        Ok(sample)
    }

    async fn survey(&self, linearizable: bool) -> Result<Vec<IndexCounts>> {
        try_join_all(self.subjects().map(|subject| subject.survey(linearizable))).await
    }

    /// Replicas that do not answer are not waited for.
    async fn is_encoded(&self, shard: ShardId, epoch: u64) -> bool {
        let replicas = self.record.placement(shard).nodes.iter();
        let answers = join_all(replicas.map(|&node| self.subject(shard).is_encoded_on(node, epoch))).await;
        answers.into_iter().all(|answer| answer.unwrap_or(true))
    }

    async fn propose(&self, shard: ShardId, command: Command) -> Result<()> {
        self.trainer.router.propose_command(self.record.table.id, shard, &command).await.map(drop)
    }

    fn subject(&self, shard: ShardId) -> Subject<'_> {
        Subject { env: &self.trainer.env, peers: &self.trainer.peers, record: self.record, shard, index: self.index.id }
    }

    fn subjects(&self) -> impl Iterator<Item = Subject<'_>> {
        self.record.table.shard_ids().map(|shard| self.subject(shard))
    }
}
