//! Generated rows. A row is a function of its key and a revision that it carries, so any row read can be checked.

use std::sync::Arc;

use lockstep_bench::Fault;
use lockstep_client::arrow::cast::AsArray;
use lockstep_client::arrow::types::{Float32Type, Int64Type};
use lockstep_client::arrow::{ArrayRef, FixedSizeListArray, Int64Array, RecordBatch, StringArray};
use lockstep_client::{ColumnSpec, ColumnType, IndexKindSpec, IndexSpec, Metric, TableSpec};
use rand::prelude::*;
use rand::rngs::SmallRng;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const VOCABULARY: f64 = 50_000.0;
const WORDS: std::ops::Range<usize> = 10..40;
const CLUSTERS: u64 = 500;
/// Real embeddings vary in far fewer directions than they have dimensions.
const DIRECTIONS: usize = 12;

/// Every row has `id`, `revision` and `body`.
#[derive(Clone, Copy)]
pub struct Shape {
    pub text_index: bool,
    /// Adds an indexed `emb`.
    pub dimensions: Option<u32>,
}

/// A key and a revision.
pub type Identity = (i64, i64);

impl Shape {
    pub fn table(self, shards: Option<u32>) -> TableSpec {
        let plain = [("id", ColumnType::Int64), ("revision", ColumnType::Int64), ("body", ColumnType::String)];
        let columns =
            plain.into_iter().chain(self.dimensions.map(|dimensions| ("emb", ColumnType::Vector { dimensions })));
        let text = self.text_index.then_some(("body", IndexKindSpec::Text { analyzer: None }));
        let vector = self.dimensions.map(|_| ("emb", IndexKindSpec::Vector { metric: Some(Metric::L2) }));
        let index = |(name, kind): (&str, _)| IndexSpec { name: name.into(), column: name.into(), path: None, kind };
        TableSpec {
            columns: columns.map(|(name, ty)| ColumnSpec { name: name.into(), ty }).collect(),
            key: vec!["id".into()],
            shards,
            indexes: text.into_iter().chain(vector).map(index).collect(),
            ..TableSpec::default()
        }
    }

    pub fn batch(self, rows: &[Identity]) -> RecordBatch {
        let mut columns: Vec<(&str, ArrayRef)> = vec![
            ("id", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0)))),
            ("revision", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)))),
            ("body", Arc::new(StringArray::from_iter_values(rows.iter().map(|&row| body(row))))),
        ];
        if let Some(dimensions) = self.dimensions {
            let vectors = rows.iter().map(|&row| Some(vector(row, dimensions).into_iter().map(Some)));
            let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, dimensions as i32);
            columns.push(("emb", Arc::new(vectors)));
        }
        RecordBatch::try_from_iter(columns).expect("the columns have one length")
    }
}

pub fn key(id: i64) -> RecordBatch {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from(vec![id])) as ArrayRef)]).expect("one column")
}

pub fn integers<'a>(rows: &'a RecordBatch, name: &str) -> Result<&'a [i64], Fault> {
    let column = rows.column_by_name(name).and_then(|array| array.as_primitive_opt::<Int64Type>());
    column.map(|array| &array.values()[..]).ok_or_else(|| Fault::Wrong(format!("the reply has no int64 {name}")))
}

/// The rows of a reply, once each has been found to hold the body that was written with its revision.
pub fn checked(rows: &RecordBatch) -> Result<Vec<Identity>, Fault> {
    let identities: Vec<Identity> =
        integers(rows, "id")?.iter().copied().zip(integers(rows, "revision")?.iter().copied()).collect();
    let bodies = rows.column_by_name("body").and_then(|array| array.as_string_opt::<i32>());
    match identities.iter().enumerate().find(|&(at, &row)| bodies.is_none_or(|bodies| bodies.value(at) != body(row))) {
        Some((_, (id, revision))) => {
            Err(Fault::Wrong(format!("row {id} does not hold the body of revision {revision}")))
        }
        None => Ok(identities),
    }
}

fn generator((id, revision): Identity) -> SmallRng {
    SmallRng::seed_from_u64(xxh3_64_with_seed(&id.to_le_bytes(), revision as u64))
}

/// Word `n` is drawn about 1/n as often as word 1, as in natural text.
pub fn words(rng: &mut impl Rng, count: usize) -> String {
    let words: Vec<String> = (0..count).map(|_| format!("w{}", VOCABULARY.powf(rng.random()) as u32)).collect();
    words.join(" ")
}

pub fn body(row: Identity) -> String {
    let mut rng = generator(row);
    let count = rng.random_range(WORDS);
    words(&mut rng, count)
}

/// A point near one of some centres, off it along a few shared directions.
pub fn vector(row: Identity, dimensions: u32) -> Vec<f32> {
    let mut rng = generator(row);
    let mut centre = SmallRng::seed_from_u64(rng.random_range(0..CLUSTERS));
    let mut directions = SmallRng::seed_from_u64(CLUSTERS);
    let steps: [f32; DIRECTIONS] = std::array::from_fn(|_| rng.random_range(-0.3..0.3));
    let mut offset = || steps.iter().map(|step| step * (directions.random::<f32>() - 0.5)).sum::<f32>();
    (0..dimensions).map(|_| centre.random::<f32>() + offset()).collect()
}
