//! One metric of an aggregate, such as `sum(price)`, and its running state for one group.
//!
//! Invariant: states are exact, so merging them in any order gives the same result.

use lockstep_filter::{Ranks, Scalar};
use lockstep_model::{Column, ColumnType, Error, FeatureLevel, Result, Table, Target, Value, nearest_hint, quoted};
use serde::{Deserialize, Serialize};

use super::exact_sum::ExactSum;
use super::field::{self, BlockField, Field};
use super::{Counts, FilterText, Operand, Resolved, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Function {
    Count,
    Sum,
    Avg,
    Min,
    Max,
    CountDistinct,
}

const FUNCTIONS: [(&str, Function); 5] = [
    ("count", Function::Count),
    ("sum", Function::Sum),
    ("avg", Function::Avg),
    ("min", Function::Min),
    ("max", Function::Max),
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metric {
    /// As the user wrote it.
    pub name: String,
    function: Function,
    /// `None` for `count(*)`.
    pub field: Option<Input>,
}

/// What an aggregate groups by or measures. It has no tag, since the first release sends the first form bare.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Input {
    Stored { column: Column, path: Vec<String> },
    Computed { expression: FilterText, ty: ColumnType },
}

impl Input {
    pub fn new(table: &Table, Resolved { operand, ty, .. }: Resolved<'_>) -> Result<Self> {
        match operand {
            Operand::Stored(Target { column, path, .. }) => {
                Ok(Self::Stored { column: field::column_of(table, column)?.clone(), path })
            }
            Operand::Computed(expression) => Ok(Self::Computed { expression, ty }),
            Operand::Ranges { .. } => Err(Error::internal("only a facet has ranges")),
        }
    }

    pub fn ty(&self) -> ColumnType {
        match self {
            Self::Stored { column: Column { ty, .. }, .. } | Self::Computed { ty, .. } => *ty,
        }
    }

    pub fn field(&self, table: &Table) -> Result<Field> {
        match self {
            Self::Stored { column, path } => Field::stored(table, &Target::at_keys(column.id, path.clone())),
            Self::Computed { expression, .. } => Field::new(table, &Operand::Computed(expression.clone())),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum State {
    Count(u64),
    /// `floats` is `None` while every number has been an integer.
    Sum {
        count: u64,
        ints: i128,
        floats: Option<ExactSum>,
    },
    Min(Value),
    Max(Value),
    Distinct(Box<Counts>),
}

impl Metric {
    pub fn new(scope: &mut Scope<'_>, name: &str) -> Result<Self> {
        let Some((function, argument)) = name.trim().strip_suffix(')').and_then(|call| call.split_once('(')) else {
            return Err(Error::invalid_argument("expected a call such as count(*) or sum(price)"));
        };
        let (table, function, mut argument) = (scope.table, function.trim(), argument.trim());
        let Some(&(_, mut function)) = FUNCTIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(function)) else {
            let hint = nearest_hint(function, FUNCTIONS.map(|(known, _)| known));
            let cause = format!("unknown function {}; expected count, sum, avg, min or max{hint}", quoted(function));
            return Err(Error::invalid_argument(cause));
        };
        if (function, argument) == (Function::Count, "*") {
            return Ok(Self { name: name.to_owned(), function, field: None });
        }
        if let Some(rest) = after_distinct(argument).filter(|_| table.target(argument).is_err()) {
            if function != Function::Count {
                return Err(Error::invalid_argument("only count takes DISTINCT"));
            }
            table.level.allow(FeatureLevel::SECOND, "count(distinct …)")?;
            (function, argument) = (Function::CountDistinct, rest);
        }
        let unquoted = argument.strip_prefix('"').and_then(|inner| inner.strip_suffix('"'));
        let input = scope.operand(unquoted.filter(|name| table.target(name).is_ok()).unwrap_or(argument), &[]);
        // In `sum(a) / count(*)`, what looks like the argument closes before it opens.
        let closes_early = argument.find(')').is_some_and(|end| !argument[..end].contains('('));
        let several = || Error::invalid_argument("a metric is one call, such as sum(a / b); ask for each of several");
        let input = input.map_err(|error| if closes_early { several() } else { error })?;
        let input = match function {
            Function::Count => input,
            Function::CountDistinct => input.countable()?,
            Function::Sum | Function::Avg => input.numeric()?,
            Function::Min | Function::Max => input.sortable()?,
        };
        Ok(Self { name: name.to_owned(), function, field: Some(Input::new(table, input)?) })
    }

    pub fn result_type(&self) -> ColumnType {
        match (self.function, &self.field) {
            (Function::Count | Function::CountDistinct, _) | (_, None) => ColumnType::Int64,
            (Function::Avg, _) => ColumnType::Float64,
            (_, Some(field)) => field.ty(),
        }
    }

    /// The state of no rows.
    pub fn start(&self) -> State {
        match self.function {
            Function::Count => State::Count(0),
            Function::Sum | Function::Avg => State::Sum { count: 0, ints: 0, floats: None },
            Function::Min => State::Min(Value::Null),
            Function::Max => State::Max(Value::Null),
            Function::CountDistinct => State::Distinct(Box::default()),
        }
    }

    pub fn finish(&self, state: State) -> Result<Value> {
        let overflow = |ty| Error::invalid_argument(format!("{}: the total does not fit in {ty}", quoted(&self.name)));
        match state {
            State::Count(count) => Ok(Value::Int(count as i64)),
            State::Distinct(values) => Ok(Value::Int(values.distinct() as i64)),
            State::Min(value) | State::Max(value) => Ok(value),
            State::Sum { count: 0, .. } => Ok(Value::Null),
            State::Sum { ints, floats: None, .. } if self.function == Function::Sum => {
                i64::try_from(ints).map(Value::Int).map_err(|_| overflow(ColumnType::Int64))
            }
            State::Sum { count, ints, floats } => {
                let mut sum = floats.unwrap_or_default();
                sum.add_int(ints);
                let divisor = if self.function == Function::Avg { count } else { 1 };
                sum.divided_by(divisor).map(Value::Float).ok_or_else(|| overflow(ColumnType::Float64))
            }
        }
    }
}

/// What follows the keyword, if `argument` starts with it.
fn after_distinct(argument: &str) -> Option<&str> {
    let (keyword, rest) = argument.split_at_checked("distinct".len())?;
    let is_whole_word = rest.starts_with(|next: char| next.is_whitespace() || next == '(');
    (keyword.eq_ignore_ascii_case("distinct") && is_whole_word).then(|| rest.trim_start())
}

impl State {
    /// Counts in one row. `input` is `None` for `count(*)`. A sum passes over a JSON value that is not a number.
    #[inline]
    pub fn add(&mut self, input: Option<&BlockField<'_>>, place: usize) {
        let value = &match (&self, input) {
            (_, None) => Scalar::Opaque,
            (Self::Min(_) | Self::Max(_) | Self::Distinct(_), Some(input)) => input.get(place, &Ranks::NONE),
            (_, Some(input)) => input.raw(place),
        };
        match (self, value) {
            (_, Scalar::Null) => {}
            (Self::Count(count), _) => *count += 1,
            (Self::Sum { count, ints, .. }, Scalar::Int(number)) => {
                *count += 1;
                *ints += i128::from(*number);
            }
            (Self::Sum { count, floats, .. }, _) if let Some(number) = value.as_float() => {
                *count += 1;
                floats.get_or_insert_default().add_float(number);
            }
            (Self::Distinct(values), _) => values.add_row(field::to_value(value.clone())),
            (Self::Min(best), _) if field::cmp_directed(value, best, false).is_lt() => {
                *best = field::to_value(value.clone())
            }
            (Self::Max(best), _) if field::cmp_directed(value, best, true).is_lt() => {
                *best = field::to_value(value.clone())
            }
            _ => {}
        }
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        match (self, other) {
            (Self::Count(count), Self::Count(more)) => *count += more,
            (Self::Sum { count, ints, floats }, Self::Sum { count: more, ints: more_ints, floats: more_floats }) => {
                *count += more;
                *ints += more_ints;
                if let Some(more_floats) = more_floats {
                    floats.get_or_insert_default().merge(&more_floats);
                }
            }
            (Self::Min(best), Self::Min(other)) if other.cmp_directed(best, false).is_lt() => *best = other,
            (Self::Max(best), Self::Max(other)) if other.cmp_directed(best, true).is_lt() => *best = other,
            (Self::Distinct(values), Self::Distinct(more)) => values.merge(*more)?,
            (Self::Min(_), Self::Min(_)) | (Self::Max(_), Self::Max(_)) => {}
            _ => return Err(Error::internal("two shards computed different metrics")),
        }
        Ok(())
    }

    /// About what it takes in memory.
    #[inline]
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Count(_) => 0,
                Self::Distinct(values) => size_of::<Counts>() + values.bytes(),
                Self::Sum { floats, .. } => floats.as_ref().map_or(0, ExactSum::heap_bytes),
                Self::Min(value) | Self::Max(value) => value.bytes(),
            }
    }
}
