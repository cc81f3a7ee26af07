//! Reads against a real shard: what they answer, in `model` and `aggregates`, and what they cost, in `work`.
//! `changes` and `feeds` have the change feed, and the history that named feeds keep.

mod aggregates;
mod changes;
mod feeds;
mod model;
mod work;

use lockstep_env::Env;
use lockstep_model::{IndexKindSpec, IndexSpec, Params, Result, Table, ValueType, codec};

use super::selector::Shortcuts;
use super::{Aggregation, FilterText, Groups, Hits, Operand, Scope, Search, ShardRead, ShardReply, SortKey};
use crate::{ReadError, Reader, Resources, Settings};

fn filter(sql: &str) -> Option<FilterText> {
    (!sql.is_empty()).then(|| FilterText { sql: sql.to_owned(), params: Params::new() })
}

/// `None` for the score.
fn operand(table: &Table, text: &str) -> Option<Operand> {
    (text != "_score").then(|| {
        Scope::new(&Resources::new(Env::real(), Settings::default()), table, &Params::new(), 0)
            .operand(text, &[])
            .unwrap()
            .operand
    })
}

fn aggregation(table: &Table, group_by: &[String], metrics: &[String]) -> Result<Aggregation> {
    Aggregation::new(
        &mut Scope::new(&Resources::new(Env::real(), Settings::default()), table, &Params::new(), 0),
        group_by,
        metrics,
    )
}

/// `order` has a `-` before each descending column.
fn scan(table: &Table, sql: &str, order: &[&str], limit: usize) -> Search {
    let sort_key = |name: &&str| SortKey {
        target: operand(table, name.trim_start_matches('-')),
        descending: name.starts_with('-'),
    };
    let order = order.iter().map(sort_key).collect();
    Search { filter: filter(sql), order, limit, ..Search::default() }
}

fn search(reader: &Reader, request: &Search, shortcuts: Shortcuts) -> Hits {
    let sent = codec::decode(&codec::encode(&ShardRead::Search(Box::new(request.clone())))).unwrap();
    match reader.read_with(&sent, shortcuts) {
        Ok(ShardReply::Hits(hits)) => hits,
        other => panic!("{request:?} gave {other:?}"),
    }
}

fn groups(reader: &Reader, sql: &str, aggregation: &Aggregation) -> Result<Groups, ReadError> {
    let sent = codec::encode(&ShardRead::Aggregate {
        filter: filter(sql),
        text: None,
        text_stats: None,
        aggregation: aggregation.clone(),
    });
    match reader.read(&codec::decode(&sent)?)? {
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
