//! Evaluates an expression for one row. This is the definition of the language: short enough to check by
//! eye, used to fold constants, and the twin that vectorised evaluation is tested against.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use lockstep_model::Value;

use crate::expr::{Expr, Junction, Set};
use crate::like::Pattern;
use crate::{Cells, Ranks, Scalar};

pub(crate) fn evaluate<'a>(expr: &'a Expr, columns: &[Cells<'a>], row: usize, ranks: &Ranks) -> Scalar<'a> {
    let value = |expr| evaluate(expr, columns, row, ranks);
    match expr {
        Expr::Literal(literal) => literal.into(),
        Expr::Interval(interval) => Scalar::Interval(*interval),
        Expr::Field(field) => columns[field.slot].get(row, &field.path),
        Expr::Rank(rank) => ranks.get(*rank).and_then(Scalar::finite).unwrap_or(Scalar::Null),
        Expr::Descend(field, steps) => columns[field.slot].get(row, &field.path).descend(steps),
        Expr::Arithmetic(first, rest) => {
            rest.iter().fold(value(first), |left, (operator, right)| operator.apply(&left, &value(right)))
        }
        Expr::Call(function, arguments) => function.apply(arguments.iter().map(value)),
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

fn equal(a: &Scalar<'_>, b: &Scalar<'_>) -> Option<bool> {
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

/// Replaces an operation on constants by its result.
pub(crate) fn fold(expr: Expr) -> Expr {
    let literal = |expr: &Expr| matches!(expr, Expr::Literal(_) | Expr::Interval(_));
    let constant = match &expr {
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
    };
    if !constant {
        return expr;
    }
    match evaluate(&expr, &[], 0, &Ranks::NONE) {
        Scalar::Interval(interval) => Expr::Interval(interval),
        value => Expr::Literal(value.into_value()),
    }
}
