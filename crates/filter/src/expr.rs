//! The typed tree, and the meaning of each operator on single values.
//!
//! Invariant: no subtree is shared or copied, and chains are lists, so the work for a row is linear in the text.

use std::cmp::Ordering;
use std::sync::Arc;

use lockstep_model::Value;

use crate::function::Function;
use crate::json::Step;
use crate::like::Pattern;
use crate::time::{self, Interval};
use crate::{Rank, Scalar};

#[derive(Clone, Debug)]
pub(crate) enum Expr {
    Literal(Value),
    Interval(Interval),
    Field(Field),
    Rank(Rank),
    /// The rest of a path, from its first `[…]` on.
    Descend(Field, Vec<Step>),
    /// Left to right.
    Arithmetic(Box<Expr>, Vec<(Arithmetic, Expr)>),
    Call(Function, Vec<Expr>),
    /// As [`Syntax::Case`](crate::syntax::Syntax::Case), where each `WHEN` must equal the subject.
    Case(Box<Expr>, Vec<(Expr, Expr)>, Box<Expr>),
    Not(Box<Expr>),
    Join(Junction, Vec<Expr>),
    IsNull(Box<Expr>),
    /// `IS TRUE` or `IS FALSE`, which is never unknown.
    Is(Box<Expr>, bool),
    /// One subject against several operands: a comparison, `BETWEEN`, or `IN` over expressions.
    Compare(Box<Expr>, Junction, Vec<(Comparison, Expr)>),
    In(Box<Expr>, Set),
    /// `(a, b) IN (…)`, with rows of constants in ascending order.
    RowIn(Vec<Expr>, Vec<Vec<Value>>),
    Like(Box<Expr>, Pattern),
    /// `LIKE` with a pattern that differs from row to row, and its escape character.
    LikeEach(Box<Expr>, Box<Expr>, Option<char>),
    HasAny(Box<Expr>, Set),
    HasAll(Box<Expr>, Set),
    /// `array_contains` with an element that differs from row to row.
    Contains(Box<Expr>, Box<Expr>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Field {
    /// The column's place among those that the filter reads.
    pub slot: usize,
    pub path: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Junction {
    And,
    Or,
}

impl Junction {
    /// Whether every part must have the truth value `truth` for the whole to have it; if not, one is enough.
    pub fn needs_all(self, truth: bool) -> bool {
        (self == Self::And) == truth
    }

    pub fn combine(self, parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
        let decisive = self == Self::Or;
        let mut result = Some(!decisive);
        for part in parts {
            match part {
                Some(truth) if truth == decisive => return part,
                Some(_) => {}
                None => result = None,
            }
        }
        result
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Comparison {
    #[inline]
    pub fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Eq => ordering.is_eq(),
            Self::Ne => ordering.is_ne(),
            Self::Lt => ordering.is_lt(),
            Self::Le => ordering.is_le(),
            Self::Gt => ordering.is_gt(),
            Self::Ge => ordering.is_ge(),
        }
    }

    /// The comparison that is true where this one is `truth`.
    pub fn being(self, truth: bool) -> Self {
        match self {
            _ if truth => self,
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Lt => Self::Ge,
            Self::Le => Self::Gt,
            Self::Gt => Self::Le,
            Self::Ge => Self::Lt,
        }
    }

    /// The same comparison with its sides exchanged.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Eq | Self::Ne => self,
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Arithmetic {
    /// NULL on overflow, on division by zero, and for operands that the operator does not take.
    pub fn apply(self, left: &Scalar<'_>, right: &Scalar<'_>) -> Scalar<'static> {
        let result = match (left, right) {
            (Scalar::Int(a), Scalar::Int(b)) => self.on_ints(*a, *b).map(Scalar::Int),
            (Scalar::Timestamp(_) | Scalar::Interval(_), _) | (_, Scalar::Interval(_)) => {
                time::calculate(left, self, right)
            }
            _ => left.as_float().zip(right.as_float()).and_then(|(a, b)| self.on_floats(a, b)).map(Scalar::Float),
        };
        result.unwrap_or(Scalar::Null)
    }

    #[inline]
    pub fn on_ints(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
            // The remainder of i64::MIN by −1 is 0, though the quotient overflows.
            Self::Remainder => (b != 0).then(|| a.wrapping_rem(b)),
        }
    }

    #[inline]
    pub fn on_floats(self, a: f64, b: f64) -> Option<f64> {
        let result = match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder => a % b,
        };
        result.is_finite().then_some(result)
    }
}

/// The constants of an `IN` list.
#[derive(Clone, Debug)]
pub(crate) struct Set {
    /// Ascending and distinct, without NULL.
    pub values: Arc<[Value]>,
    pub has_null: bool,
}

impl Set {
    pub fn new(mut values: Vec<Value>) -> Self {
        values.sort_unstable();
        values.dedup();
        let has_null = values.pop_if(|value| value.is_null()).is_some();
        Self { values: values.into(), has_null }
    }

    #[inline]
    pub fn has(&self, value: &Scalar<'_>) -> bool {
        self.position(value).is_some()
    }

    #[inline]
    pub fn position(&self, value: &Scalar<'_>) -> Option<usize> {
        self.values.binary_search_by(|member| value.cmp_total(member).reverse()).ok()
    }

    /// The `OR` of comparing `value` with each member, for a set that is not empty.
    pub fn test(&self, value: &Scalar<'_>) -> Option<bool> {
        if self.has(value) {
            return Some(true);
        }
        // Kinds never interleave, so the two ends speak for every member.
        let comparable = |member: Option<&Value>| member.is_some_and(|member| value.compare(&member.into()).is_some());
        (!self.has_null && comparable(self.values.first()) && comparable(self.values.last())).then_some(false)
    }
}
