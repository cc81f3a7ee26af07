//! A row of the table. Its numbers are small, so that the model's sums and distances are exact.

use lockstep_client::arrow::RecordBatch;
use lockstep_client::{ColumnType, Error, Value};
use rand::prelude::*;
use serde::Serialize;

use crate::workload::malformed;

const DIMENSIONS: usize = 16;
const WORDS: [&str; 16] = [
    "raft", "log", "shard", "leader", "vote", "term", "bitmap", "flush", "merge", "score", "vector", "cursor", "token",
    "quorum", "replica", "snapshot",
];
pub const TAGS: [&str; 4] = ["blue", "green", "red", "yellow"];

pub const COLUMNS: [(&str, ColumnType); 6] = [
    ("id", ColumnType::Int64),
    ("title", ColumnType::String),
    ("body", ColumnType::String),
    ("tag", ColumnType::String),
    ("price", ColumnType::Float64),
    ("embedding", ColumnType::Vector { dimensions: DIMENSIONS as u32 }),
];

#[derive(Clone, Debug, Serialize)]
pub struct Document {
    pub id: i64,
    pub title: Option<String>,
    pub body: Option<String>,
    pub tag: Option<String>,
    pub price: f64,
    pub embedding: Vec<f32>,
    pub version: i64,
}

/// Early words are the commoner ones.
pub fn random_word(rng: &mut StdRng) -> &'static str {
    WORDS[rng.random_range(0..WORDS.len()).min(rng.random_range(0..WORDS.len()))]
}

pub fn random_vector(rng: &mut StdRng) -> Vec<f32> {
    (0..DIMENSIONS).map(|_| f32::from(rng.random_range(-4..=4_i8))).collect()
}

pub fn random_price(rng: &mut StdRng) -> f64 {
    f64::from(rng.random_range(0..200)) / 4.0
}

impl Document {
    pub fn random(id: i64, rng: &mut StdRng) -> Self {
        let mut text = |longest| {
            let words: Vec<_> = (0..rng.random_range(0..=longest)).map(|_| random_word(rng)).collect();
            rng.random_ratio(9, 10).then(|| words.join(" "))
        };
        Self {
            id,
            title: text(3),
            body: text(12),
            tag: TAGS.get(rng.random_range(0..=TAGS.len())).map(|&tag| tag.into()),
            price: random_price(rng),
            embedding: random_vector(rng),
            version: 0,
        }
    }

    /// From the cells of [`COLUMNS`] and `_version`.
    pub fn of(cells: &[Value]) -> Result<Self, Error> {
        use Value::{Float, Int, List, Null, String};
        let &[Int(id), ref title, ref body, ref tag, Float(price), List(ref embedding), Int(version)] = cells else {
            return Err(malformed(cells));
        };
        let text = |cell: &Value| match cell {
            String(text) => Ok(Some(text.clone())),
            Null => Ok(None),
            _ => Err(malformed(cells)),
        };
        let number = |cell: &Value| if let Float(x) = cell { Ok(*x as f32) } else { Err(malformed(cells)) };
        let embedding = embedding.iter().map(number).collect::<Result<_, _>>()?;
        Ok(Self { id, title: text(title)?, body: text(body)?, tag: text(tag)?, price, embedding, version })
    }

    pub fn batch(documents: &[Self]) -> RecordBatch {
        let rows: Vec<_> = documents.iter().map(Self::cells).collect();
        let column = |(at, (name, ty)): (usize, (&'static str, ColumnType))| {
            let cells: Vec<_> = rows.iter().map(|row| row[at].clone()).collect();
            (name, Value::to_array(ty, &cells).expect("the cells have the column's type"))
        };
        RecordBatch::try_from_iter(COLUMNS.into_iter().enumerate().map(column)).expect("the columns have one length")
    }

    fn cells(&self) -> [Value; COLUMNS.len()] {
        let text = |text: &Option<String>| text.clone().map_or(Value::Null, Value::String);
        let embedding = Value::List(self.embedding.iter().map(|&x| Value::Float(x.into())).collect());
        [Value::Int(self.id), text(&self.title), text(&self.body), text(&self.tag), Value::Float(self.price), embedding]
    }
}
