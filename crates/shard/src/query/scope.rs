//! Resolves what one request writes as text: its filters, and what it sorts, groups and counts by.
//!
//! Invariant: a string that names a column or a JSON path is never read as an expression.

use std::sync::Arc;

use lockstep_filter::{Bound, Expression, Filter, NOW, Rank, Scalar};
use lockstep_model::{ColumnId, ColumnType, Error, FeatureLevel, Params, Result, Table, Value, limits, quoted};

use super::field::column_of;
use super::{FilterText, Operand};
use crate::Resources;

pub struct Scope<'a> {
    pub table: &'a Table,
    resources: &'a Resources,
    params: Params,
    /// The columns that the expressions so far read.
    pub columns: Vec<ColumnId>,
    /// What `now()` stands for, once something has used it.
    pub now: Option<i64>,
    bound_bytes: usize,
}

/// An operand, with what the request called it.
pub struct Resolved<'t> {
    text: &'t str,
    pub operand: Operand,
    pub ty: ColumnType,
}

/// A request's parameters as the table's shards may get them, with the time for `now()`.
pub fn bind_params(table: &Table, mut params: Params, now: i64) -> Params {
    fn round(value: &mut Value) {
        match value {
            Value::BigInt(_) => *value = Value::Float(Scalar::from(&*value).as_float().unwrap_or(f64::INFINITY)),
            Value::List(values) => values.iter_mut().for_each(round),
            _ => {}
        }
    }
    if table.level < FeatureLevel::SECOND {
        params.values_mut().for_each(round);
    }
    params.insert(NOW.to_owned(), Value::Timestamp(now));
    params
}

impl<'a> Scope<'a> {
    pub fn new(resources: &'a Resources, table: &'a Table, params: &Params, now: i64) -> Self {
        let params = bind_params(table, params.clone(), now);
        Self { table, resources, params, columns: Vec::new(), now: None, bound_bytes: 0 }
    }

    /// The request's own filter. It carries the unused parameters too, since the first release's cursors hash them.
    pub fn main_filter(&mut self, sql: &str) -> Result<(Arc<Filter>, FilterText)> {
        let (filter, mut text) = self.filter(sql)?;
        let unused = self.params.iter().filter(|(name, _)| *name != NOW && !filter.bound().names.contains(*name));
        text.params.extend(unused.map(|(name, value)| (name.clone(), value.clone())));
        Ok((filter, text))
    }

    pub fn filter(&mut self, sql: &str) -> Result<(Arc<Filter>, FilterText)> {
        let filter = self.resources.filter(self.table, sql, &self.params)?;
        self.text(sql, filter.bound()).map(|text| (filter, text))
    }

    /// A column, a JSON path, or else an expression.
    pub fn operand<'t>(&mut self, text: &'t str, ranks: &[Rank]) -> Result<Resolved<'t>> {
        match self.table.target(text) {
            Ok(target) => {
                Ok(Resolved { text, ty: column_of(self.table, target.column)?.ty, operand: Operand::Stored(target) })
            }
            Err(unknown) => {
                let is_name = text.chars().all(|next| next.is_alphanumeric() || "_.".contains(next));
                let is_rank = Rank::ALL.iter().any(|rank| rank.name() == text);
                self.expression(text, ranks).map_err(|error| if is_name && !is_rank { unknown } else { error })
            }
        }
    }

    pub fn expression<'t>(&mut self, text: &'t str, ranks: &[Rank]) -> Result<Resolved<'t>> {
        let expression = Expression::compile(self.table, text, &self.params, ranks)?;
        self.columns.extend(expression.columns().iter().map(|column| column.id));
        Ok(Resolved { text, ty: expression.ty(), operand: Operand::Computed(self.text(text, expression.bound())?) })
    }

    fn text(&mut self, sql: &str, bound: &Bound) -> Result<FilterText> {
        self.bound_bytes += bound.bytes;
        if self.bound_bytes > limits::REQUEST_BYTES {
            let most = limits::REQUEST_BYTES >> 20;
            return Err(Error::too_large(format!("with their parameters filled in, the expressions pass {most} MiB")));
        }
        let used = bound.names.iter().filter_map(|name| self.params.get_key_value(name));
        let params: Params = used.map(|(name, value)| (name.clone(), value.clone())).collect();
        if let Some(&Value::Timestamp(now)) = params.get(NOW) {
            self.now = Some(now);
        }
        Ok(FilterText { sql: sql.to_owned(), params })
    }
}

impl Resolved<'_> {
    /// Refuses a list or a vector.
    pub fn sortable(self) -> Result<Self> {
        self.check("has no order", |ty| ty != ColumnType::StringList && ty.dimensions().is_none())
    }

    /// Refuses a vector.
    pub fn countable(self) -> Result<Self> {
        self.check("cannot be grouped", |ty| ty.dimensions().is_none())
    }

    pub fn numeric(self) -> Result<Self> {
        self.check("is not a number", |ty| matches!(ty, ColumnType::Int64 | ColumnType::Float64 | ColumnType::Json))
    }

    fn check(self, flaw: &str, allowed: impl Fn(ColumnType) -> bool) -> Result<Self> {
        let Self { text, ty, .. } = self;
        allowed(ty)
            .then_some(self)
            .ok_or_else(|| Error::invalid_argument(format!("{} is {ty}, which {flaw}", quoted(text))))
    }
}
