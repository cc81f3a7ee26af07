//! Evaluates an expression for one row. This is the definition of the language: short enough to check by
//! eye, used to fold constants, and the twin that vectorised evaluation is tested against.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::BTreeSet;

use lockstep_model::Value;

use crate::expr::{Expr, Junction, Set};
use crate::fault::Fault;
use crate::like::Pattern;
use crate::{Cells, Rank, Ranks, Scalar};

/// What an evaluation has beside the row.
pub(crate) trait Context {
    fn rank(&self, _: Rank) -> Option<f64> {
        None
    }

    /// An operation gave NULL, and `fault` can say why. A query never asks.
    fn note_null(&self, _fault: impl FnOnce() -> Option<Fault>) {}
}

impl Context for Ranks {
    fn rank(&self, rank: Rank) -> Option<f64> {
        self.get(rank)
    }
}

#[derive(Default)]
struct FirstFault(Cell<Option<Fault>>);

impl Context for FirstFault {
    fn note_null(&self, fault: impl FnOnce() -> Option<Fault>) {
        self.0.set(self.0.get().or_else(fault));
    }
}

/// Fails if any part that is evaluated has a fault, even one whose NULL a `coalesce` would cover.
pub(crate) fn evaluate_strictly<'a>(expr: &'a Expr, columns: &[Cells<'a>], row: usize) -> Result<Scalar<'a>, Fault> {
    let fault = FirstFault::default();
    let value = evaluate(expr, columns, row, &fault);
    fault.0.get().map_or(Ok(value), Err)
}

pub(crate) fn evaluate<'a>(expr: &'a Expr, columns: &[Cells<'a>], row: usize, context: &impl Context) -> Scalar<'a> {
    let value = |expr| evaluate(expr, columns, row, context);
    match expr {
        Expr::Literal(literal) => literal.into(),
        Expr::Interval(interval) => Scalar::Interval(*interval),
        Expr::Field(field) => columns[field.slot].get(row, &field.path),
        Expr::Rank(rank) => context.rank(*rank).and_then(Scalar::finite).unwrap_or(Scalar::Null),
        Expr::Descend(field, steps) => columns[field.slot].get(row, &field.path).descend(steps),
        Expr::Arithmetic(first, rest) => rest.iter().fold(value(first), |left, (operator, right)| {
            let right = value(right);
            let result = operator.apply(&left, &right);
            if result.is_null() {
                context.note_null(|| Fault::of_arithmetic(&left, *operator, &right));
            }
            result
        }),
        Expr::Call(function, arguments) => {
            let mut nulls = 0;
            let values = arguments.iter().map(value).inspect(|value| nulls += usize::from(value.is_null()));
            let result = function.apply(values);
            if result.is_null() {
                context.note_null(|| Fault::of_call(*function, arguments.len(), nulls));
            }
            result
        }
        Expr::Case(subject, branches, otherwise) => {
            let subject = value(subject);
            let chosen = branches.iter().find(|(when, _)| equal(&subject, &value(when)) == Some(true));
            value(chosen.map_or(&**otherwise, |(_, then)| then))
        }
        _ => test(expr, &value).map_or(Scalar::Null, Scalar::Bool),
    }
}

fn test<'a>(expr: &'a Expr, value: &impl Fn(&'a Expr) -> Scalar<'a>) -> Option<bool> {
    match expr {
        Expr::Not(inner) => value(inner).truth().map(|truth| !truth),
        Expr::Join(junction, parts) => junction.combine(parts.iter().map(|part| value(part).truth())),
        Expr::IsNull(inner) => Some(value(inner).is_null()),
        Expr::Is(inner, truth) => Some(value(inner).truth() == Some(*truth)),
        Expr::Compare(subject, junction, operands) => {
            let subject = value(subject);
            junction.combine(operands.iter().map(|(by, operand)| Some(by.holds(subject.compare(&value(operand))?))))
        }
        Expr::In(subject, set) => set.test(&value(subject)),
        Expr::RowIn(subjects, members) => row_in(&subjects.iter().map(value).collect::<Vec<_>>(), members),
        Expr::Like(subject, pattern) => value(subject).as_str().map(|text| pattern.matches(text)),
        Expr::LikeEach(subject, pattern, escape) => {
            let pattern = value(pattern).as_str().and_then(|pattern| Pattern::new(pattern, *escape));
            value(subject).as_str().zip(pattern).map(|(text, pattern)| pattern.matches(text))
        }
        Expr::HasAny(list, set) => value(list).any_element(|element| set.has(&element)),
        Expr::HasAll(list, set) => has_all(&value(list), set),
        Expr::Contains(list, wanted) => match value(wanted) {
            Scalar::Null => None,
            wanted => value(list).any_element(|element| equal(&element, &wanted) == Some(true)),
        },
        // These give values, and `evaluate` keeps them to itself.
        Expr::Literal(_)
        | Expr::Interval(_)
        | Expr::Field(_)
        | Expr::Rank(_)
        | Expr::Descend(..)
        | Expr::Arithmetic(..)
        | Expr::Call(..)
        | Expr::Case(..) => None,
    }
}

pub(crate) fn equal(a: &Scalar<'_>, b: &Scalar<'_>) -> Option<bool> {
    a.compare(b).map(Ordering::is_eq)
}

fn row_in(subjects: &[Scalar<'_>], members: &[Vec<Value>]) -> Option<bool> {
    let matches = |member: &Vec<Value>| {
        Junction::And.combine(subjects.iter().zip(member).map(|(subject, value)| equal(subject, &value.into())))
    };
    Junction::Or.combine(members.iter().map(matches))
}

fn has_all(list: &Scalar<'_>, set: &Set) -> Option<bool> {
    let mut found = BTreeSet::new();
    list.for_each_element(|element| found.extend(set.position(&element))).then_some(found.len() == set.values.len())
}

fn is_on_constants(expr: &Expr) -> bool {
    let literal = |expr: &Expr| matches!(expr, Expr::Literal(_) | Expr::Interval(_));
    match expr {
        Expr::Literal(_) | Expr::Interval(_) | Expr::Field(_) | Expr::Rank(_) | Expr::Descend(..) => false,
        Expr::Arithmetic(first, rest) => literal(first) && rest.iter().all(|(_, operand)| literal(operand)),
        Expr::Compare(first, _, rest) => literal(first) && rest.iter().all(|(_, operand)| literal(operand)),
        Expr::Join(_, parts) | Expr::Call(_, parts) | Expr::RowIn(parts, _) => parts.iter().all(literal),
        Expr::Case(subject, branches, otherwise) => {
            literal(subject) && literal(otherwise) && branches.iter().all(|(when, then)| literal(when) && literal(then))
        }
        Expr::LikeEach(first, second, _) | Expr::Contains(first, second) => literal(first) && literal(second),
        Expr::Not(inner)
        | Expr::IsNull(inner)
        | Expr::Is(inner, _)
        | Expr::In(inner, _)
        | Expr::Like(inner, _)
        | Expr::HasAny(inner, _)
        | Expr::HasAll(inner, _) => literal(inner),
    }
}

/// As [`fold`], but leaves an operation that has a fault, for the first row that reaches it to find.
pub(crate) fn fold_strictly(expr: Expr) -> Expr {
    if is_on_constants(&expr) && evaluate_strictly(&expr, &[], 0).is_err() { expr } else { fold(expr) }
}

/// Replaces an operation on constants by its result.
pub(crate) fn fold(expr: Expr) -> Expr {
    if !is_on_constants(&expr) {
        return expr;
    }
    match evaluate(&expr, &[], 0, &Ranks::NONE) {
        Scalar::Interval(interval) => Expr::Interval(interval),
        value => Expr::Literal(value.into_value()),
    }
}
