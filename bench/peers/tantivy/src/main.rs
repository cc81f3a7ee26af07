//! tantivy on disk with its defaults, given its best case: one commit for all the rows, and no query parser.
//!
//! Takes one JSON request a line, and times each itself, so that the pipe costs it nothing.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use tantivy::collector::TopDocs;
use tantivy::columnar::Column;
use tantivy::query::BooleanQuery;
use tantivy::schema::{FAST, Field, INDEXED, STORED, Schema, TEXT};
use tantivy::{Index, IndexWriter, Searcher, Term, doc};
use tempfile::TempDir;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WRITER_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Upsert(Vec<(u64, String)>),
    Compact,
    Search { queries: Vec<String>, k: usize },
}

fn main() -> Result<()> {
    let mut engine = Tantivy::open()?;
    for line in std::io::stdin().lines() {
        let request = serde_json::from_str(&line?)?;
        let (started, mut answers) = (Instant::now(), Vec::new());
        match &request {
            Request::Upsert(rows) => engine.upsert(rows)?,
            Request::Compact => engine.compact()?,
            Request::Search { queries, k } => {
                answers = queries.iter().map(|query| engine.search(query, *k)).collect::<Result<_>>()?;
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        println!("{}", json!({ "seconds": seconds, "answers": answers }));
    }
    Ok(())
}

struct Tantivy {
    id: Field,
    body: Field,
    writer: IndexWriter,
    searcher: Searcher,
    /// By segment.
    ids: Vec<Column<u64>>,
    _directory: TempDir,
}

impl Tantivy {
    fn open() -> Result<Self> {
        let (mut schema, directory) = (Schema::builder(), TempDir::new()?);
        let (id, body) = (schema.add_u64_field("id", INDEXED | FAST), schema.add_text_field("body", TEXT | STORED));
        let index = Index::create_in_dir(&directory, schema.build())?;
        let (writer, searcher) = (index.writer(WRITER_BYTES)?, index.reader()?.searcher());
        Ok(Self { id, body, writer, searcher, ids: Vec::new(), _directory: directory })
    }

    fn reload(&mut self) -> Result<()> {
        self.searcher = self.writer.index().reader()?.searcher();
        let ids = self.searcher.segment_readers().iter().map(|segment| segment.fast_fields().u64("id"));
        self.ids = ids.collect::<Result<_, _>>()?;
        Ok(())
    }

    fn upsert(&mut self, rows: &[(u64, String)]) -> Result<()> {
        for (id, text) in rows {
            if !self.ids.is_empty() {
                self.writer.delete_term(Term::from_field_u64(self.id, *id));
            }
            self.writer.add_document(doc!(self.id => *id, self.body => text.as_str()))?;
        }
        self.writer.commit()?;
        self.reload()
    }

    fn compact(&mut self) -> Result<()> {
        let segments = self.writer.index().searchable_segment_ids()?;
        if segments.len() > 1 {
            self.writer.merge(&segments).wait()?;
        }
        self.reload()
    }

    /// A union of term queries, which tantivy runs by block-max WAND.
    fn search(&self, query: &str, k: usize) -> Result<Vec<(u64, f32)>> {
        let terms = query.split(' ').map(|word| Term::from_field_text(self.body, word)).collect();
        let top = TopDocs::with_limit(k).order_by_score();
        let hits = self.searcher.search(&BooleanQuery::new_multiterms_query(terms), &top)?;
        let answers = hits.into_iter().map(|(score, address)| {
            let id = self.ids[address.segment_ord as usize].first(address.doc_id).context("a document has no id")?;
            Ok((id, score))
        });
        answers.collect()
    }
}
