//! The mixes of operations, and the check that each answer must pass.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use clap::ValueEnum;
use lockstep_bench::{Done, Fault};
use lockstep_client::arrow::RecordBatch;
use lockstep_client::arrow::cast::AsArray;
use lockstep_client::arrow::types::Float64Type;
use lockstep_client::{
    Client, Error, GetRequest, Op, OpResult, Params, Position, QueryRequest, ReadOptions, TextQuery, VectorQuery,
    WriteRequest,
};
use rand::prelude::*;
use rand::rngs::SmallRng;
use rand_distr::Zipf;
use xxhash_rust::xxh3::xxh3_64;

use crate::rows::{self, Identity, Shape};

/// YCSB's skew and its longest scan.
const ZIPF_EXPONENT: f64 = 0.99;
const LONGEST_SCAN: u64 = 100;
const QUERY_WORDS: usize = 4;
const TOP: u64 = 10;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// YCSB A: half reads, half updates
    A,
    /// YCSB B: 95% reads, 5% updates
    B,
    /// YCSB C: reads only
    C,
    /// YCSB D: 95% reads of the newest rows, 5% inserts
    D,
    /// YCSB E: 95% short scans, 5% inserts
    E,
    /// YCSB F: half reads, half read-modify-writes
    F,
    /// Updates only
    Write,
    /// BM25 top 10 for four words
    Text,
    /// The 10 nearest vectors
    Vector,
    /// Text and vector, fused
    Hybrid,
    /// Half overwrites, half text and vector searches
    Churn,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Keys {
    Zipf,
    Uniform,
}

pub struct Run {
    clients: Vec<Client>,
    table: String,
    workload: Workload,
    shape: Shape,
    /// `None` for uniform keys.
    zipf: Option<Zipf<f64>>,
    loaded: u64,
    next_insert: AtomicI64,
    seed: u64,
}

/// One operation of a run.
struct Turn<'a> {
    run: &'a Run,
    client: &'a Client,
    rng: SmallRng,
}

impl Workload {
    pub fn shape(self, dimensions: u32) -> Shape {
        let dimensions = matches!(self, Self::Vector | Self::Hybrid | Self::Churn).then_some(dimensions);
        Shape { text_index: matches!(self, Self::Text | Self::Hybrid | Self::Churn), dimensions }
    }
}

impl Run {
    pub fn new(
        clients: Vec<Client>,
        table: String,
        workload: Workload,
        shape: Shape,
        keys: Keys,
        rows: u64,
        seed: u64,
    ) -> anyhow::Result<Self> {
        let zipf = matches!(keys, Keys::Zipf).then(|| Zipf::new(rows as f64, ZIPF_EXPONENT)).transpose()?;
        Ok(Self { clients, table, workload, shape, zipf, loaded: rows, next_insert: AtomicI64::new(rows as i64), seed })
    }

    pub async fn load(self: Arc<Self>, ids: Range<u64>) -> Done {
        let rows: Vec<Identity> = ids.clone().map(|id| (id as i64, 0)).collect();
        ("load", self.turn(ids.start).upsert(&rows).await)
    }

    pub async fn operate(self: Arc<Self>, number: u64) -> Done {
        use Workload::{A, B, C, Churn, D, E, F, Hybrid, Text, Vector, Write};
        let mut turn = self.turn(number);
        match (self.workload, turn.rng.random_range(0..100)) {
            (A | Churn, ..50) | (B, ..5) | (Write, _) => ("update", turn.update().await),
            (D | E, ..5) => ("insert", turn.upsert(&[(self.next_insert.fetch_add(1, Ordering::Relaxed), 0)]).await),
            (F, ..50) => ("read-modify-write", turn.read_modify_write().await),
            (A | B | C | F, _) => ("read", turn.read_loaded().await.map(drop)),
            (D, _) => ("read", turn.read_recent().await),
            (E, _) => ("scan", turn.scan().await),
            (Text, _) | (Churn, ..75) => ("text", turn.search(true, false).await),
            (Vector | Churn, _) => ("vector", turn.search(false, true).await),
            (Hybrid, _) => ("hybrid", turn.search(true, true).await),
        }
    }

    fn turn(&self, number: u64) -> Turn<'_> {
        let mut rng = SmallRng::seed_from_u64(self.seed.rotate_left(32) ^ number);
        Turn { run: self, client: &self.clients[rng.random_range(0..self.clients.len())], rng }
    }
}

impl Turn<'_> {
    /// From 0, the most popular.
    fn popularity(&mut self) -> u64 {
        match &self.run.zipf {
            Some(zipf) => zipf.sample(&mut self.rng) as u64 - 1,
            None => self.rng.random_range(0..self.run.loaded),
        }
    }

    /// Popular keys are scattered, as in YCSB.
    fn loaded_key(&mut self) -> i64 {
        let rank = self.popularity();
        (if self.run.zipf.is_some() { xxh3_64(&rank.to_le_bytes()) % self.run.loaded } else { rank }) as i64
    }

    async fn upsert(&self, rows: &[Identity]) -> Result<(), Fault> {
        let reply = self.client.upsert(&self.run.table, self.run.shape.batch(rows)).await.map_err(failed)?;
        let applied = reply.results.iter().filter(|result| matches!(result, OpResult::Applied(_))).count();
        expect(applied == rows.len(), "an upsert was not applied")
    }

    async fn update(&mut self) -> Result<(), Fault> {
        let row = (self.loaded_key(), self.rng.random());
        self.upsert(&[row]).await
    }

    async fn read(&self, id: i64) -> Result<RecordBatch, Fault> {
        let request = GetRequest { keys: rows::key(id), select: None, options: ReadOptions::default() };
        let found = self.client.get(&self.run.table, request).await.map_err(failed)?.rows;
        expect(rows::checked(&found)?.iter().all(|row| row.0 == id), "a get gave another key's row")?;
        expect(found.num_rows() == 1 || id >= self.run.loaded as i64, "a loaded row is missing")?;
        Ok(found)
    }

    async fn read_loaded(&mut self) -> Result<RecordBatch, Fault> {
        let id = self.loaded_key();
        self.read(id).await
    }

    /// The newest keys may still be on their way in.
    async fn read_recent(&mut self) -> Result<(), Fault> {
        let id = self.run.next_insert.load(Ordering::Relaxed) - 1 - self.popularity() as i64;
        self.read(id).await.map(drop)
    }

    /// Losing the race to another writer is a right answer too.
    async fn read_modify_write(&mut self) -> Result<(), Fault> {
        let found = self.read_loaded().await?;
        let version = Position(rows::integers(&found, "_version")?[0] as u64);
        let rows = self.run.shape.batch(&[(rows::integers(&found, "id")?[0], self.rng.random())]);
        let ops = vec![Op::Upsert { if_version: Some(version) }];
        let request = WriteRequest { request_id: None, ops, rows, params: Params::new(), all_or_nothing: false };
        match self.client.write(&self.run.table, request).await.map_err(failed)?.results[..] {
            [OpResult::Applied(newer)] => expect(newer > version, "a write did not raise the version"),
            [result] => expect(result == OpResult::Conflict, "a conditional write neither applied nor conflicted"),
            _ => expect(false, "one op gave several results"),
        }
    }

    async fn scan(&mut self) -> Result<(), Fault> {
        let (start, limit) = (self.loaded_key(), self.rng.random_range(1..=LONGEST_SCAN));
        let params = [("start".to_owned(), start.into())].into();
        let request =
            QueryRequest { filter: Some("id >= $start".into()), params, limit: Some(limit), ..Default::default() };
        let found = rows::checked(&self.client.query(&self.run.table, request).await.map_err(failed)?.rows)?;
        let loaded = self.run.loaded as i64;
        let among_loaded = found.iter().map(|row| row.0).take_while(|&id| id < loaded);
        expect(among_loaded.eq((start..loaded).take(limit as usize)), "a scan skipped or repeated a row")
    }

    async fn search(&mut self, text: bool, vector: bool) -> Result<(), Fault> {
        let words = text.then(|| rows::words(&mut self.rng, QUERY_WORDS));
        let near = self
            .run
            .shape
            .dimensions
            .filter(|_| vector)
            .map(|dimensions| rows::vector((-1, self.rng.random()), dimensions));
        let request = QueryRequest {
            text: words.clone().map(|query| TextQuery { query, ..Default::default() }),
            vector: near.clone().map(|near| VectorQuery { near, ..Default::default() }),
            limit: Some(TOP),
            ..Default::default()
        };
        let reply = self.client.query(&self.run.table, request).await.map_err(failed)?.rows;
        let found = rows::checked(&reply)?;
        let ranks = reply
            .column_by_name(if text { "_score" } else { "_distance" })
            .and_then(|array| array.as_primitive_opt::<Float64Type>());
        let ranks = ranks.ok_or_else(|| Fault::Wrong("the reply is not ranked".into()))?.values();
        expect(ranks.is_sorted_by(|a, b| if text { a >= b } else { a <= b }), "the rows are out of rank")?;
        expect(!vector || found.len() == TOP as usize, "a vector search came back short")?;
        match (words, near) {
            (Some(words), None) => {
                expect(found.iter().all(|&row| holds_any(row, &words)), "a row holds none of the words")
            }
            (None, Some(near)) => {
                let right =
                    found.iter().zip(ranks).all(|(&row, rank)| (distance(row, &near) - rank).abs() <= 1e-4 * rank);
                expect(right, "a distance is not that of the row's current vector")
            }
            _ => Ok(()),
        }
    }
}

fn holds_any(row: Identity, words: &str) -> bool {
    rows::body(row).split(' ').any(|word| words.split(' ').any(|wanted| wanted == word))
}

fn distance(row: Identity, near: &[f32]) -> f64 {
    rows::vector(row, near.len() as u32).iter().zip(near).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

fn expect(holds: bool, otherwise: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::Wrong(otherwise.into())) }
}

fn failed(error: Error) -> Fault {
    Fault::Failed(format!("{}: {error}", error.code.name()))
}
