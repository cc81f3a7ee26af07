//! An expression that gives a value for each row: to score, sort, group or count by.

use lockstep_model::{Column, ColumnType, DISTANCE_COLUMN, Params, Result, SCORE_COLUMN, TEXT_SCORE_COLUMN, Table};

use crate::bind::Binder;
use crate::expr::Expr;
use crate::{Bound, Cells, Scalar, row};

/// A number that a search gives a row, and that an expression may use as it does a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    Score,
    TextScore,
    Distance,
}

impl Rank {
    pub const ALL: [Self; 3] = [Self::Score, Self::TextScore, Self::Distance];

    pub fn name(self) -> &'static str {
        match self {
            Self::Score => SCORE_COLUMN,
            Self::TextScore => TEXT_SCORE_COLUMN,
            Self::Distance => DISTANCE_COLUMN,
        }
    }
}

/// One row's value for each of [`Rank::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ranks(pub [Option<f64>; 3]);

impl Ranks {
    pub const NONE: Self = Self([None; 3]);

    pub fn get(&self, rank: Rank) -> Option<f64> {
        self.0[rank as usize]
    }

    pub fn with(mut self, rank: Rank, value: Option<f64>) -> Self {
        self.0[rank as usize] = value;
        self
    }
}

#[derive(Clone, Debug)]
pub struct Expression {
    expr: Expr,
    ty: ColumnType,
    columns: Vec<Column>,
    bound: Bound,
}

impl Expression {
    /// As [`Filter::compile`](crate::Filter::compile). The expression may use `ranks`.
    pub fn compile(table: &Table, sql: &str, params: &Params, ranks: &[Rank]) -> Result<Self> {
        let mut binder = Binder::new(table, params, ranks);
        let (expr, ty) = binder.compile("expression", sql, Binder::value)?;
        Ok(Self { expr, ty, columns: binder.columns, bound: binder.bound })
    }

    /// The type of its values: `json` if their kind differs from row to row.
    pub fn ty(&self) -> ColumnType {
        self.ty
    }

    /// The columns that it reads, each once.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub fn bound(&self) -> &Bound {
        &self.bound
    }

    /// `cells` has the cells of each of [`Expression::columns`].
    pub fn evaluate<'a>(&'a self, cells: &[Cells<'a>], row: usize, ranks: &Ranks) -> Scalar<'a> {
        row::evaluate(&self.expr, cells, row, ranks)
    }
}
