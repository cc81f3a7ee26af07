//! The questions that training puts to replicas, on this node or another, and their answers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lockstep_catalog::TableRecord;
use lockstep_env::Env;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, IndexId, NodeId, Result, ShardId, TableId, codec};
use lockstep_shard::search::vector::{count_vectors, is_encoded, sample_vectors};
use lockstep_shard::{ReadError, View};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::step::{FEWEST_VECTORS, IndexCounts};
use crate::env::blocking;
use crate::peers::{Peers, method};
use crate::replica::Replicas;

/// A sample travels in pieces of about this size, so that no one message is large.
const SAMPLE_PIECE_BYTES: usize = 8 << 20;
/// For a question that reads no rows.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
/// For one that reads a whole shard.
const LONG_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Request {
    table: TableId,
    shard: ShardId,
    index: IndexId,
    linearizable: bool,
    question: Question,
}

#[derive(Clone, Serialize, Deserialize)]
enum Question {
    /// Gives [`IndexCounts`].
    Survey,
    /// Gives a `u64`.
    CountVectors,
    /// Gives `Bytes` of little-endian floats.
    Sample { share: Range<f64>, max_bytes: usize },
    /// Gives a `bool`.
    IsEncoded { epoch: u64 },
}

/// One index in one shard.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub env: &'a Env,
    pub peers: &'a Peers,
    pub record: &'a TableRecord,
    pub shard: ShardId,
    pub index: IndexId,
}

impl Subject<'_> {
    pub async fn survey(self, linearizable: bool) -> Result<IndexCounts> {
        self.ask_any(Question::Survey, linearizable).await
    }

    pub async fn count_vectors(self) -> Result<u64> {
        self.ask_any(Question::CountVectors, true).await
    }

    pub async fn is_encoded_on(self, replica: NodeId, epoch: u64) -> Result<bool> {
        self.ask(replica, Question::IsEncoded { epoch }, true).await
    }

    /// Appends this `share` of the shard's vectors: about `expected` values, and no more than `room`.
    pub async fn sample_into(self, sample: &mut Vec<f32>, share: f64, expected: usize, room: usize) -> Result<()> {
        let (pieces, end) = ((expected * size_of::<f32>()).div_ceil(SAMPLE_PIECE_BYTES).max(1), sample.len() + room);
        let bound = |piece: usize| share * piece as f64 / pieces as f64;
        for piece in 0..pieces {
            let max_bytes = ((end - sample.len()) * size_of::<f32>()).min(2 * SAMPLE_PIECE_BYTES);
            let bytes: Bytes =
                self.ask_any(Question::Sample { share: bound(piece)..bound(piece + 1), max_bytes }, true).await?;
            sample.extend(bytes.as_chunks().0.iter().take(end - sample.len()).copied().map(f32::from_le_bytes));
        }
        Ok(())
    }

    /// Asks the shard's replicas in turn, this node's first, until one answers.
    async fn ask_any<T: DeserializeOwned>(self, question: Question, linearizable: bool) -> Result<T> {
        let mut replicas = self.record.placement(self.shard).nodes.clone();
        replicas.sort_by_key(|&replica| replica != self.peers.own_id());
        let mut answer = Err(Error::unavailable("the shard has no replica"));
        for replica in replicas {
            answer = self.ask(replica, question.clone(), linearizable).await;
            if answer.is_ok() {
                break;
            }
        }
        answer
    }

    async fn ask<T: DeserializeOwned>(self, replica: NodeId, question: Question, linearizable: bool) -> Result<T> {
        let patience = match question {
            Question::Survey | Question::IsEncoded { .. } => BRIEF_PATIENCE,
            Question::CountVectors | Question::Sample { .. } => LONG_PATIENCE,
        };
        let request =
            Request { table: self.record.table.id, shard: self.shard, index: self.index, linearizable, question };
        let reply = self
            .env
            .timeout(patience, self.peers.call(replica, method::TRAINING, codec::encode(&request).into()))
            .await;
        let reply = reply.map_err(|_| Error::unavailable("a replica did not answer in time"))?;
        let reply = reply.map_err(|error| Error::unavailable(error.to_string()))?;
        codec::decode::<Result<T>>(&reply)?
    }
}

pub(super) async fn serve(env: &Env, replicas: &Replicas, request: &[u8]) -> Bytes {
    try_serve(env, replicas, request).await.unwrap_or_else(|error| codec::encode(&Err::<(), Error>(error))).into()
}

async fn try_serve(env: &Env, replicas: &Replicas, request: &[u8]) -> Result<Vec<u8>> {
    let Request { table, shard, index, linearizable, question } = codec::decode(request)?;
    let replica = replicas.get(table, shard).ok_or_else(|| Error::unavailable("the replica is not running"))?;
    if linearizable {
        let barrier = env.timeout(PATIENCE, replica.read_barrier()).await;
        barrier.map_err(|_| Error::unavailable("the replica has no leader with a majority, or is behind"))??;
    }
    let view = replica.shard().view();
    let answer = blocking(env, move || Ok(answer(&view, index, question))).await?;
    if let Err(ReadError::Corrupt(damage)) = &answer {
        replica.report_damage(damage);
    }
    Ok(answer?)
}

/// Gives an encoded `Ok`.
fn answer(view: &Arc<View>, index: IndexId, question: Question) -> Result<Vec<u8>, ReadError> {
    fn ok(answer: impl Serialize) -> Vec<u8> {
        codec::encode(&Ok::<_, Error>(answer))
    }
    let reader = view.latest()?;
    Ok(match question {
        Question::Survey => ok(IndexCounts {
            rows: reader.rows(),
            vectors: count_vectors(&reader, index, FEWEST_VECTORS)?,
            rows_written: view.rows_written(),
            active: view.active_codebook(index).map(|codebook| codebook.epoch),
            staged: view.staged_codebook(index).map(|codebook| codebook.epoch),
        }),
        Question::CountVectors => ok(count_vectors(&reader, index, u64::MAX)?),
        Question::Sample { share, max_bytes } => {
            let sample = sample_vectors(&reader, index, share, max_bytes)?;
            ok(Bytes::from(sample.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>()))
        }
        Question::IsEncoded { epoch } => ok(is_encoded(view, index, epoch)),
    })
}
