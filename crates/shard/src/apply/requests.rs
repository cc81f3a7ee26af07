//! The outcomes of recent requests, so that a repeat is applied once.
//!
//! Invariant: a request is recalled exactly while the shard's clock is within ten minutes of it, wherever its
//! record lies. Only records since the last flush are on the heap. Each flush moves them to a *bucket*, a mapped
//! file with a Bloom filter in front, which is removed whole once its newest record has expired.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use lockstep_model::{Applied, Blob, Corrupt, Error, OpResult, Position, RequestId, ShardTime, codec};
use xxhash_rust::xxh3::xxh3_64;

use crate::source::keys::{partition_point, word};
use crate::state::{REQUEST_MEMORY_MILLIS, State};

/// What a record costs on the heap, beside its outcome.
const HEAP_BYTES: usize = 128;
/// A new bucket takes in the small ones before it, up to this many records.
const BUCKET_RECORDS: usize = 1 << 18;

#[derive(Clone)]
pub struct Record {
    digest: u64,
    position: Position,
    time: ShardTime,
    /// A [`Packed`] in the codec.
    outcome: Box<[u8]>,
}

/// The results as (kind, number) pairs, or a refusal. The number is a count of repeats, or of deleted or updated rows.
type Packed = (Vec<(u8, u64)>, Option<Error>);
pub type Records = HashMap<RequestId, Record>;

#[derive(Default)]
pub struct Requests {
    open: Records,
    open_bytes: usize,
    /// Handed to a flush that has not succeeded yet.
    frozen: Vec<Arc<Records>>,
    frozen_bytes: usize,
    /// Oldest first.
    buckets: Vec<Bucket>,
}

impl Requests {
    pub fn unflushed_bytes(&self) -> usize {
        self.open_bytes + self.frozen_bytes
    }

    /// What to answer, if the id is remembered.
    pub fn recall(&self, id: RequestId, digest: u64, state: &State) -> Result<Option<Applied>, Corrupt> {
        let mut in_memory = [&self.open].into_iter().chain(self.frozen.iter().rev().map(|records| &**records));
        let record = match in_memory.find_map(|records| records.get(&id)) {
            Some(record) => Some(record.clone()),
            None => {
                let hash = hash(id);
                self.buckets.iter().rev().find_map(|bucket| bucket.find(id, hash).transpose()).transpose()?
            }
        };
        let Some(record) = record.filter(|record| !is_expired(record.time, state.clock)) else { return Ok(None) };
        let unreadable = || Corrupt { file: "a bucket of requests".into(), reason: "an outcome is malformed".into() };
        let first = || unpack(&record).ok_or_else(unreadable);
        Ok(Some(match state.ancestors.iter().find(|&&(_, last)| record.position <= last) {
            // Its digest and results cover ops that this shard is not sent, so only the coordinator can match them.
            Some(&(ancestor, _)) => Applied::Inherited { ancestor, digest: record.digest, first: Box::new(first()?) },
            None if record.digest != digest => Applied::IdReused,
            None => first()?,
        }))
    }

    /// Records the outcome of the entry that `state` is at.
    pub fn remember(
        &mut self,
        id: RequestId,
        digest: u64,
        state: &State,
        outcome: Result<Vec<OpResult>, Error>,
    ) -> Applied {
        let (position, packed) = (state.position, codec::encode(&pack(&outcome)));
        self.open_bytes += HEAP_BYTES + packed.len();
        self.open.insert(id, Record { digest, position, time: state.clock, outcome: packed[..].into() });
        outcome.map_or_else(Applied::Refused, |results| Applied::Written { position, results })
    }

    /// Every record that is in no bucket, oldest first.
    pub fn freeze(&mut self) -> Vec<Arc<Records>> {
        if !self.open.is_empty() {
            self.frozen.push(Arc::new(std::mem::take(&mut self.open)));
            self.frozen_bytes += std::mem::take(&mut self.open_bytes);
        }
        self.frozen.clone()
    }

    /// `buckets` hold everything that was frozen.
    pub fn set_buckets(&mut self, buckets: Vec<Bucket>) {
        (self.frozen, self.frozen_bytes, self.buckets) = (Vec::new(), 0, buckets);
    }
}

fn is_expired(time: ShardTime, now: ShardTime) -> bool {
    time.0.saturating_add(REQUEST_MEMORY_MILLIS) < now.0
}

/// The kinds of result whose number is not a count of repeats.
const DELETED: u8 = 5;
const UPDATED: u8 = 6;

fn pack(outcome: &Result<Vec<OpResult>, Error>) -> Packed {
    let mut pairs: Vec<(u8, u64)> = Vec::new();
    for result in outcome.iter().flatten() {
        let (kind, number) = match *result {
            OpResult::Applied(_) => (0, 1),
            OpResult::Aborted => (1, 1),
            OpResult::Conflict => (2, 1),
            OpResult::NotFound => (3, 1),
            OpResult::Stale => (4, 1),
            OpResult::Deleted(rows) => (DELETED, rows),
            OpResult::Updated(rows) => (UPDATED, rows),
        };
        match pairs.last_mut() {
            Some(last) if last.0 == kind && !matches!(kind, DELETED | UPDATED) => last.1 += 1,
            _ => pairs.push((kind, number)),
        }
    }
    (pairs, outcome.as_ref().err().cloned())
}

fn unpack(record: &Record) -> Option<Applied> {
    let (pairs, refusal): Packed = codec::decode(&record.outcome).ok()?;
    let mut results = Vec::new();
    for (kind, number) in pairs {
        let (result, repeats) = match kind {
            0 => (OpResult::Applied(record.position), number),
            1 => (OpResult::Aborted, number),
            2 => (OpResult::Conflict, number),
            3 => (OpResult::NotFound, number),
            4 => (OpResult::Stale, number),
            DELETED => (OpResult::Deleted(number), 1),
            UPDATED => (OpResult::Updated(number), 1),
            _ => return None,
        };
        results.extend(std::iter::repeat_n(result, repeats as usize));
    }
    Some(refusal.map_or(Applied::Written { position: record.position, results }, Applied::Refused))
}

/// Little-endian `u64`s: the number of records and their newest time; the filter; for each record by ascending id,
/// the id (high, low), digest, position, time and where its outcome ends. Then the outcomes.
#[derive(Clone)]
pub struct Bucket {
    blob: Blob,
    records: usize,
    newest: ShardTime,
}

const HEADER_WORDS: usize = 2;
const RECORD_WORDS: usize = 6;

fn hash(id: RequestId) -> u64 {
    xxh3_64(&id.0.to_le_bytes())
}

fn filter_words(records: usize) -> usize {
    records / 4 + 1
}

/// The one word of the filter that an id touches, and its six bits there.
fn filter_bits(hash: u64, records: usize) -> (usize, u64) {
    let word = (u128::from(hash) * filter_words(records) as u128) >> 64;
    (HEADER_WORDS + word as usize, (0..6).fold(0, |bits, number| bits | 1 << (hash >> (6 * number) & 63)))
}

impl Bucket {
    /// The bytes of a bucket of `fresh` and of the last few of `older`, and how many of those it takes in.
    pub fn encode(older: &[Self], fresh: &[Arc<Records>], now: ShardTime) -> Result<(Vec<u8>, usize), Corrupt> {
        let (mut count, mut taken) = (fresh.iter().map(|records| records.len()).sum::<usize>(), 0);
        for bucket in older.iter().rev() {
            if bucket.records > 2 * count || count + bucket.records > BUCKET_RECORDS {
                break;
            }
            (count, taken) = (count + bucket.records, taken + 1);
        }
        let mut records = BTreeMap::new();
        for bucket in &older[older.len() - taken..] {
            for number in 0..bucket.records {
                records.insert(bucket.id(number)?, bucket.record(number)?);
            }
        }
        records.extend(fresh.iter().flat_map(|fresh| fresh.iter().map(|(id, record)| (*id, record.clone()))));
        records.retain(|_, record| !is_expired(record.time, now));

        let newest = records.values().map(|record| record.time.0).max().unwrap_or(0);
        let (mut words, mut outcomes) = (vec![records.len() as u64, newest], Vec::new());
        words.resize(HEADER_WORDS + filter_words(records.len()), 0);
        for (&id, record) in &records {
            let (word, bits) = filter_bits(hash(id), records.len());
            words[word] |= bits;
            outcomes.extend_from_slice(&record.outcome);
            let (high, low) = ((id.0 >> 64) as u64, id.0 as u64);
            words.extend([high, low, record.digest, record.position.0, record.time.0, outcomes.len() as u64]);
        }
        Ok((words.into_iter().flat_map(u64::to_le_bytes).chain(outcomes).collect(), taken))
    }

    pub fn open(blob: Blob) -> Result<Self, Corrupt> {
        let records = word(&blob, 0)? as usize;
        if records > blob.len() / (8 * RECORD_WORDS) {
            return Err(blob.corrupt(format!("it claims {records} requests")));
        }
        Ok(Self { records, newest: ShardTime(word(&blob, 1)?), blob })
    }

    pub fn is_expired(&self, now: ShardTime) -> bool {
        is_expired(self.newest, now)
    }

    fn find(&self, id: RequestId, hash: u64) -> Result<Option<Record>, Corrupt> {
        let (number, bits) = filter_bits(hash, self.records);
        if word(&self.blob, number)? & bits != bits {
            return Ok(None);
        }
        let number = partition_point(0..self.records as u32, |number| Ok(self.id(number as usize)? < id))? as usize;
        (number < self.records && self.id(number)? == id).then(|| self.record(number)).transpose()
    }

    fn id(&self, number: usize) -> Result<RequestId, Corrupt> {
        Ok(RequestId(u128::from(self.field(number, 0)?) << 64 | u128::from(self.field(number, 1)?)))
    }

    fn record(&self, number: usize) -> Result<Record, Corrupt> {
        let at = |offset: u64| (8 * self.first_word(self.records)).saturating_add(offset as usize);
        let start = if number == 0 { 0 } else { self.field(number - 1, 5)? };
        Ok(Record {
            digest: self.field(number, 2)?,
            position: Position(self.field(number, 3)?),
            time: ShardTime(self.field(number, 4)?),
            outcome: self.blob.read(at(start)..at(self.field(number, 5)?))?.into(),
        })
    }

    fn field(&self, number: usize, field: usize) -> Result<u64, Corrupt> {
        word(&self.blob, self.first_word(number) + field)
    }

    fn first_word(&self, number: usize) -> usize {
        HEADER_WORDS + filter_words(self.records) + RECORD_WORDS * number
    }
}
