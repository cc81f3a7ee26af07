//! Streams every matching row of one snapshot in key order, by merging a chunk from each shard.
//!
//! Invariant: a row is given only once every shard has shown a later one or has ended, and no more than
//! one chunk for each shard is held.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use lockstep_catalog::TableRecord;
use lockstep_env::Cost;
use lockstep_model::{
    Column, ColumnId, Consistency, Error, Key, ReadOptions, Result, ScanChunk, ScanRequest, ShardId, codec,
};
use lockstep_shard::query::{Chunk, FilterText, Hit, ShardRead, row_bytes};
use lockstep_shard::{Charge, Reservation};
use xxhash_rust::xxh3::xxh3_64;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::fetch::{interleave, row_schema};
use super::plan::select;
use super::selection::Selection;
use super::session::{Session, expecting};
use super::token::{Cursor, Issuer, Positions, Resume};
use crate::peers::{Failure, LeaseId, Step};

/// What the shards' chunks add up to, unless there are so many shards that each gets the least.
const BUFFER_BYTES: usize = 8 << 20;
const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=2 << 20;

/// The rows of a [`ScanRequest`], chunk by chunk.
pub struct Scan {
    coordinator: Arc<Coordinator>,
    /// As the table was when the scan began.
    record: Arc<TableRecord>,
    issuer: Issuer,
    options: ReadOptions,
    positions: Positions,
    plan: ScanPlan,
    streams: Vec<ShardStream>,
    /// For the most that the chunks have come to. It is kept between them, so only larger ones can be refused.
    buffer: Reservation,
    ended: bool,
}

/// What is the same in each request to a shard.
struct ScanPlan {
    filter: Option<FilterText>,
    filter_columns: Vec<ColumnId>,
    now: Option<i64>,
    columns: Vec<Column>,
    chunk_bytes: usize,
    lease: LeaseId,
}

/// One shard's current chunk, and how many of its rows have been given.
struct ShardStream {
    shard: ShardId,
    chunk: Chunk,
    given: usize,
}

impl Coordinator {
    pub async fn scan(self: &Arc<Self>, table: &str, request: ScanRequest) -> Result<Scan> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| Scan::start(attempt, &request)).await
    }
}

impl Scan {
    async fn start(attempt: Attempt, request: &ScanRequest) -> Step<Self> {
        let (coordinator, table, issuer) = (attempt.coordinator.clone(), attempt.table.clone(), attempt.issuer());
        let mut scope = attempt.scope(&request.params, attempt.now(request.cursor.as_deref()));
        let (sql, cost) = (request.filter.as_deref(), Cost::Filter(request.filter.as_ref().map_or(0, String::len)));
        let Selection { filter, shards, columns: filter_columns } =
            attempt.env().compute(cost, || Selection::new(&mut scope, sql))?;
        let plan = ScanPlan {
            now: scope.now,
            filter,
            filter_columns,
            columns: select(&table, request.select.as_deref(), |_| true)?,
            chunk_bytes: (BUFFER_BYTES / shards.len().max(1)).clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end()),
            lease: LeaseId(attempt.env().random()),
        };
        let record = attempt.record.clone();
        let mut session = Session::open(attempt, &request.options).await?;
        let mut after = None;
        if let Some(cursor) = &request.cursor {
            let cursor = issuer.read_cursor(cursor, plan.identity(), &plan.filter_columns)?;
            session.read_exactly(&cursor.positions)?;
            if let Resume::After(hit) = cursor.resume {
                after = Some(hit.key);
            }
        }
        let starts: Vec<_> = shards.iter().map(|&shard| (shard, after.clone())).collect();
        let streams = plan.streams(&mut session, &starts).await?;
        // The positions are fixed now, so the rest needs no quorum.
        let replica = request.options.replica.clone();
        let options = ReadOptions { consistency: Consistency::Local, replica, ..ReadOptions::default() };
        let (positions, buffer) = (session.positions(), session.into_reservation());
        Ok(Self { coordinator, record, issuer, options, positions, plan, streams, buffer, ended: false })
    }

    /// The next chunk, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<ScanChunk>> {
        if self.ended {
            return Ok(None);
        }
        self.refill().await?;
        let picks = self.merge();
        self.ended = self.streams.iter().all(|stream| stream.chunk.last && stream.head().is_none());
        let cursor = picks.last().filter(|_| !self.ended).map(|&(stream, row)| {
            let hit = Hit { key: self.streams[stream].chunk.keys[row].clone(), rank: Vec::new(), score: None };
            let (positions, columns) = (self.positions.clone(), self.plan.filter_columns.clone());
            let (query, resume, now) = (self.plan.identity(), Resume::After(hit), self.plan.now);
            self.issuer.cursor(&Cursor { positions, query, resume, columns, now, synonyms: None })
        });
        let batches: Vec<&RecordBatch> = self.streams.iter().map(|stream| &stream.chunk.rows).collect();
        let rows = interleave(&self.coordinator.env, row_schema(&self.plan.columns), &batches, &picks)?;
        Ok(Some(ScanChunk { rows, snapshot: self.issuer.token(&self.positions), cursor }))
    }

    async fn refill(&mut self) -> Result<()> {
        let spent = self.streams.iter().filter(|stream| stream.needs_more());
        let starts: Vec<_> = spent.map(|stream| (stream.shard, stream.chunk.keys.last().cloned())).collect();
        if starts.is_empty() {
            return Ok(());
        }
        let (scan, starts) = (&*self, &starts);
        let refill = |attempt: Attempt| async move {
            // Shards compile the filter again for each chunk, so it would follow its names to another column.
            if let Some(id) = scan.plan.filter_columns.iter().find(|&&id| attempt.table.column_by_id(id).is_none()) {
                return Err(Error::invalid_argument(format!("the filter's column number {id} was dropped")).into());
            }
            // A replica that holds the scan's lease still has its rows after a split, when its children's history may not.
            let has_split = starts.iter().any(|&(shard, _)| attempt.table.shards.is_split(shard));
            let as_before =
                Attempt { table: scan.record.table.clone(), record: scan.record.clone(), ..attempt.clone() };
            if has_split && let Ok(streams) = scan.read_on(as_before, starts).await {
                return Ok(streams);
            }
            scan.read_on(attempt, starts).await
        };
        let streams =
            self.coordinator.attempt(|| (TableRef::Id(scan.record.table.id), Consistency::Local), refill).await?;
        self.streams.retain(|stream| !stream.needs_more());
        self.streams.extend(streams);
        self.buffer.cover_as(Charge::Capped, self.streams.iter().map(|stream| row_bytes(&stream.chunk.rows)).sum())
    }

    /// The heirs of a shard that has been split each go on from where it stopped.
    async fn read_on(&self, attempt: Attempt, starts: &[(ShardId, Option<Key>)]) -> Step<Vec<ShardStream>> {
        let starts = attempt.table.shards.inherit(&starts.iter().cloned().collect());
        let starts = starts.ok_or_else(|| Failure::unavailable("the shards are newer than the scan"))?;
        let mut session = Session::open(attempt, &self.options).await?;
        // A new chunk takes the place of a spent one in `buffer`. Asking for room again would let other queries end the scan.
        session.counts_replies = false;
        session.read_exactly(&self.positions)?;
        self.plan.streams(&mut session, &Vec::from_iter(starts)).await
    }

    /// Takes rows in key order, each as a stream and a row in its chunk, until a stream needs more.
    fn merge(&mut self) -> Vec<(usize, usize)> {
        let mut given: Vec<usize> = self.streams.iter().map(|stream| stream.given).collect();
        let heads =
            self.streams.iter().enumerate().filter_map(|(number, stream)| Some(Reverse((stream.head()?, number))));
        let mut heads: BinaryHeap<_> = heads.collect();
        let mut picks = Vec::new();
        while let Some(Reverse((_, number))) = heads.pop() {
            picks.push((number, given[number]));
            given[number] += 1;
            let chunk = &self.streams[number].chunk;
            match chunk.keys.get(given[number]) {
                Some(key) => heads.push(Reverse((key, number))),
                None if chunk.last => {}
                None => break,
            }
        }
        self.streams.iter_mut().zip(given).for_each(|(stream, given)| stream.given = given);
        picks
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        self.streams.iter().for_each(|stream| self.coordinator.reads.release(self.plan.lease, stream.shard));
    }
}

impl ScanPlan {
    fn identity(&self) -> u64 {
        xxh3_64(&codec::encode(&("scan", &self.filter)))
    }

    async fn streams(&self, session: &mut Session, starts: &[(ShardId, Option<Key>)]) -> Step<Vec<ShardStream>> {
        session.hold(self.lease);
        let reads = starts.iter().map(|(shard, after)| {
            let (filter, columns) = (self.filter.clone(), self.columns.iter().map(|column| column.id).collect());
            (*shard, Arc::new(ShardRead::Scan { filter, columns, after: after.clone(), max_bytes: self.chunk_bytes }))
        });
        let reads = reads.collect();
        let chunks = session.ask(reads, expecting!(Chunk)).await?;
        Ok(starts.iter().zip(chunks).map(|(&(shard, _), chunk)| ShardStream { shard, chunk, given: 0 }).collect())
    }
}

impl ShardStream {
    fn head(&self) -> Option<&Key> {
        self.chunk.keys.get(self.given)
    }

    fn needs_more(&self) -> bool {
        self.head().is_none() && !self.chunk.last
    }
}
