//! Lockstep's expression language. SQL text becomes an [`Expression`], which gives a value for each row, or a
//! [`Filter`], which can also be tested against a block's statistics, looked up in a value index and projected onto
//! the key.
//!
//! Text becomes tokens (`token`), a syntax tree (`parse`, `syntax`) and a typed tree (`bind`, `expr`). `row` evaluates that for
//! one row, with the help of `function`, `time`, `like` and `json`, and `vectorised` is its fast twin for filters.
//! What pruning needs is distilled once into a [`Condition`]. An [`Update`] (`update`) fits values to columns, and
//! refuses a `fault`, such as an overflow, that is NULL elsewhere.
//!
//! Invariant: compiling and evaluating depend on their arguments alone, so a filter can run while a log
//! entry is applied. No tree is deeper than a small multiple of the nesting limit, however long the text.

mod bind;
mod condition;
mod expr;
mod expression;
mod fault;
mod function;
pub mod json;
mod like;
mod parse;
mod row;
mod scalar;
mod shards;
mod syntax;
#[cfg(test)]
mod tests;
mod time;
mod token;
mod update;
mod vectorised;

use arrow_array::ArrayRef;
use lockstep_model::{Column, Params, Result, RowMask, ShardId, Table};

pub use bind::{Bound, NOW, constant_as};
pub use condition::{Condition, Test, Zone, after_prefix};
pub use expression::{Expression, Rank, Ranks};
use json::Integers;
pub use scalar::{Cells, Scalar};
pub use update::{NewCells, Update};

#[derive(Clone, Debug)]
pub struct Filter {
    expr: expr::Expr,
    columns: Vec<Column>,
    condition: Condition,
    bound: Bound,
    integers: Integers,
}

impl Filter {
    /// Parses `sql`, binds its parameters and checks its types. An error names the position and the cause.
    pub fn compile(table: &Table, sql: &str, params: &Params) -> Result<Self> {
        let mut binder = bind::Binder::new(table, params, &[]);
        let expr = binder.compile("filter", sql, bind::Binder::predicate)?;
        let bind::Binder { columns, bound, .. } = binder;
        Ok(Self {
            condition: Condition::of(&expr, &columns),
            expr,
            columns,
            bound,
            integers: Integers::at(table.level),
        })
    }

    /// The shards that can hold a match, ascending, or `None` for all of them. Never empty: a filter that
    /// no key can pass names the first shard, so that a request always has a shard to answer it.
    pub fn shards(&self, table: &Table) -> Option<Vec<ShardId>> {
        let shards = shards::project(&self.condition, table)?;
        Some(if shards.is_empty() { vec![ShardId(0)] } else { shards.into_iter().collect() })
    }

    /// The columns that the filter reads, each once.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub fn bound(&self) -> &Bound {
        &self.bound
    }

    /// What statistics and indexes can know about the rows that pass.
    pub fn condition(&self) -> &Condition {
        &self.condition
    }

    /// Those of `rows` for which the filter is true. `arrays` has one array for each of [`Filter::columns`],
    /// as long as the universe of `rows`.
    pub fn select(&self, arrays: &[ArrayRef], rows: RowMask) -> RowMask {
        vectorised::select(&self.expr, true, &self.cells(arrays), rows)
    }

    /// Whether the filter is true for one row: the slow, obvious twin of [`Filter::select`].
    pub fn matches(&self, arrays: &[ArrayRef], row: usize) -> bool {
        row::evaluate(&self.expr, &self.cells(arrays), row, &Ranks::NONE).truth() == Some(true)
    }

    fn cells<'a>(&self, arrays: &'a [ArrayRef]) -> Vec<Cells<'a>> {
        self.columns.iter().zip(arrays).map(|(column, array)| Cells::new(array, column.ty, self.integers)).collect()
    }
}
