//! Checks the vector half of a query, and how it is fused with the text half.

use std::collections::BTreeMap;

use lockstep_filter::constant_as;
use lockstep_model::rows::check_vector;
use lockstep_model::{
    Column, ColumnType, Error, Fusion, Index, IndexKind, Key, Metric, QueryRequest, Result, ShardId, Table, Value,
    VectorQuery, limits, quoted,
};
use lockstep_shard::query::Nearest;

const DEFAULT_HYBRID_K: u64 = 100;
/// Far above any use, and low enough that no sum overflows.
const MAX_WEIGHT: f64 = 1e9;

pub(super) struct VectorPlan {
    /// With `like`, it has no vector yet.
    pub nearest: Nearest,
    pub k: usize,
    pub like: Option<(ShardId, Key)>,
    pub max_distance: Option<f64>,
    pub column: Column,
    pub metric: Metric,
}

impl VectorPlan {
    pub fn new(table: &Table, query: &VectorQuery, request: &QueryRequest, limit: u64) -> Result<Self> {
        let index = vector_index(table, query.column.as_deref())?;
        let (
            Some(
                column @ Column {
                    name,
                    ty: ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions },
                    ..
                },
            ),
            &IndexKind::Vector { metric, .. },
        ) = (table.column_by_id(index.target.column), &index.kind)
        else {
            return Err(Error::internal(format!("index {} is not on a vector", quoted(&index.name))));
        };
        let like = query.like.as_ref().map(|key| key_of(table, key)).transpose().map_err(|error| error.at("like"))?;
        match (&like, query.near.len()) {
            (Some(_), 0) => {}
            (Some(_), _) => return refuse("give \"near\" or \"like\", not both"),
            (None, given) if given != *dimensions as usize => {
                return refuse(format!("near has {given} dimensions, and {} has {dimensions}", quoted(name)));
            }
            (None, _) => check_vector(&query.near, Some(metric))
                .map_err(|error| error.at(format_args!("near {}", quoted(name))))?,
        }
        let k = match query.k {
            Some(k) => k,
            None if request.fusion.is_some() => limit.max(DEFAULT_HYBRID_K),
            None if request.text.is_some() => DEFAULT_HYBRID_K,
            None if request.offset > 0 => {
                return refuse("an offset pages within the k nearest rows, so it needs \"k\"");
            }
            None => limit,
        };
        if k > limits::RESULT_ROWS as u64 {
            return refuse(format!("k is {k}, and the most is {}", limits::RESULT_ROWS));
        }
        if query.max_distance.is_some_and(|distance| !distance.is_finite()) {
            return refuse("max_distance must be a finite number");
        }
        let factor = |name: &str, value: Option<f64>| match value.unwrap_or(1.0) {
            value if value.is_finite() && value > 0.0 => Ok(value),
            value => refuse(format!("{name} must be above 0, not {value}")),
        };
        let (effort, overfetch) = (factor("effort", query.effort)?, factor("overfetch", query.overfetch)?);
        let nearest = Nearest { index: index.id, near: query.near.clone(), exact: query.exact, effort, overfetch };
        Ok(Self { nearest, k: k as usize, like, max_distance: query.max_distance, column: column.clone(), metric })
    }
}

pub(super) fn check_fusion(fusion: &Fusion, request: &QueryRequest) -> Result<()> {
    if request.text.is_none() || request.vector.is_none() {
        return refuse("it weighs a hybrid search, which has both \"text\" and \"vector\"");
    }
    let mut weights = [("text", fusion.text), ("vector", fusion.vector)].into_iter();
    match weights.find_map(|(name, weight)| Some((name, weight.filter(|weight| !(0.0..=MAX_WEIGHT).contains(weight))?)))
    {
        Some((name, weight)) => refuse(format!("the weight of {name} must be from 0 to {MAX_WEIGHT}, not {weight}")),
        None => Ok(()),
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::invalid_argument(message))
}

fn key_of(table: &Table, given: &BTreeMap<String, Value>) -> Result<(ShardId, Key)> {
    if let Some(stray) = given.keys().find(|name| table.key_columns().all(|column| column.name != **name)) {
        return refuse(format!("column {} is not part of the key", quoted(stray)));
    }
    let value = |column: &Column| {
        let value = constant_as(given.get(&column.name).unwrap_or(&Value::Null), column.ty)?;
        // The array is made only to check the type.
        Value::to_array(column.ty, std::slice::from_ref(&value))?;
        if value.is_null() { refuse("it is missing or NULL") } else { Ok(value) }
    };
    let named =
        |column: &Column| value(column).map_err(|error| error.at(format_args!("key column {}", quoted(&column.name))));
    let values: Vec<Value> = table.key_columns().map(named).collect::<Result<_>>()?;
    let encode = |values: &[Value]| Key::of_values(values).ok_or_else(|| Error::internal("a key cannot be encoded"));
    Ok((table.shard_of(&encode(&values[..table.shard_by])?.0), encode(&values)?))
}

fn vector_index<'a>(table: &'a Table, column: Option<&str>) -> Result<&'a Index> {
    let mut indexes = table.indexes.iter().filter(|index| matches!(index.kind, IndexKind::Vector { .. }));
    let Some(name) = column else {
        return match (indexes.next(), indexes.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => refuse("the table has no vector index; add one to search by vector"),
            _ => refuse("the table has several vector indexes; say which \"column\" to search"),
        };
    };
    let id = table.column(name)?.id;
    let found = indexes.find(|index| index.target.column == id);
    found.ok_or_else(|| {
        Error::invalid_argument(format!("column {} has no vector index; add one to search it", quoted(name)))
    })
}
