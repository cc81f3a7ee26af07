//! Groups the selected rows and computes metrics for each group: on each shard, then merged by the coordinator.
//!
//! Invariant: the result is the same however the rows are spread over shards, sources and blocks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use foldhash::HashMap;
use lockstep_filter::Scalar;
use lockstep_model::{ColumnType, Error, Result, Table, Value, limits, quoted};
use serde::{Deserialize, Serialize};

use super::ReplyBytes;
use super::field::{self, Field};
use super::metric::{Metric, State};
use super::selector::{Selected, Selector};
use crate::ReadError;

const MAX_GROUP_COLUMNS: usize = 32;
const MAX_METRICS: usize = 1024;

/// What to compute, resolved against a schema.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregation {
    /// Each with its name in the reply.
    group_by: Vec<(String, Field)>,
    metrics: Vec<Metric>,
}

/// The metrics of each group, over some of the rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Groups {
    groups: BTreeMap<Vec<Value>, Vec<State>>,
    bytes: usize,
}

impl Aggregation {
    /// With neither groups nor metrics, it is `count(*)`.
    pub fn new(table: &Table, group_by: &[String], metrics: &[String]) -> Result<Self> {
        if group_by.is_empty() && metrics.is_empty() {
            return Self::new(table, &[], &["count(*)".to_owned()]);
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
        let group = |name: &String| {
            let target = table.target(name)?;
            field::check_facet(table, &target)?;
            Ok((name.clone(), Field::new(table, &target)?))
        };
        let metric =
            |name: &String| Metric::new(table, name).map_err(|error| error.at(format_args!("metric {}", quoted(name))));
        Ok(Self {
            group_by: group_by.iter().map(group).collect::<Result<_>>().map_err(|error| error.at("group_by"))?,
            metrics: metrics.iter().map(metric).collect::<Result<_>>()?,
        })
    }

    /// A row for each group, in order and with NULL last; without `group_by`, exactly one.
    pub fn finish(&self, Groups { mut groups, .. }: Groups) -> Result<RecordBatch> {
        if self.group_by.is_empty() {
            groups.entry(Vec::new()).or_insert_with(|| self.start());
        }
        let group_columns = self.group_by.iter().map(|(name, field)| match field.column.ty {
            ColumnType::StringList => (name, ColumnType::String),
            ty => (name, ty),
        });
        let columns: Vec<_> =
            group_columns.chain(self.metrics.iter().map(|metric| (&metric.name, metric.result_type()))).collect();
        let mut cells = vec![Vec::new(); columns.len()];
        for (group, states) in groups {
            let results = self.metrics.iter().zip(states).map(|(metric, state)| metric.finish(state));
            for ((value, cells), (_, ty)) in group.into_iter().map(Ok).chain(results).zip(&mut cells).zip(&columns) {
                cells.push(match value? {
                    value if *ty == ColumnType::Json && !value.is_null() => Value::Json(json_text(value)),
                    value => value,
                });
            }
        }
        let arrays = columns.iter().zip(&cells).map(|((_, ty), cells)| Value::to_array(*ty, cells));
        let schema = Schema::new(columns.iter().map(|(name, ty)| ty.field(name)).collect::<Vec<_>>());
        Ok(RecordBatch::try_new(Arc::new(schema), arrays.collect::<Result<_>>()?)?)
    }

    pub(super) fn run(&self, selector: &mut Selector<'_>) -> Result<Groups, ReadError> {
        let mut grouper = Grouper {
            aggregation: self,
            numbers: HashMap::default(),
            groups: Vec::new(),
            bytes: ReplyBytes::default(),
        };
        let reader = selector.reader;
        selector.for_each(|_, selected| grouper.add(&selected, || reader.check_cancelled()))?;
        Ok(Groups { groups: grouper.groups.into_iter().collect(), bytes: grouper.bytes.0 })
    }

    fn start(&self) -> Vec<State> {
        self.metrics.iter().map(Metric::start).collect()
    }
}

impl Groups {
    pub fn merge(&mut self, other: Self) -> Result<()> {
        let mut bytes = ReplyBytes(self.bytes);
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
        self.bytes = bytes.0;
        check_count(self.groups.len())
    }
}

/// One shard's groups while they are being filled.
struct Grouper<'a> {
    aggregation: &'a Aggregation,
    /// From the identity of a group's values to its place in `groups`.
    numbers: HashMap<Vec<u8>, usize>,
    groups: Vec<(Vec<Value>, Vec<State>)>,
    bytes: ReplyBytes,
}

impl Grouper<'_> {
    fn add(&mut self, selected: &Selected<'_>, go_on: impl Fn() -> Result<(), ReadError>) -> Result<(), ReadError> {
        let (Aggregation { group_by, metrics }, source, block) = (self.aggregation, selected.source, selected.block);
        let keys = group_by.iter().map(|(_, field)| field.open(source, block)).collect::<Result<Vec<_>, _>>()?;
        let inputs =
            metrics.iter().map(|metric| metric.field.as_ref().map(|field| field.open(source, block)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let (mut choices, mut identity) = (vec![Vec::new(); keys.len()], Vec::new());
        for place in selected.places.rows().map(|place| place as usize) {
            keys.iter().zip(&mut choices).for_each(|(key, choices)| key.spread(place, choices));
            // A row belongs to each combination of its lists' elements, and those are all different groups.
            let combinations = choices.iter().fold(1_usize, |count, choices| count.saturating_mul(choices.len()));
            if combinations > 1 {
                check_count(combinations)?;
                go_on()?;
            }
            for combination in 0..combinations {
                let group = self.group(pick(&choices, combination), &mut identity)?;
                for (state, input) in self.groups[group].1.iter_mut().zip(&inputs) {
                    self.bytes.remove(state.bytes());
                    state.add(input.as_ref(), place);
                    self.bytes.add(state.bytes(), "groups")?;
                }
            }
        }
        Ok(())
    }

    /// The place of the group of these values, which is added if it is new.
    fn group<'v>(
        &mut self,
        values: impl Iterator<Item = &'v Scalar<'v>> + Clone,
        identity: &mut Vec<u8>,
    ) -> Result<usize> {
        identity.clear();
        values.clone().for_each(|value| field::push_identity(value, identity));
        if let Some(&number) = self.numbers.get(identity) {
            return Ok(number);
        }
        check_count(self.groups.len() + 1)?;
        let (group, states): (Vec<_>, _) =
            (values.cloned().map(Scalar::into_value).collect(), self.aggregation.start());
        self.bytes.add(group_bytes(&group, &states), "groups")?;
        self.numbers.insert(identity.clone(), self.groups.len());
        self.groups.push((group, states));
        Ok(self.groups.len() - 1)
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
        Value::Json(text) => return text,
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
