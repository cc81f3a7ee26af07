//! Groups the selected rows and computes metrics for each group: on each shard, then merged by the coordinator.
//!
//! Invariant: the result is the same however the rows are spread over shards, sources and blocks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use lockstep_filter::Scalar;
use lockstep_model::{ColumnType, Error, OrderBy, Result, RowMask, Value, limits, nearest_hint, quoted};
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::field::{self, BlockField, Field};
use super::metric::{Input, Metric, State};
use super::selector::{Selected, Selector};
use super::{ReplyBytes, Scope, facets};
use crate::ReadError;

const MAX_GROUP_COLUMNS: usize = 32;
const MAX_METRICS: usize = 1024;

/// What to compute, resolved against a schema.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregation {
    /// Each with its name in the reply.
    group_by: Vec<(String, Input)>,
    metrics: Vec<Metric>,
    /// Columns of the reply, and whether each descends. Only merged groups can be ordered or cut, so no shard needs it.
    #[serde(skip)]
    order: Vec<(usize, bool)>,
    #[serde(skip)]
    limit: Option<u64>,
}

/// The metrics of each group, over some of the rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Groups {
    groups: BTreeMap<Vec<Value>, Vec<State>>,
    pub(super) bytes: usize,
}

impl Aggregation {
    /// With neither groups nor metrics, it is `count(*)`.
    pub fn new(scope: &mut Scope<'_>, group_by: &[String], metrics: &[String]) -> Result<Self> {
        if group_by.is_empty() && metrics.is_empty() {
            return Self::new(scope, &[], &["count(*)".to_owned()]);
        }
        if group_by.len() > MAX_GROUP_COLUMNS || metrics.len() > MAX_METRICS {
            let cause =
                format!("an aggregate has at most {MAX_GROUP_COLUMNS} group_by columns and {MAX_METRICS} metrics");
            return Err(Error::invalid_argument(cause));
        }
        let mut names = BTreeSet::new();
        if let Some(name) = group_by.iter().chain(metrics).find(|name| !names.insert(*name)) {
            return Err(Error::invalid_argument(format!("{} is asked for twice", quoted(name))));
        }
        let table = scope.table;
        let group = |name: &String| Ok((name.clone(), Input::new(table, scope.operand(name, &[])?.countable()?)?));
        let group_by = group_by.iter().map(group).collect::<Result<_>>().map_err(|error| error.at("group_by"))?;
        let metric =
            |name: &String| Metric::new(scope, name).map_err(|error| error.at(format_args!("metric {}", quoted(name))));
        Ok(Self {
            group_by,
            metrics: metrics.iter().map(metric).collect::<Result<_>>()?,
            order: Vec::new(),
            limit: None,
        })
    }

    pub fn ordered(mut self, order_by: &[OrderBy], limit: Option<u64>) -> Result<Self> {
        let (names, mut order) = (Vec::from_iter(self.columns().map(|(name, _)| name)), Vec::new());
        for OrderBy { column, descending } in order_by {
            let at = names.iter().position(|name| name == column).ok_or_else(|| {
                let hint = nearest_hint(column, names.iter().copied());
                Error::invalid_argument(format!("order_by: {} is not in group_by or metrics{hint}", quoted(column)))
            })?;
            if order.iter().all(|&(earlier, _)| earlier != at) {
                order.push((at, *descending));
            }
        }
        (self.order, self.limit) = (order, limit);
        Ok(self)
    }

    /// Whether a shard's share is small however many rows it has.
    pub fn has_fixed_size(&self) -> bool {
        self.group_by.is_empty() && self.start().iter().all(|state| !matches!(state, State::Distinct(_)))
    }

    /// The names and types of the reply's columns.
    fn columns(&self) -> impl Iterator<Item = (&str, ColumnType)> {
        let groups = self.group_by.iter().map(|(name, input)| match input.ty() {
            ColumnType::StringList => (name.as_str(), ColumnType::String),
            ty => (name.as_str(), ty),
        });
        groups.chain(self.metrics.iter().map(|metric| (metric.name.as_str(), metric.result_type())))
    }

    /// A row for each group, in order and with NULL last; without `group_by`, exactly one.
    pub fn finish(&self, Groups { mut groups, .. }: Groups) -> Result<RecordBatch> {
        if self.group_by.is_empty() {
            groups.entry(Vec::new()).or_insert_with(|| self.start());
        }
        let row = |(group, states): (Vec<Value>, Vec<State>)| {
            let results = self.metrics.iter().zip(states).map(|(metric, state)| metric.finish(state));
            group.into_iter().map(Ok).chain(results).collect::<Result<Vec<_>>>()
        };
        let mut rows = groups.into_iter().map(row).collect::<Result<Vec<_>>>()?;
        rows.sort_by(|a, b| {
            let mut orders = self.order.iter().map(|&(at, descending)| a[at].cmp_directed(&b[at], descending));
            orders.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
        });
        rows.truncate(self.limit.map_or(usize::MAX, |limit| limit as usize));
        let columns: Vec<_> = self.columns().collect();
        let mut cells = vec![Vec::new(); columns.len()];
        for row in rows {
            for ((value, cells), (_, ty)) in row.into_iter().zip(&mut cells).zip(&columns) {
                cells.push(if *ty == ColumnType::Json && !value.is_null() {
                    Value::Json(json_text(value))
                } else {
                    value
                });
            }
        }
        let arrays = columns.iter().zip(&cells).map(|((_, ty), cells)| Value::to_array(*ty, cells));
        let schema = Schema::new(columns.iter().map(|(name, ty)| ty.field(name)).collect::<Vec<_>>());
        Ok(RecordBatch::try_new(Arc::new(schema), arrays.collect::<Result<_>>()?)?)
    }

    pub(super) fn run(&self, selector: &mut Selector<'_>) -> Result<Groups, ReadError> {
        let (reader, table) = (selector.reader, selector.reader.table());
        let inputs =
            self.metrics.iter().map(|metric| metric.field.as_ref().map(|input| input.field(table)).transpose());
        let mut grouper = Grouper { aggregation: self, groups: Buckets::default(), bytes: ReplyBytes::of(reader) };
        let keys = self.group_by.iter().map(|(_, input)| input.field(table)).collect::<Result<Vec<_>>>()?;
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        selector.for_each(|_, selected| grouper.add(&keys, &inputs, &selected, || reader.check_cancelled()))?;
        Ok(Groups { groups: grouper.groups.finish(), bytes: grouper.bytes.bytes })
    }

    fn start(&self) -> Vec<State> {
        self.metrics.iter().map(Metric::start).collect()
    }
}

impl Groups {
    pub fn merge(&mut self, other: Self) -> Result<()> {
        let mut bytes = ReplyBytes { bytes: self.bytes, reservation: None };
        for (group, states) in other.groups {
            match self.groups.entry(group) {
                Entry::Vacant(entry) => {
                    bytes.add(group_bytes(entry.key(), &states), "groups")?;
                    entry.insert(states);
                }
                Entry::Occupied(entry) => {
                    for (state, other) in entry.into_mut().iter_mut().zip(states) {
                        bytes.remove(state.bytes());
                        state.merge(other)?;
                        bytes.add(state.bytes(), "groups")?;
                    }
                }
            }
        }
        self.bytes = bytes.bytes;
        check_count(self.groups.len())
    }
}

/// One shard's groups while they are being filled.
struct Grouper<'a> {
    aggregation: &'a Aggregation,
    groups: Buckets<(Vec<Value>, Vec<State>)>,
    bytes: ReplyBytes,
}

impl Grouper<'_> {
    fn add(
        &mut self,
        keys: &[Field],
        inputs: &[Option<Field>],
        selected: &Selected<'_>,
        go_on: impl Fn() -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        let (source, block) = (selected.source, selected.block);
        let keys = keys.iter().map(|field| field.open(source, block)).collect::<Result<Vec<_>, _>>()?;
        let inputs = inputs.iter().map(|field| field.as_ref().map(|field| field.open(source, block)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() {
            return Ok(self.add_to_only_group(&inputs, &selected.places)?);
        }
        let mut choices = vec![Vec::new(); keys.len()];
        for place in selected.places.rows().map(|place| place as usize) {
            keys.iter().zip(&mut choices).for_each(|(key, choices)| key.spread(place, choices));
            // A row belongs to each combination of its lists' elements, and those are all different groups.
            let combinations = choices.iter().fold(1_usize, |count, choices| count.saturating_mul(choices.len()));
            if combinations > 1 {
                check_count(combinations)?;
                go_on()?;
            }
            for combination in 0..combinations {
                let values = pick(&choices, combination);
                let (_, states) = self.groups.of(values.clone(), |groups| {
                    check_count(groups)?;
                    let (group, states) =
                        (Vec::from_iter(values.cloned().map(Scalar::into_value)), self.aggregation.start());
                    self.bytes.add(group_bytes(&group, &states), "groups")?;
                    Ok((group, states))
                })?;
                for (state, input) in states.iter_mut().zip(&inputs) {
                    self.bytes.remove(state.bytes());
                    state.add(input.as_ref(), place);
                    self.bytes.add(state.bytes(), "groups")?;
                }
            }
        }
        Ok(())
    }

    /// Goes a metric at a time, since no row needs its group looked up.
    fn add_to_only_group(&mut self, inputs: &[Option<BlockField<'_>>], places: &RowMask) -> Result<()> {
        let (_, states) = self.groups.of([], |_| {
            let states = self.aggregation.start();
            self.bytes.add(group_bytes(&[], &states), "groups")?;
            Ok((Vec::new(), states))
        })?;
        for (state, input) in states.iter_mut().zip(inputs) {
            if let (State::Distinct(values), Some(input)) = (&mut *state, input) {
                facets::count_rows(values, input, places, &mut self.bytes, "groups")?;
                continue;
            }
            self.bytes.remove(state.bytes());
            places.rows().for_each(|place| state.add(input.as_ref(), place as usize));
            self.bytes.add(state.bytes(), "groups")?;
        }
        Ok(())
    }
}

/// One value of each list: the digits of `combination` in a mixed radix.
fn pick<T>(lists: &[Vec<T>], combination: usize) -> impl Iterator<Item = &T> + Clone {
    lists.iter().scan(combination, |rest, list| {
        let digit = if *rest == 0 { 0 } else { std::mem::replace(rest, *rest / list.len()) % list.len() };
        list.get(digit)
    })
}

fn check_count(groups: usize) -> Result<()> {
    if groups > limits::GROUPS {
        return Err(Error::too_large(format!("there are more than {} groups; narrow the filter", limits::GROUPS)));
    }
    Ok(())
}

fn group_bytes(group: &[Value], states: &[State]) -> usize {
    field::bytes_of(group) + states.iter().map(State::bytes).sum::<usize>()
}

/// A value that was found in JSON, as JSON.
fn json_text(value: Value) -> String {
    let plain: serde_json::Value = match value {
        Value::Json(text) | Value::BigInt(text) => return text,
        Value::List(elements) => {
            return format!("[{}]", elements.into_iter().map(json_text).collect::<Vec<_>>().join(","));
        }
        Value::Bool(flag) => flag.into(),
        Value::Int(number) => number.into(),
        Value::Float(number) => number.into(),
        Value::String(text) => text.into(),
        Value::Null | Value::Binary(_) | Value::Timestamp(_) => serde_json::Value::Null,
    };
    plain.to_string()
}
