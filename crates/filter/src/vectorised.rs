//! Evaluates a predicate a column at a time, under a mask of the rows that still matter.
//!
//! Three-valued logic needs no third mask: each step is asked for the rows where it is true, or for those
//! where it is false, and `NOT` asks the other question. Operators give NULL for NULL, so an operand
//! drops its NULL rows from the mask. Invariant: the result is that of [`row::evaluate`] on each row.

use std::borrow::Cow;

use lockstep_model::{RowMask, Value};

use crate::expr::{Arithmetic, Comparison, Expr};
use crate::scalar::Typed;
use crate::{Cells, Ranks, Scalar, row};

/// Below this many rows in a word, testing only those beats testing all 64 without a branch.
const DENSE_ROWS: u32 = 12;

/// Those of `rows` where `expr` has the truth value `truth`.
pub(crate) fn select(expr: &Expr, truth: bool, columns: &[Cells<'_>], mut rows: RowMask) -> RowMask {
    match expr {
        Expr::Not(inner) => select(inner, !truth, columns, rows),
        Expr::Join(junction, parts) => {
            join(junction.needs_all(truth), parts, rows, |part, rows| select(part, truth, columns, rows))
        }
        Expr::Is(inner, value) => {
            let found = select(inner, *value, columns, rows.clone());
            if truth { found } else { without(rows, &found) }
        }
        Expr::IsNull(inner) if is_columnar(inner) => {
            let mut present = rows.clone();
            evaluate(inner, columns, &mut present);
            if truth { without(rows, &present) } else { present }
        }
        Expr::Compare(subject, junction, operands)
            if is_columnar(subject) && operands.iter().all(|(_, operand)| is_columnar(operand)) =>
        {
            let subject = evaluate(subject, columns, &mut rows);
            join(junction.needs_all(truth), operands, rows, |(comparison, operand), mut rows| {
                let operand = evaluate(operand, columns, &mut rows);
                compare(&subject, comparison.being(truth), &operand, &rows)
            })
        }
        Expr::In(subject, set) if is_columnar(subject) => {
            let subject = evaluate(subject, columns, &mut rows);
            retain(&rows, |row| set.test(&subject.get(row)) == Some(truth))
        }
        Expr::RowIn(subjects, members) if truth => retain(&rows, |row| {
            has_row(members, &Vec::from_iter(subjects.iter().map(|subject| of_row(subject, columns, row))))
        }),
        _ => retain(&rows, |row| of_row(expr, columns, row).truth() == Some(truth)),
    }
}

/// Anything else is tested row by row. That is as fast, and never holds a computed string for each row of a block.
fn is_columnar(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(_) | Expr::Field(_) | Expr::Arithmetic(..))
}

fn of_row<'a>(expr: &'a Expr, columns: &[Cells<'a>], row: usize) -> Scalar<'a> {
    row::evaluate(expr, columns, row, &Ranks::NONE)
}

fn has_row(members: &[Vec<Value>], row: &[Scalar<'_>]) -> bool {
    let order = |member: &Vec<Value>| {
        let mut orders = row.iter().zip(member).map(|(value, other)| value.cmp_total(other).reverse());
        orders.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    };
    !row.iter().any(Scalar::is_null) && members.binary_search_by(order).is_ok()
}

/// The rows that all parts select, or that any does. No part sees a row that is already decided.
fn join<T>(all: bool, parts: &[T], mut open: RowMask, select: impl Fn(&T, RowMask) -> RowMask) -> RowMask {
    let offered = open.clone();
    for part in parts {
        if !open.any() {
            break;
        }
        let selected = select(part, open.clone());
        open = if all { selected } else { without(open, &selected) };
    }
    if all { open } else { without(offered, &open) }
}

/// A value for each row in some mask; what it holds for other rows means nothing.
enum Values<'a> {
    Constant(Scalar<'a>),
    Ints(Cow<'a, [i64]>),
    Floats(Cow<'a, [f64]>),
    Column(Cells<'a>),
    Mixed(Vec<Scalar<'a>>),
}

impl Values<'_> {
    #[inline]
    fn get(&self, row: usize) -> Cow<'_, Scalar<'_>> {
        match self {
            Self::Constant(value) => Cow::Borrowed(value),
            Self::Ints(numbers) => Cow::Owned(Scalar::Int(numbers[row])),
            Self::Floats(numbers) => Cow::Owned(Scalar::Float(numbers[row])),
            Self::Column(cells) => Cow::Owned(cells.get(row, &[])),
            Self::Mixed(values) => Cow::Borrowed(&values[row]),
        }
    }
}

/// The values of `expr` for `rows`, from which it removes those where it is NULL.
fn evaluate<'a>(expr: &'a Expr, columns: &[Cells<'a>], rows: &mut RowMask) -> Values<'a> {
    match expr {
        Expr::Literal(value) => {
            if value.is_null() {
                *rows = RowMask::none(rows.universe());
            }
            Values::Constant(value.into())
        }
        Expr::Field(field) if !matches!(columns[field.slot].values, Typed::Json(..) | Typed::Null) => {
            let cells = columns[field.slot];
            if let Some(nulls) = cells.nulls {
                let present = nulls.inner().bit_chunks().iter_padded().collect();
                rows.intersect(&RowMask::from_words(present, rows.universe()));
            }
            match cells.values {
                Typed::Int(numbers) => Values::Ints(numbers.into()),
                Typed::Float(numbers) => Values::Floats(numbers.into()),
                _ => Values::Column(cells),
            }
        }
        Expr::Arithmetic(first, rest) => rest.iter().fold(evaluate(first, columns, rows), |left, (operator, right)| {
            calculate(&left, *operator, &evaluate(right, columns, rows), rows)
        }),
        Expr::Field(_) => mixed(rows, |row| of_row(expr, columns, row)),
        // An operand of arithmetic, to which a string or a list is the same as NULL.
        _ => mixed(rows, |row| match of_row(expr, columns, row) {
            Scalar::String(_) | Scalar::Found(..) => Scalar::Null,
            value => value,
        }),
    }
}

fn calculate(left: &Values<'_>, operator: Arithmetic, right: &Values<'_>, rows: &mut RowMask) -> Values<'static> {
    use Values::{Constant, Floats, Ints};
    match (left, right) {
        (Ints(a), Constant(Scalar::Int(b))) => Ints(map(rows, 0, |row| operator.on_ints(a[row], *b)).into()),
        (Ints(a), Ints(b)) => Ints(map(rows, 0, |row| operator.on_ints(a[row], b[row])).into()),
        (Floats(_), _) | (_, Floats(_)) => {
            let result = |row| operator.on_floats(left.get(row).as_float()?, right.get(row).as_float()?);
            Floats(map(rows, 0.0, result).into())
        }
        _ => mixed(rows, |row| operator.apply(&left.get(row), &right.get(row))),
    }
}

fn compare(left: &Values<'_>, comparison: Comparison, right: &Values<'_>, rows: &RowMask) -> RowMask {
    use Values::{Column, Constant, Floats, Ints};
    match (left, right) {
        (Ints(a), Constant(Scalar::Int(b))) => compare_numbers(a, comparison, *b, rows),
        (Column(Cells { values: Typed::Timestamp(a), .. }), Constant(Scalar::Timestamp(b))) => {
            compare_numbers(a, comparison, *b, rows)
        }
        (Floats(a), Constant(Scalar::Float(b))) => compare_numbers(a, comparison, *b, rows),
        (Floats(a), Constant(Scalar::Int(b))) if b.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS => {
            compare_numbers(a, comparison, *b as f64, rows)
        }
        (Column(Cells { values: Typed::String(a), .. }), Constant(Scalar::String(b))) => match comparison {
            Comparison::Eq => retain(rows, |row| a.value(row) == b),
            _ => retain(rows, |row| comparison.holds(a.value(row).cmp(b))),
        },
        _ => retain(rows, |row| left.get(row).compare(&right.get(row)).is_some_and(|order| comparison.holds(order))),
    }
}

fn compare_numbers<T: Copy + PartialOrd>(numbers: &[T], comparison: Comparison, bound: T, rows: &RowMask) -> RowMask {
    match comparison {
        Comparison::Eq => retain_numbers(numbers, rows, |number| number == bound),
        Comparison::Ne => retain_numbers(numbers, rows, |number| number != bound),
        Comparison::Lt => retain_numbers(numbers, rows, |number| number < bound),
        Comparison::Le => retain_numbers(numbers, rows, |number| number <= bound),
        Comparison::Gt => retain_numbers(numbers, rows, |number| number > bound),
        Comparison::Ge => retain_numbers(numbers, rows, |number| number >= bound),
    }
}

fn retain_numbers<T: Copy>(numbers: &[T], rows: &RowMask, test: impl Fn(T) -> bool) -> RowMask {
    let words = rows.words().iter().zip(numbers.chunks(64)).map(|(&word, numbers)| {
        if word.count_ones() < DENSE_ROWS {
            return retain_bits(word, |bit| test(numbers[bit]));
        }
        word & numbers.iter().enumerate().fold(0, |passed, (bit, &number)| passed | u64::from(test(number)) << bit)
    });
    RowMask::from_words(words.collect(), rows.universe())
}

fn retain(rows: &RowMask, mut test: impl FnMut(usize) -> bool) -> RowMask {
    let words = rows.words().iter().enumerate().map(|(number, &word)| retain_bits(word, |bit| test(number * 64 + bit)));
    RowMask::from_words(words.collect(), rows.universe())
}

#[inline]
fn retain_bits(mut word: u64, mut test: impl FnMut(usize) -> bool) -> u64 {
    let mut passed = 0;
    while word != 0 {
        let bit = word.trailing_zeros();
        passed |= u64::from(test(bit as usize)) << bit;
        word &= word - 1;
    }
    passed
}

/// A value for each of `rows`, from which it removes those that have none.
fn map<T: Clone>(rows: &mut RowMask, filler: T, value: impl Fn(usize) -> Option<T>) -> Vec<T> {
    let mut values = vec![filler; rows.universe()];
    *rows = retain(rows, |row| value(row).map(|value| values[row] = value).is_some());
    values
}

fn mixed<'a>(rows: &mut RowMask, value: impl Fn(usize) -> Scalar<'a>) -> Values<'a> {
    Values::Mixed(map(rows, Scalar::Null, |row| Some(value(row)).filter(|value| !value.is_null())))
}

fn without(mut rows: RowMask, others: &RowMask) -> RowMask {
    rows.subtract(others);
    rows
}
