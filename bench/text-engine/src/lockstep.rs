//! A shard on disk, with the log entries and the background maintenance that a node would give it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{
    Applied, ColumnSpec, ColumnType, Command, IndexKindSpec, IndexSpec, Key, Op, Params, RequestId, ShardWrite, Table,
    TableId, TableSpec, TextQuery, Value,
};
use lockstep_shard::query::{FilterText, Hits, Ranking, Search, ShardRead, ShardReply, SortKey};
use lockstep_shard::{Mark, Resources, Settings, Shard, StorageError};
use tempfile::TempDir;

use crate::engine::{BUCKETS, Engine, Kind, Operator, TOP_TEN, Timed};

const BATCH_ROWS: usize = 1000;
const MAINTENANCE_POLL: Duration = Duration::from_millis(50);

pub struct Lockstep {
    shard: Arc<Shard>,
    table: Table,
    last_entry: u64,
    ids: HashMap<Key, usize>,
    /// Dropping it ends the maintenance thread.
    _maintenance: mpsc::Sender<()>,
    _directory: TempDir,
}

impl Lockstep {
    pub fn open(auto_compact: bool) -> Result<Self> {
        let column = |name: &str, ty| ColumnSpec { name: name.into(), ty };
        let kind = IndexKindSpec::Text { analyzer: None };
        let spec = TableSpec {
            columns: vec![
                column("id", ColumnType::Int64),
                column("bucket", ColumnType::Int64),
                column("body", ColumnType::String),
            ],
            key: vec!["id".into()],
            shards: Some(1),
            // A shard that is told when to compact keeps no history, so that compacting really drops hidden rows.
            history_seconds: (!auto_compact).then_some(0),
            auto_compact: Some(auto_compact),
            indexes: vec![IndexSpec { name: "body".into(), column: "body".into(), path: None, kind }],
            ..TableSpec::default()
        };
        let (table, directory) = (Table::create(TableId(1), "bench", &spec, 1)?, TempDir::new()?);
        let shard = Arc::new(Shard::open(directory.path(), Resources::new(Env::real(), Settings::default()))?);
        let _maintenance = maintain(shard.clone());
        let mut engine = Self { shard, table, last_entry: 0, ids: HashMap::new(), _maintenance, _directory: directory };
        engine.apply(&Command::SetSchema(Box::new(engine.table.clone())))?;
        Ok(engine)
    }

    pub fn flush(&self) -> Result<()> {
        Ok(self.shard.flush()?)
    }

    pub fn hidden_share(&self) -> f64 {
        let stats = self.shard.stats();
        stats.hidden_rows as f64 / (stats.rows + stats.hidden_rows) as f64
    }

    /// The clock stops at the hits' keys, as the peers' do at their document numbers.
    pub fn ask(&self, queries: &[String], kind: Kind) -> Result<Timed> {
        let started = Instant::now();
        let pages: Vec<Hits> = queries.iter().map(|query| self.top(query, kind)).collect::<Result<_>>()?;
        let seconds = started.elapsed().as_secs_f64();
        let answer = |page: &Hits| page.hits.iter().filter_map(|hit| Some((self.ids[&hit.key], hit.score?))).collect();
        let totals = pages.iter().filter(|_| kind.counts).map(|page| page.total).collect();
        Ok(Timed { seconds, answers: pages.iter().map(answer).collect(), totals })
    }

    fn apply(&mut self, command: &Command) -> Result<()> {
        self.last_entry += 1;
        let (index, entry) = (self.last_entry, Bytes::from(command.encode()?));
        match self.shard.apply([(index, Some(entry))], Mark { index, bytes: Bytes::new() })?.pop().flatten() {
            Some(Applied::Written { .. } | Applied::Done(_)) => Ok(()),
            refusal => bail!("the shard answered {refusal:?}"),
        }
    }

    fn write(&mut self, rows: &[(usize, &str)]) -> Result<()> {
        for batch in rows.chunks(BATCH_ROWS) {
            let ids = Int64Array::from_iter_values(batch.iter().map(|&(id, _)| id as i64));
            let texts = StringArray::from_iter_values(batch.iter().map(|&(_, text)| text));
            let buckets = Int64Array::from_iter_values(batch.iter().map(|&(id, _)| (id % BUCKETS) as i64));
            let columns: [(_, ArrayRef); 3] =
                [("id", Arc::new(ids)), ("bucket", Arc::new(buckets)), ("body", Arc::new(texts))];
            self.ids.extend(batch.iter().filter_map(|&(id, _)| Some((Key::of_values([&Value::Int(id as i64)])?, id))));
            self.apply(&Command::Write(ShardWrite {
                id: RequestId(self.last_entry.into()),
                digest: 0,
                schema: self.table.version,
                ops: vec![Op::Upsert { if_version: None }; batch.len()],
                rows: RecordBatch::try_from_iter(columns)?,
                params: Params::default(),
                all_or_nothing: false,
                copy_limit: None,
            }))?;
        }
        // The first search builds whatever postings are still missing, as a commit does in tantivy.
        self.top("", TOP_TEN).map(drop)
    }

    /// Takes a view, counts the visible statistics and ranks.
    fn top(&self, words: &str, kind: Kind) -> Result<Hits> {
        let query = match kind.operator {
            Operator::Or => TextQuery { query: words.into(), ..TextQuery::default() },
            Operator::And => {
                TextQuery { query: words.into(), operator: lockstep_model::Operator::And, ..TextQuery::default() }
            }
            Operator::Phrase => TextQuery { query: format!("\"{words}\""), ..TextQuery::default() },
        };
        let search = Search {
            filter: kind.is_filtered.then(|| FilterText { sql: "bucket = 0".into(), params: Params::new() }),
            ranking: Ranking::Text { query, stats: None },
            order: vec![SortKey { target: None, descending: true }],
            limit: kind.k,
            count: kind.counts,
            ..Search::default()
        };
        match self.shard.view().latest()?.read(&ShardRead::Search(Box::new(search)))? {
            ShardReply::Hits(page) => Ok(page),
            other => bail!("a search gave {other:?}"),
        }
    }
}

impl Engine for Lockstep {
    fn upsert(&mut self, rows: &[(usize, &str)]) -> Result<Timed> {
        timed(|| self.write(rows))
    }

    fn compact(&mut self) -> Result<Timed> {
        self.apply(&Command::Tick)?;
        timed(|| Ok(self.shard.compact()?))
    }

    fn search(&mut self, queries: &[String]) -> Result<Timed> {
        self.ask(queries, TOP_TEN)
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Timed> {
    let started = Instant::now();
    work().map(|()| Timed { seconds: started.elapsed().as_secs_f64(), ..Timed::default() })
}

impl Drop for Lockstep {
    /// Background work must stop before the directory goes.
    fn drop(&mut self) {
        self.shard.close();
    }
}

fn maintain(shard: Arc<Shard>) -> mpsc::Sender<()> {
    let (stop, stopped) = mpsc::channel();
    thread::spawn(move || {
        while stopped.recv_timeout(MAINTENANCE_POLL) == Err(RecvTimeoutError::Timeout) {
            let idle = std::iter::repeat_with(|| shard.maintain()).find(|worked| *worked != Ok(true));
            if let Some(Err(error)) = idle
                && error != StorageError::Interrupted
            {
                eprintln!("maintenance failed: {error}");
                std::process::exit(1);
            }
        }
    });
    stop
}
