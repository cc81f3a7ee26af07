//! Reads against a real shard: what they answer, in `model` and `aggregates`, and what they cost, in `work`.

mod aggregates;
mod model;
mod work;

use lockstep_model::{IndexKindSpec, IndexSpec, Params, Table, ValueType};

use super::selector::Shortcuts;
use super::{Aggregation, FilterText, Groups, Hits, Ranking, Search, ShardRead, ShardReply, SortKey};
use crate::{ReadError, Reader};

fn filter(sql: &str) -> Option<FilterText> {
    (!sql.is_empty()).then(|| FilterText { sql: sql.to_owned(), params: Params::new() })
}

/// `order` has a `-` before each descending column.
fn scan(table: &Table, sql: &str, order: &[&str], limit: usize) -> Search {
    let sort_key = |name: &&str| SortKey {
        target: table.target(name.trim_start_matches('-')).ok(),
        descending: name.starts_with('-'),
    };
    let order = order.iter().map(sort_key).collect();
    Search { filter: filter(sql), ranking: Ranking::None, order, after: None, limit, count: false, facets: Vec::new() }
}

fn search(reader: &Reader, request: &Search, shortcuts: Shortcuts) -> Hits {
    match reader.read_with(&ShardRead::Search(Box::new(request.clone())), shortcuts) {
        Ok(ShardReply::Hits(hits)) => hits,
        other => panic!("{request:?} gave {other:?}"),
    }
}

fn groups(reader: &Reader, sql: &str, aggregation: &Aggregation) -> Result<Groups, ReadError> {
    match reader.read(&ShardRead::Aggregate {
        filter: filter(sql),
        text: None,
        text_stats: None,
        aggregation: aggregation.clone(),
    })? {
        ShardReply::Groups(groups) => Ok(groups),
        other => panic!("an aggregate gave {other:?}"),
    }
}

/// An index on `column` or `column.path`, named as the last of the two.
fn value_index(target: &str, value_type: Option<ValueType>) -> IndexSpec {
    let (column, path) = target.split_once('.').map_or((target, None), |(column, path)| (column, Some(path)));
    IndexSpec {
        name: path.unwrap_or(column).into(),
        column: column.into(),
        path: path.map(Into::into),
        kind: IndexKindSpec::Value { value_type },
    }
}
