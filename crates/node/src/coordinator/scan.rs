//! Streams every matching row of one snapshot in key order, by merging a chunk from each shard.
//!
//! Invariant: a row is given only once every shard has shown a later one or has ended, and no more than
//! one chunk for each shard is held.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use lockstep_model::{Column, Consistency, Key, ReadOptions, Result, ScanChunk, ScanRequest, ShardId, TableId, codec};
use lockstep_shard::query::{Chunk, FilterText, Hit, ShardRead};
use xxhash_rust::xxh3::xxh3_64;

use super::attempt::{Attempt, Step, TableRef};
use super::fetch::{interleave, row_schema};
use super::leases::LeaseId;
use super::plan::{Selection, select};
use super::session::{Session, expecting};
use super::token::{Cursor, Issuer, Positions, Resume};
use crate::Node;

/// What the shards' chunks add up to, unless there are so many shards that each gets the least.
const BUFFER_BYTES: usize = 8 << 20;
const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=2 << 20;

/// The rows of a [`ScanRequest`], chunk by chunk.
pub struct Scan {
    node: Node,
    table: TableId,
    issuer: Issuer,
    options: ReadOptions,
    positions: Positions,
    reads: Reads,
    lanes: Vec<Lane>,
    ended: bool,
}

/// What is the same in each request to a shard.
struct Reads {
    filter: Option<FilterText>,
    columns: Vec<Column>,
    chunk_bytes: usize,
    lease: LeaseId,
}

/// One shard's current chunk, and how many of its rows have been given.
struct Lane {
    shard: ShardId,
    chunk: Chunk,
    given: usize,
}

impl Node {
    pub async fn scan(&self, table: &str, request: ScanRequest) -> Result<Scan> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| Scan::start(attempt, &request)).await
    }
}

impl Scan {
    async fn start(attempt: Attempt, request: &ScanRequest) -> Step<Self> {
        let (node, table, issuer) = (attempt.node.clone(), attempt.table.clone(), attempt.issuer());
        let Selection { filter, shards, .. } = Selection::new(&table, request.filter.as_deref(), &request.params)?;
        let reads = Reads {
            filter,
            columns: select(&table, request.select.as_deref(), |_| true)?,
            chunk_bytes: (BUFFER_BYTES / shards.len().max(1)).clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end()),
            lease: LeaseId(rand::random()),
        };
        let mut session = Session::open(attempt, &request.options).await?;
        let mut after = None;
        if let Some(cursor) = &request.cursor {
            let cursor = issuer.read_cursor(cursor, reads.identity())?;
            session.read_exactly(cursor.positions);
            if let Resume::After(hit) = cursor.resume {
                after = Some(hit.key);
            }
        }
        let starts: Vec<_> = shards.iter().map(|&shard| (shard, after.clone())).collect();
        let chunks = reads.chunks(&mut session, &starts).await?;
        let lanes = shards.into_iter().zip(chunks).map(|(shard, chunk)| Lane { shard, chunk, given: 0 }).collect();
        // The positions are fixed now, so the rest needs no quorum.
        let replica = request.options.replica.clone();
        let options = ReadOptions { consistency: Consistency::Local, replica, ..ReadOptions::default() };
        Ok(Self { node, table: table.id, issuer, options, positions: session.positions(), reads, lanes, ended: false })
    }

    /// The next chunk, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<ScanChunk>> {
        if self.ended {
            return Ok(None);
        }
        self.refill().await?;
        let picks = self.merge();
        self.ended = self.lanes.iter().all(|lane| lane.chunk.last && lane.head().is_none());
        let cursor = picks.last().filter(|_| !self.ended).map(|&(lane, row)| {
            let hit = Hit { key: self.lanes[lane].chunk.keys[row].clone(), rank: Vec::new(), score: None };
            let positions = self.positions.clone();
            self.issuer.cursor(&Cursor { positions, query: self.reads.identity(), resume: Resume::After(hit) })
        });
        let batches: Vec<&RecordBatch> = self.lanes.iter().map(|lane| &lane.chunk.rows).collect();
        let rows = interleave(row_schema(&self.reads.columns), &batches, &picks)?;
        Ok(Some(ScanChunk { rows, snapshot: self.issuer.token(&self.positions), cursor }))
    }

    async fn refill(&mut self) -> Result<()> {
        let spent = self.lanes.iter().filter(|lane| lane.needs_more());
        let starts: Vec<_> = spent.map(|lane| (lane.shard, lane.chunk.keys.last().cloned())).collect();
        if starts.is_empty() {
            return Ok(());
        }
        let (scan, starts) = (&*self, &starts);
        let refill = |attempt| async move {
            let mut session = Session::open(attempt, &scan.options).await?;
            session.read_exactly(scan.positions.clone());
            scan.reads.chunks(&mut session, starts).await
        };
        let chunks = self.node.attempt(|| (TableRef::Id(scan.table), Consistency::Local), refill).await?;
        for (lane, chunk) in self.lanes.iter_mut().filter(|lane| lane.needs_more()).zip(chunks) {
            (lane.chunk, lane.given) = (chunk, 0);
        }
        Ok(())
    }

    /// Takes rows in key order, each as a lane and a row in its chunk, until a lane needs more.
    fn merge(&mut self) -> Vec<(usize, usize)> {
        let mut given: Vec<usize> = self.lanes.iter().map(|lane| lane.given).collect();
        let heads = self.lanes.iter().enumerate().filter_map(|(number, lane)| Some(Reverse((lane.head()?, number))));
        let mut heads: BinaryHeap<_> = heads.collect();
        let mut picks = Vec::new();
        while let Some(Reverse((_, number))) = heads.pop() {
            picks.push((number, given[number]));
            given[number] += 1;
            let chunk = &self.lanes[number].chunk;
            match chunk.keys.get(given[number]) {
                Some(key) => heads.push(Reverse((key, number))),
                None if chunk.last => {}
                None => break,
            }
        }
        self.lanes.iter_mut().zip(given).for_each(|(lane, given)| lane.given = given);
        picks
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        self.lanes.iter().for_each(|lane| self.node.coordinator().leases.release(self.reads.lease, lane.shard));
    }
}

impl Reads {
    fn identity(&self) -> u64 {
        xxh3_64(&codec::encode(&("scan", &self.filter)))
    }

    async fn chunks(&self, session: &mut Session, starts: &[(ShardId, Option<Key>)]) -> Step<Vec<Chunk>> {
        session.hold(self.lease);
        let reads = starts.iter().map(|(shard, after)| {
            let (filter, columns) = (self.filter.clone(), self.columns.iter().map(|column| column.id).collect());
            (*shard, Arc::new(ShardRead::Scan { filter, columns, after: after.clone(), max_bytes: self.chunk_bytes }))
        });
        let reads = reads.collect();
        session.ask(reads, expecting!(Chunk)).await
    }
}

impl Lane {
    fn head(&self) -> Option<&Key> {
        self.chunk.keys.get(self.given)
    }

    fn needs_more(&self) -> bool {
        self.head().is_none() && !self.chunk.last
    }
}
