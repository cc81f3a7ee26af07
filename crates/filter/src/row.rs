//! Evaluates an expression for one row. This is the definition of the language: short enough to check by
//! eye, used to fold constants, and the twin that vectorised evaluation is tested against.

use crate::expr::Expr;
use crate::like::Pattern;
use crate::{Cells, Scalar};

pub(crate) fn evaluate<'a>(expr: &'a Expr, columns: &[Cells<'a>], row: usize) -> Scalar<'a> {
    let value = |expr| evaluate(expr, columns, row);
    let truth = match expr {
        Expr::Literal(literal) => return literal.into(),
        Expr::Field(field) => return columns[field.slot].get(row, &field.path),
        Expr::Arithmetic(first, rest) => {
            return rest.iter().fold(value(first), |left, (operator, right)| operator.apply(&left, &value(right)));
        }
        Expr::Call(function, argument) => return function.apply(&value(argument)),
        Expr::Not(inner) => value(inner).truth().map(|truth| !truth),
        Expr::Join(junction, parts) => junction.combine(parts.iter().map(|part| value(part).truth())),
        Expr::IsNull(inner) => Some(value(inner).is_null()),
        Expr::Is(inner, truth) => Some(value(inner).truth() == Some(*truth)),
        Expr::Compare(subject, junction, operands) => {
            let subject = value(subject);
            junction.combine(operands.iter().map(|(by, operand)| Some(by.holds(subject.compare(&value(operand))?))))
        }
        Expr::In(subject, set) => set.test(&value(subject)),
        Expr::Like(subject, pattern) => value(subject).as_str().map(|text| pattern.matches(text)),
        Expr::LikeEach(subject, pattern, escape) => {
            let pattern = value(pattern).as_str().and_then(|pattern| Pattern::new(pattern, *escape));
            value(subject).as_str().zip(pattern).map(|(text, pattern)| pattern.matches(text))
        }
        Expr::HasAny(list, set) => value(list).any_element(|element| set.has(element)),
        Expr::Contains(list, wanted) => match value(wanted) {
            Scalar::Null => None,
            wanted => value(list).any_element(|element| element.compare(&wanted).is_some_and(|order| order.is_eq())),
        },
    };
    truth.map_or(Scalar::Null, Scalar::Bool)
}

/// Replaces an operation on constants by its result.
pub(crate) fn fold(expr: Expr) -> Expr {
    let literal = |expr: &Expr| matches!(expr, Expr::Literal(_));
    let constant = match &expr {
        Expr::Literal(_) | Expr::Field(_) => false,
        Expr::Arithmetic(first, rest) => literal(first) && rest.iter().all(|(_, operand)| literal(operand)),
        Expr::Compare(first, _, rest) => literal(first) && rest.iter().all(|(_, operand)| literal(operand)),
        Expr::Join(_, parts) => parts.iter().all(literal),
        Expr::LikeEach(first, second, _) | Expr::Contains(first, second) => literal(first) && literal(second),
        Expr::Call(_, inner)
        | Expr::Not(inner)
        | Expr::IsNull(inner)
        | Expr::Is(inner, _)
        | Expr::In(inner, _)
        | Expr::Like(inner, _)
        | Expr::HasAny(inner, _) => literal(inner),
    };
    if constant { Expr::Literal(evaluate(&expr, &[], 0).into_value()) } else { expr }
}
