//! A shard with the log entries, the background maintenance and the training that a node would give it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use arrow_array::{ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch};
use arrow_schema::DataType;
use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{
    Applied, ColumnSpec, ColumnType, Command, IndexKindSpec, IndexSpec, Key, Metric, Op, Params, RequestId, ShardWrite,
    Table, TableId, TableSpec, Value,
};
use lockstep_shard::query::{Hit, Nearest, Ranking, Search, ShardRead, ShardReply, SortKey};
use lockstep_shard::search::vector::{count_vectors, sample_vectors};
use lockstep_shard::{Mark, Resources, Settings, Shard};

const MAINTENANCE_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Effort {
    pub effort: f64,
    pub overfetch: f64,
}

pub struct Engine {
    pub shard: Arc<Shard>,
    pub dimensions: usize,
    metric: Metric,
    table: Table,
    last_entry: u64,
    ids: BTreeMap<Key, i64>,
    /// Dropping the sender ends the thread.
    maintenance: (mpsc::Sender<()>, JoinHandle<Result<()>>),
}

impl Engine {
    pub fn open(directory: &Path, metric: Metric, dimensions: u32, auto_compact: bool) -> Result<Self> {
        let column = |name: &str, ty| ColumnSpec { name: name.into(), ty };
        let kind = IndexKindSpec::Vector { metric: Some(metric) };
        let spec = TableSpec {
            columns: vec![column("id", ColumnType::Int64), column("vector", ColumnType::Vector { dimensions })],
            key: vec!["id".into()],
            shards: Some(1),
            // A shard that is told when to compact keeps no history, so that compacting really drops hidden rows.
            history_seconds: (!auto_compact).then_some(0),
            auto_compact: Some(auto_compact),
            indexes: vec![IndexSpec { name: "vector".into(), column: "vector".into(), path: None, kind }],
            ..TableSpec::default()
        };
        let table = Table::create(TableId(1), "bench", &spec, 1)?;
        let shard = Arc::new(Shard::open(directory, Resources::new(Env::real(), Settings::default()))?);
        let (maintenance, dimensions) = (maintain(shard.clone()), dimensions as usize);
        let mut engine = Self { shard, dimensions, metric, table, last_entry: 0, ids: BTreeMap::new(), maintenance };
        engine.apply(&Command::SetSchema(Box::new(engine.table.clone())))?;
        Ok(engine)
    }

    pub fn close(self) -> Result<()> {
        let (stop, thread) = self.maintenance;
        drop(stop);
        thread.join().map_err(|_| anyhow!("maintenance panicked"))?
    }

    pub fn upsert(&mut self, ids: &[i64], vectors: &[f32]) -> Result<()> {
        let DataType::FixedSizeList(item, length) = self.table.columns[1].ty.data_type() else { bail!("not a vector") };
        let vectors = FixedSizeListArray::try_new(item, length, Arc::new(Float32Array::from(vectors.to_vec())), None)?;
        let columns: [(_, ArrayRef); 2] =
            [("id", Arc::new(Int64Array::from(ids.to_vec()))), ("vector", Arc::new(vectors))];
        self.ids.extend(ids.iter().filter_map(|&id| Some((Key::of_values([&Value::Int(id)])?, id))));
        self.apply(&Command::Write(ShardWrite {
            id: RequestId(self.last_entry.into()),
            digest: 0,
            schema: self.table.version,
            ops: vec![Op::Upsert { if_version: None }; ids.len()],
            rows: RecordBatch::try_from_iter(columns)?,
            params: Params::default(),
            all_or_nothing: false,
        }))
    }

    /// Trains the first codebook, and returns once every row is on disk and encoded and maintenance is idle.
    pub fn index(&mut self) -> Result<()> {
        let (reader, index) = (self.shard.view().latest()?, self.table.indexes[0].id);
        let vectors = count_vectors(&reader, index, u64::MAX)?;
        let share = lockstep_vector::sample_rows(self.dimensions) as f64 / vectors as f64;
        let sample = sample_vectors(&reader, index, 0.0..share, usize::MAX)?;
        let codebook = lockstep_vector::train(self.metric, self.dimensions, sample, vectors)?.to_bytes().into();
        self.apply(&Command::StageCodebook { index, epoch: 1, codebook })?;
        self.shard.flush()?;
        while self.shard.maintain()? || self.shard.stats().pending_index_builds > 0 {
            thread::sleep(Duration::from_millis(1));
        }
        self.apply(&Command::ActivateCodebook { index, epoch: 1 })
    }

    pub fn compact(&mut self) -> Result<()> {
        self.apply(&Command::Tick)?;
        Ok(self.shard.compact()?)
    }

    /// One whole read, from taking a view to the hits' keys.
    pub fn search(&self, query: &[f32], k: usize, Effort { effort, overfetch }: Effort) -> Result<Vec<Hit>> {
        let nearest =
            Nearest { index: self.table.indexes[0].id, near: query.to_vec(), exact: false, effort, overfetch };
        let search = Search {
            filter: None,
            ranking: Ranking::Vector(nearest),
            order: vec![SortKey { target: None, descending: false }],
            after: None,
            limit: k,
            count: false,
            ..Search::default()
        };
        match self.shard.view().latest()?.read(&ShardRead::Search(Box::new(search)))? {
            ShardReply::Hits(hits) => Ok(hits.hits),
            other => bail!("a search gave {other:?}"),
        }
    }

    pub fn id_of(&self, hit: &Hit) -> i64 {
        self.ids[&hit.key]
    }

    fn apply(&mut self, command: &Command) -> Result<()> {
        self.last_entry += 1;
        let (index, entry) = (self.last_entry, Bytes::from(command.encode()?));
        let outcome = self.shard.apply([(index, Some(entry))], Mark { index, bytes: Bytes::new() })?.pop().flatten();
        match outcome.context("an entry had no outcome")? {
            Applied::Written { .. } | Applied::Done(_) => Ok(()),
            refusal => bail!("the shard answered {refusal:?}"),
        }
    }
}

fn maintain(shard: Arc<Shard>) -> (mpsc::Sender<()>, JoinHandle<Result<()>>) {
    let (stop, stopped) = mpsc::channel();
    let thread = thread::spawn(move || {
        while stopped.recv_timeout(MAINTENANCE_POLL) == Err(RecvTimeoutError::Timeout) {
            while shard.maintain()? {}
        }
        Ok(())
    });
    (stop, thread)
}
