//! Short ways to ask a reader questions, for tables whose key is one integer.

use lockstep_model::{ColumnType, Key, Params, Position, TextQuery, Value};

use crate::Reader;
use crate::query::{Digest, FilterText, Nearest, Ranking, Search, ShardRead, ShardReply, SortKey};

pub fn key(id: i64) -> Key {
    Key::of_values([&Value::Int(id)]).unwrap()
}

pub fn vector(values: &[f32]) -> Value {
    Value::List(values.iter().map(|&value| Value::Float(value.into())).collect())
}

pub fn text(words: &str) -> Ranking {
    Ranking::Text { query: TextQuery { query: words.into(), ..TextQuery::default() }, stats: None }
}

/// Exact without an `effort`.
pub fn near(reader: &Reader, point: &[f32], effort: Option<f64>) -> Ranking {
    let index = reader.table().indexes.iter().find(|index| index.kind.name() == "vector").unwrap().id;
    let (exact, effort) = (effort.is_none(), effort.unwrap_or(1.0));
    Ranking::Vector(Nearest { index, near: point.into(), exact, effort, overfetch: effort })
}

/// The ids and scores of the first `limit` hits.
pub fn search(reader: &Reader, ranking: Ranking, filter: Option<&str>, limit: usize) -> Vec<(i64, Option<f64>)> {
    let order = match ranking {
        Ranking::None => Vec::new(),
        _ => vec![SortKey { target: None, descending: matches!(ranking, Ranking::Text { .. }) }],
    };
    let filter = filter.map(|sql| FilterText { sql: sql.into(), params: Params::new() });
    let search = Search { filter, ranking, order, limit, ..Search::default() };
    let ShardReply::Hits(hits) = reader.read(&ShardRead::Search(Box::new(search))).unwrap() else { unreachable!() };
    let id = |key: &Key| i64::from_be_bytes(key.0[..].try_into().unwrap()) ^ i64::MIN;
    hits.hits.iter().map(|hit| (id(&hit.key), hit.score)).collect()
}

pub fn ids(reader: &Reader, filter: Option<&str>) -> Vec<i64> {
    search(reader, Ranking::None, filter, 10_000).into_iter().map(|hit| hit.0).collect()
}

/// The rows that exist among `ids`: every column, then the version.
pub fn fetch(reader: &Reader, ids: impl IntoIterator<Item = i64>) -> Vec<Vec<Value>> {
    let columns = &reader.table().columns;
    let keys = ids.into_iter().map(key).collect();
    let read = ShardRead::Fetch {
        keys,
        columns: columns.iter().map(|column| column.id).collect(),
        highlight: None,
        max_bytes: None,
    };
    let ShardReply::Rows(found) = reader.read(&read).unwrap() else { unreachable!() };
    let types = || columns.iter().map(|column| column.ty).chain([ColumnType::Int64]);
    let row =
        |row| found.rows.columns().iter().zip(types()).map(|(array, ty)| Value::of_cell(array, ty, row)).collect();
    (0..found.rows.num_rows()).map(row).collect()
}

pub fn changed(reader: &Reader, ids: impl IntoIterator<Item = i64>, since: Position) -> Vec<bool> {
    let read = ShardRead::Contains { keys: ids.into_iter().map(key).collect(), since: Some(since) };
    let ShardReply::Flags(flags) = reader.read(&read).unwrap() else { unreachable!() };
    flags
}

pub fn digest(reader: &Reader) -> Digest {
    let ShardReply::Digest(digest) = reader.read(&ShardRead::Digest).unwrap() else { unreachable!() };
    digest
}
