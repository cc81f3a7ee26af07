//! What a filter says about single columns and paths, with every `NOT` worked in: the form that zone maps,
//! value indexes and the choice of shards can use.
//!
//! Invariant: read with [`Condition::Unknown`] as true, the condition holds for every row that passes the
//! filter. Read with it as false, it holds only for rows that pass.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use lockstep_model::{Column, ColumnId, ColumnType, PathStep, Target, Value};

use crate::Scalar;
use crate::expr::{Comparison, Expr, Field, Set};
use crate::like::Pattern;

#[derive(Clone, Debug)]
pub enum Condition {
    /// Only evaluating the filter can tell.
    Unknown,
    /// True if empty.
    All(Vec<Condition>),
    /// False if empty.
    Any(Vec<Condition>),
    Test(Target, Test),
}

#[derive(Clone, Debug)]
pub enum Test {
    Null,
    NotNull,
    /// The value equals one of these, or a `string_list` or a path with `[*]` has one of them. Ascending, without NULL.
    OneOf(Arc<[Value]>),
    /// The value lies between bounds of its own kind. At least one is set.
    Range(Bound<Value>, Bound<Value>),
}

/// What is known about one column in one block. For a `string_list` the bounds are those of its elements.
#[derive(Clone, Copy, Debug)]
pub struct Zone<'a> {
    pub has_nulls: bool,
    pub has_values: bool,
    /// No value is below this one, which need not occur.
    pub min: Option<&'a Value>,
    /// No value is above this one, which need not occur.
    pub max: Option<&'a Value>,
}

impl Condition {
    const TRUE: Self = Self::All(Vec::new());
    const FALSE: Self = Self::Any(Vec::new());

    pub(crate) fn of(expr: &Expr, columns: &[Column]) -> Self {
        Distiller { columns }.being(expr, true)
    }

    /// False only if no row of a block can pass. `zone` gives the block's statistics for a column, if it has any.
    pub fn may_hold<'a>(&self, zone: &impl Fn(ColumnId) -> Option<Zone<'a>>) -> bool {
        match self {
            Self::Unknown => true,
            Self::All(parts) => parts.iter().all(|part| part.may_hold(zone)),
            Self::Any(parts) => parts.iter().any(|part| part.may_hold(zone)),
            Self::Test(target, test) => zone(target.column).is_none_or(|zone| match test {
                // A path can be missing from a document that is there.
                Test::Null => zone.has_nulls || !target.is_column(),
                _ => zone.has_values && test.may_hold_between(zone.min, zone.max),
            }),
        }
    }

    fn join(all: bool, parts: impl IntoIterator<Item = Self>) -> Self {
        let mut flat = Vec::new();
        for part in parts {
            match (part, all) {
                (Self::All(inner), true) | (Self::Any(inner), false) => flat.extend(inner),
                (part, _) => flat.push(part),
            }
        }
        match <[Self; 1]>::try_from(if all { intersect_ranges(flat) } else { flat }) {
            Ok([only]) => only,
            Err(parts) if all => Self::All(parts),
            Err(parts) => Self::Any(parts),
        }
    }

    /// Necessary, but not sufficient.
    fn at_least(self) -> Self {
        Self::All(vec![self, Self::Unknown])
    }
}

impl Test {
    fn may_hold_between(&self, min: Option<&Value>, max: Option<&Value>) -> bool {
        match self {
            Self::Null | Self::NotNull => true,
            Self::OneOf(values) => {
                let first = min.map_or(0, |min| values.partition_point(|value| value < min));
                values.get(first).is_some_and(|value| max.is_none_or(|max| value <= max))
            }
            Self::Range(low, high) => {
                max.is_none_or(|max| admits(low, max, Ordering::Greater))
                    && min.is_none_or(|min| admits(high, min, Ordering::Less))
            }
        }
    }
}

/// Whether `value` is on the `inside` of `bound`.
fn admits(bound: &Bound<Value>, value: &Value, inside: Ordering) -> bool {
    match bound {
        Unbounded => true,
        Included(limit) => value.cmp(limit) != inside.reverse(),
        Excluded(limit) => value.cmp(limit) == inside,
    }
}

fn limit(bound: &Bound<Value>) -> Option<&Value> {
    if let Included(value) | Excluded(value) = bound { Some(value) } else { None }
}

/// Makes one range of `a > 1 AND a < 5`, so that an index reads what lies between and not two halves.
fn intersect_ranges(parts: Vec<Condition>) -> Vec<Condition> {
    let (mut ranges, mut others) = (BTreeMap::new(), Vec::new());
    for part in parts {
        let Condition::Test(target, Test::Range(low, high)) = part else {
            others.push(part);
            continue;
        };
        let range = ranges.entry(target).or_insert((Unbounded, Unbounded));
        let (known, new) = (limit(&range.0).or(limit(&range.1)), limit(&low).or(limit(&high)));
        if known.zip(new).is_some_and(|(known, new)| Scalar::from(known).compare(&new.into()).is_none()) {
            return vec![Condition::FALSE];
        }
        for (bound, new, inside) in [(&mut range.0, low, Ordering::Greater), (&mut range.1, high, Ordering::Less)] {
            if limit(&new).is_some_and(|value| admits(bound, value, inside)) {
                *bound = new;
            }
        }
    }
    ranges
        .into_iter()
        .map(|(target, (low, high))| Condition::Test(target, Test::Range(low, high)))
        .chain(others)
        .collect()
}

struct Distiller<'a> {
    columns: &'a [Column],
}

impl Distiller<'_> {
    /// The condition for `expr` to have the truth value `truth`.
    fn being(&self, expr: &Expr, truth: bool) -> Condition {
        match expr {
            Expr::Literal(value) if *value == Value::Bool(truth) => Condition::TRUE,
            Expr::Literal(_) => Condition::FALSE,
            Expr::Not(inner) => self.being(inner, !truth),
            Expr::Join(junction, parts) => {
                Condition::join(junction.needs_all(truth), parts.iter().map(|part| self.being(part, truth)))
            }
            Expr::Is(inner, value) if truth => self.being(inner, *value),
            Expr::RowIn(subjects, members) if truth => self.on_row(subjects, members),
            Expr::IsNull(subject)
            | Expr::Compare(subject, ..)
            | Expr::In(subject, _)
            | Expr::Like(subject, _)
            | Expr::HasAll(subject, _)
            | Expr::HasAny(subject, _) => match &**subject {
                Expr::Field(field) => self.on_field(field, &[], expr, truth),
                Expr::Descend(field, steps) if self.columns[field.slot].ty == ColumnType::Json => {
                    self.on_field(field, steps, expr, truth)
                }
                _ => Condition::Unknown,
            },
            _ => Condition::Unknown,
        }
    }

    /// Each column by itself must have one of its values.
    fn on_row(&self, subjects: &[Expr], members: &[Vec<Value>]) -> Condition {
        let columns = subjects.iter().enumerate().filter_map(|(at, subject)| {
            let Expr::Field(Field { slot, path }) = subject else { return None };
            let values = Set::new(members.iter().map(|member| member[at].clone()).collect()).values;
            Some(Condition::Test(Target::at_keys(self.columns[*slot].id, path.clone()), Test::OneOf(values)))
        });
        Condition::join(true, columns).at_least()
    }

    fn on_field(&self, field: &Field, steps: &[PathStep], expr: &Expr, truth: bool) -> Condition {
        let column = &self.columns[field.slot];
        let target = Target { column: column.id, path: field.path.clone(), steps: steps.to_vec() };
        let test = |test| Condition::Test(target.clone(), test);
        let takes_every = steps.contains(&PathStep::Every);
        let is_list = takes_every || column.ty == ColumnType::StringList;
        match expr {
            Expr::HasAny(_, set) if truth && is_list => test(Test::OneOf(set.values.clone())),
            Expr::HasAll(_, set) if truth && is_list && !set.values.is_empty() => {
                Condition::join(true, set.values.iter().map(|value| test(Test::OneOf([value.clone()].into()))))
            }
            // An index of the elements cannot tell an empty list from none.
            _ if takes_every => Condition::Unknown,
            Expr::IsNull(_) => test(if truth { Test::Null } else { Test::NotNull }),
            Expr::Compare(_, junction, operands) => {
                let parts = operands.iter().map(|(comparison, operand)| match operand {
                    Expr::Literal(value) => compare(comparison.being(truth), value, test),
                    _ => Condition::Unknown,
                });
                Condition::join(junction.needs_all(truth), parts)
            }
            Expr::In(_, set) if truth => test(Test::OneOf(set.values.clone())),
            Expr::In(_, set) if set.has_null => Condition::FALSE,
            Expr::Like(_, pattern) if truth && pattern.is_prefix() => test(prefix_range(pattern)),
            Expr::Like(_, pattern) if truth && !pattern.prefix().is_empty() => test(prefix_range(pattern)).at_least(),
            _ => test(Test::NotNull).at_least(),
        }
    }
}

fn compare(comparison: Comparison, value: &Value, test: impl Fn(Test) -> Condition) -> Condition {
    let below = |bound| test(Test::Range(Unbounded, bound));
    let above = |bound| test(Test::Range(bound, Unbounded));
    let value = value.clone();
    match comparison {
        _ if value.is_null() => Condition::FALSE,
        Comparison::Eq => test(Test::OneOf([value].into())),
        Comparison::Ne => Condition::Any(vec![below(Excluded(value.clone())), above(Excluded(value))]),
        Comparison::Lt => below(Excluded(value)),
        Comparison::Le => below(Included(value)),
        Comparison::Gt => above(Excluded(value)),
        Comparison::Ge => above(Included(value)),
    }
}

fn prefix_range(pattern: &Pattern) -> Test {
    let end = after_prefix(pattern.prefix()).map_or(Unbounded, |end| Excluded(end.into()));
    Test::Range(Included(pattern.prefix().into()), end)
}

/// The least string that is above every string that starts with `prefix`, if there is one.
pub fn after_prefix(prefix: &str) -> Option<String> {
    let mut end = prefix.trim_end_matches(char::MAX).to_owned();
    let last = end.pop()?;
    end.extend((last..=char::MAX).nth(1));
    Some(end)
}
