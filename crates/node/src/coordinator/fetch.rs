//! Steps that go by key: sends each key to its shard, and puts the answers back in the keys' order.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use arrow_select::interleave::interleave_record_batch;
use lockstep_env::{Cost, Env};
use lockstep_model::{Column, ColumnType, Error, Highlight, Key, Result, ShardId, VERSION_COLUMN, limits};
use lockstep_shard::query::{HighlightSpec, Rows, ShardRead, ShardReply};

use super::session::{Session, expecting};
use crate::peers::Step;

/// The replies of the shards that were asked, and for each key its shard's reply and its place there.
struct Scattered<T> {
    replies: Vec<T>,
    places: Vec<(usize, usize)>,
}

impl Session {
    /// The rows of `keys`, as one shard would give them if it held them all.
    pub async fn fetch(
        &mut self,
        keys: Vec<(ShardId, Key)>,
        columns: &[Column],
        highlight: Option<&HighlightSpec>,
    ) -> Step<Rows> {
        let read = |_, keys| {
            let columns = columns.iter().map(|column| column.id).collect();
            Ok(ShardRead::Fetch { keys, columns, highlight: highlight.cloned() })
        };
        let Scattered { mut replies, places } = self.scatter(keys, read, expecting!(Rows)).await?;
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
        check_reply_size(&batches, 0)?;
        Ok(Rows { found, rows: interleave(self.attempt.env(), row_schema(columns), &batches, &picks)?, highlights })
    }

    /// One answer for each of `keys`.
    pub async fn ask_by_key<T: Default>(
        &mut self,
        keys: Vec<(ShardId, Key)>,
        read: impl Fn(ShardId, Vec<Key>) -> Result<ShardRead>,
        expect: fn(ShardReply) -> Option<Vec<T>>,
    ) -> Step<Vec<T>> {
        let Scattered { mut replies, places } = self.scatter(keys, read, expect).await?;
        let answers = places.into_iter().map(|(reply, place)| replies[reply].get_mut(place).map(std::mem::take));
        Ok(answers.collect::<Option<_>>().ok_or_else(|| Error::internal("a shard answered for too few keys"))?)
    }

    async fn scatter<T>(
        &mut self,
        keys: Vec<(ShardId, Key)>,
        read: impl Fn(ShardId, Vec<Key>) -> Result<ShardRead>,
        expect: fn(ShardReply) -> Option<T>,
    ) -> Step<Scattered<T>> {
        let mut numbers = BTreeMap::new();
        let mut groups: Vec<(ShardId, Vec<Key>)> = Vec::new();
        let places = keys.into_iter().map(|(shard, key)| {
            let group = *numbers.entry(shard).or_insert_with(|| {
                groups.push((shard, Vec::new()));
                groups.len() - 1
            });
            groups[group].1.push(key);
            (group, groups[group].1.len() - 1)
        });
        let places = places.collect();
        let reads = groups.into_iter().map(|(shard, keys)| Ok((shard, Arc::new(read(shard, keys)?))));
        let reads = reads.collect::<Result<_>>()?;
        Ok(Scattered { replies: self.ask(reads, expect).await?, places })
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

pub(super) fn check_reply_size(batches: &[&RecordBatch], other_bytes: usize) -> Result<()> {
    // Arrays decoded from one message each report the whole message, so this is only an upper bound.
    if batches.iter().map(|batch| batch.get_array_memory_size()).sum::<usize>() + other_bytes <= limits::REPLY_BYTES {
        return Ok(());
    }
    let mut bytes = other_bytes;
    for array in batches.iter().flat_map(|batch| batch.columns()) {
        bytes += array.to_data().get_slice_memory_size()?;
    }
    if bytes > limits::REPLY_BYTES {
        let mebibytes = limits::REPLY_BYTES >> 20;
        return Err(Error::too_large(format!("the reply would pass {mebibytes} MiB; ask for fewer rows or columns")));
    }
    Ok(())
}
