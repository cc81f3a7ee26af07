//! Steps that go by key: sends each key to its shard, and puts the answers back in the keys' order.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use arrow_select::interleave::interleave_record_batch;
use lockstep_env::{Cost, Env};
use lockstep_model::{Column, ColumnType, Error, Highlight, Key, Result, ShardId, VERSION_COLUMN, limits};
use lockstep_shard::query::{HighlightSpec, Rows, ShardRead, ShardReply, row_bytes};

use super::session::{Session, expecting};
use crate::peers::Step;
use crate::replica::UNANNOUNCED_BYTES;

/// In place of [`UNANNOUNCED_BYTES`] for a few keys, which a replica looks up without changing threads.
const UNANNOUNCED_BYTES_OF_FEW: usize = 128 << 10;

/// The most that a shard gives for this many keys without first telling the size.
pub(super) fn unannounced_bytes(keys: usize) -> usize {
    if Cost::Keys(keys).is_heavy() { UNANNOUNCED_BYTES } else { UNANNOUNCED_BYTES_OF_FEW }
}

/// The keys of each shard, and for each key its shard's number here and its place there.
struct Scattered {
    shares: Vec<(ShardId, Vec<Key>)>,
    places: Vec<(usize, usize)>,
}

impl Scattered {
    fn new(env: &Env, keys: Vec<(ShardId, Key)>) -> Self {
        let (mut numbers, mut shares) = (BTreeMap::new(), Vec::<(ShardId, Vec<Key>)>::new());
        let places = env.compute(Cost::Rows(keys.len()), || {
            Vec::from_iter(keys.into_iter().map(|(shard, key)| {
                let number = *numbers.entry(shard).or_insert_with(|| {
                    shares.push((shard, Vec::new()));
                    shares.len() - 1
                });
                shares[number].1.push(key);
                (number, shares[number].1.len() - 1)
            }))
        });
        Self { shares, places }
    }
}

impl Session {
    /// The rows of `keys`, as one shard would give them if it held them all.
    pub async fn fetch(
        &mut self,
        keys: Vec<(ShardId, Key)>,
        columns: &[Column],
        highlight: Option<&HighlightSpec>,
    ) -> Step<Rows> {
        let Scattered { shares, places } = Scattered::new(self.attempt.env(), keys);
        let unannounced = UNANNOUNCED_BYTES / shares.len().max(1);
        let reads = shares.into_iter().map(|(shard, keys)| {
            let max_bytes = Some(unannounced.min(unannounced_bytes(keys.len())));
            let (columns, highlight) = (columns.iter().map(|column| column.id).collect(), highlight.cloned());
            (shard, Arc::new(ShardRead::Fetch { keys, columns, highlight, max_bytes }))
        });
        let reads = reads.collect();
        let mut replies = self.rows_of(reads).await?;
        if replies.len() == 1 {
            return Ok(replies.remove(0));
        }
        let mut taken = vec![0; replies.len()];
        let (mut found, mut picks) = (Vec::with_capacity(places.len()), Vec::with_capacity(places.len()));
        for (reply, place) in places {
            let present = replies[reply].found.get(place) == Some(&true);
            found.push(present);
            if present {
                picks.push((reply, taken[reply]));
                taken[reply] += 1;
            }
        }
        let highlights: Vec<BTreeMap<String, Highlight>> = picks
            .iter()
            .filter_map(|&(reply, row)| replies[reply].highlights.get_mut(row).map(std::mem::take))
            .collect();
        let batches: Vec<&RecordBatch> = replies.iter().map(|reply| &reply.rows).collect();
        Ok(Rows { found, rows: interleave(self.attempt.env(), row_schema(columns), &batches, &picks)?, highlights })
    }

    /// One answer for each of `keys`.
    pub async fn ask_by_key<T: Default>(
        &mut self,
        keys: Vec<(ShardId, Key)>,
        read: impl Fn(ShardId, Vec<Key>) -> Result<ShardRead>,
        expect: fn(ShardReply) -> Option<Vec<T>>,
    ) -> Step<Vec<T>> {
        let Scattered { shares, places } = Scattered::new(self.attempt.env(), keys);
        let reads = shares.into_iter().map(|(shard, keys)| Ok((shard, Arc::new(read(shard, keys)?))));
        let reads = reads.collect::<Result<_>>()?;
        let mut replies = self.ask(reads, expect).await?;
        let answers = places.into_iter().map(|(reply, place)| replies[reply].get_mut(place).map(std::mem::take));
        Ok(answers.collect::<Option<_>>().ok_or_else(|| Error::internal("a shard answered for too few keys"))?)
    }

    pub fn reserve_rows(&self, bytes: usize) -> Result<()> {
        check_reply_size(bytes)?;
        // The rows are copied once more, to be merged or sent.
        self.reserve(2 * bytes)
    }

    /// Asks again of the shards that only told their size, once the whole is known to fit.
    async fn rows_of(&mut self, reads: Vec<(ShardId, Arc<ShardRead>)>) -> Step<Vec<Rows>> {
        let first = self.ask(reads.clone(), Some).await?;
        let (mut again, mut bytes) = (Vec::new(), 0);
        for ((shard, mut read), reply) in reads.into_iter().zip(&first) {
            match *reply {
                ShardReply::RowBytes(size) => {
                    if let ShardRead::Fetch { max_bytes, .. } = Arc::make_mut(&mut read) {
                        *max_bytes = Some(size);
                    }
                    again.push((shard, read));
                    bytes += size;
                }
                ShardReply::Rows(ref given) => bytes += row_bytes(&given.rows),
                _ => {}
            }
        }
        self.reserve_rows(bytes)?;
        let mut second = self.ask(again, expecting!(Rows)).await?.into_iter();
        let rows =
            first.into_iter().map(|reply| if let ShardReply::Rows(rows) = reply { Some(rows) } else { second.next() });
        Ok(rows.collect::<Option<_>>().ok_or_else(|| Error::internal("a shard gave no rows"))?)
    }
}

/// The layout in which shards give rows: `columns`, then `_version`.
pub(super) fn row_schema(columns: &[Column]) -> SchemaRef {
    let fields = columns.iter().map(Column::field).chain([ColumnType::Int64.field(VERSION_COLUMN)]);
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// The rows at `picks`, each a batch and a row in it.
pub(super) fn interleave(
    env: &Env,
    schema: SchemaRef,
    batches: &[&RecordBatch],
    picks: &[(usize, usize)],
) -> Result<RecordBatch> {
    if picks.is_empty() {
        return Ok(RecordBatch::new_empty(schema));
    }
    Ok(env.compute(Cost::Rows(picks.len()), || interleave_record_batch(batches, picks))?)
}

pub(super) fn check_reply_size(bytes: usize) -> Result<()> {
    if bytes > limits::REPLY_BYTES {
        let mebibytes = limits::REPLY_BYTES >> 20;
        return Err(Error::too_large(format!("the reply would pass {mebibytes} MiB; ask for fewer rows or columns")));
    }
    Ok(())
}
