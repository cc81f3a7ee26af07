//! Why an operation on values that are not NULL has no result. A query takes NULL for it, and an update is refused.

use crate::Scalar;
use crate::expr::Arithmetic;
use crate::function::Function;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Overflow,
    DivisionByZero,
    OtherKind,
    Cast,
    Function,
}

impl Fault {
    /// Of a step of arithmetic that gave NULL.
    pub fn of_arithmetic(left: &Scalar<'_>, operator: Arithmetic, right: &Scalar<'_>) -> Option<Self> {
        let is_operand = |value: &Scalar<'_>| {
            use Scalar::{BigInt, Float, Int, Interval, Timestamp};
            matches!(value, Int(_) | Float(_) | BigInt(_) | Timestamp(_) | Interval(_))
        };
        let divides = matches!(operator, Arithmetic::Divide | Arithmetic::Remainder);
        Some(match (left, right) {
            (Scalar::Null, _) | (_, Scalar::Null) => return None,
            _ if !is_operand(left) || !is_operand(right) => Self::OtherKind,
            (Scalar::Interval(_), Scalar::Float(_)) | (Scalar::Float(_), Scalar::Interval(_)) => Self::OtherKind,
            _ if divides && right.as_float() == Some(0.0) => Self::DivisionByZero,
            _ => Self::Overflow,
        })
    }

    /// Of a call that gave NULL, and found `nulls` of its `arguments` to be NULL.
    pub fn of_call(function: Function, arguments: usize, nulls: usize) -> Option<Self> {
        match function {
            Function::NullIf => None,
            Function::Extreme(_) => (nulls < arguments).then_some(Self::OtherKind),
            _ if nulls > 0 => None,
            Function::Cast(_) => Some(Self::Cast),
            _ => Some(Self::Function),
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::Overflow => "overflow",
            Self::DivisionByZero => "division by zero",
            Self::OtherKind => "a JSON value is of a kind that the expression cannot use",
            Self::Cast => "a CAST has no result for the value",
            Self::Function => "a function overflows, or has no result for its arguments",
        }
    }
}
