//! Binds functions and casts: their names, and the types that each takes and gives.

use std::cmp::Ordering;

use lockstep_model::{Result, Value, nearest_hint, quoted};

use super::types::{LIST, NUMBER, Operand, Type, unify};
use super::{Binder, NOW};
use crate::expr::{Expr, Set};
use crate::function::{Cast, Function};
use crate::like::Pattern;
use crate::row;
use crate::syntax::{CONCAT, DISTINCT, Node};
use crate::time::{Interval, Unit};
use crate::token::Place;

const TEXT: &[Type] = &[Type::String];
const SIZED: &[Type] = &[Type::String, Type::Binary, Type::List, Type::JsonList];
/// What can be written as a string.
const SPELLED: &[Type] = &[Type::String, Type::Bool, Type::Int, Type::Float, Type::Number, Type::Timestamp];

/// A function whose arguments each have a type of their own.
struct Signature {
    function: Function,
    takes: &'static [&'static [Type]],
    /// Whether the last argument may be left out.
    has_default: bool,
    /// `None` for the type of the first argument, which is a number.
    gives: Option<Type>,
}

const fn plain(function: Function, takes: &'static [&'static [Type]], gives: Type) -> Signature {
    Signature { function, takes, has_default: false, gives: Some(gives) }
}

const fn numeric(function: Function) -> Signature {
    Signature { function, takes: &[NUMBER], has_default: false, gives: None }
}

const fn trim(start: bool, end: bool) -> Signature {
    Signature { has_default: true, ..plain(Function::Trim { start, end }, &[TEXT, TEXT], Type::String) }
}

const SUBSTRING: Signature =
    Signature { has_default: true, ..plain(Function::Substring, &[TEXT, NUMBER, NUMBER], Type::String) };

const SIGNATURES: &[(&str, Signature)] = &[
    ("lower", plain(Function::Lower, &[TEXT], Type::String)),
    ("upper", plain(Function::Upper, &[TEXT], Type::String)),
    ("length", plain(Function::Length, &[SIZED], Type::Int)),
    ("array_length", plain(Function::ArrayLength, &[LIST], Type::Int)),
    ("trim", trim(true, true)),
    ("ltrim", trim(true, false)),
    ("rtrim", trim(false, true)),
    ("substr", SUBSTRING),
    ("substring", SUBSTRING),
    ("starts_with", plain(Function::StartsWith, &[TEXT, TEXT], Type::Bool)),
    ("ends_with", plain(Function::EndsWith, &[TEXT, TEXT], Type::Bool)),
    ("abs", numeric(Function::Abs)),
    ("round", Signature { takes: &[NUMBER, NUMBER], has_default: true, ..numeric(Function::Round) }),
    ("floor", numeric(Function::Floor)),
    ("ceil", numeric(Function::Ceil)),
    ("ceiling", numeric(Function::Ceil)),
    ("ln", plain(Function::Ln, &[NUMBER], Type::Float)),
    ("log10", plain(Function::Log10, &[NUMBER], Type::Float)),
    ("exp", plain(Function::Exp, &[NUMBER], Type::Float)),
    ("sqrt", plain(Function::Sqrt, &[NUMBER], Type::Float)),
    ("power", plain(Function::Power, &[NUMBER, NUMBER], Type::Float)),
    ("pow", plain(Function::Power, &[NUMBER, NUMBER], Type::Float)),
    ("geo_distance", plain(Function::GeoDistance, &[NUMBER, NUMBER, NUMBER, NUMBER], Type::Float)),
];

/// The functions that have a rule of their own, each as it is written.
const SPECIAL: [(&str, &str); 11] = [
    ("array_contains", "array_contains(list, element)"),
    ("array_has_any", "array_has_any(list, ['a', 'b'])"),
    ("array_has_all", "array_has_all(list, ['a', 'b'])"),
    ("coalesce", "coalesce(a, b, …)"),
    ("least", "least(a, b, …)"),
    ("greatest", "greatest(a, b, …)"),
    ("nullif", "nullif(a, b)"),
    ("now", "now()"),
    ("extract", "extract(year FROM time)"),
    ("date_part", "date_part('year', time)"),
    ("date_trunc", "date_trunc('day', time)"),
];

/// Other dialects' functions, and what to write for each.
const FOREIGN: [(&[&str], &str); 14] = [
    (&["any", "some", "all"], "array_contains(list, x) or x IN $list"),
    (&["mod"], "a % b"),
    (&["left", "right"], "substr(s, start, count)"),
    (&["char_length", "character_length", "len"], "length(s)"),
    (&["strpos", "position", "instr", "contains", "regexp_matches"], "s LIKE '%part%'"),
    (&["current_timestamp", "current_date", "getdate", "today"], "now() or date_trunc('day', now())"),
    (&["ifnull", "nvl", "isnull"], "coalesce(a, b)"),
    (&["if", "iif"], "CASE WHEN … THEN … ELSE … END"),
    (&["concat"], "a || b"),
    (&["log"], "ln(x) or log10(x)"),
    (&["min", "max"], "least(a, b) or greatest(a, b)"),
    (&["year", "month", "day", "hour"], "extract(year FROM time)"),
    (&["date", "to_timestamp", "to_date"], "CAST(x AS DATE) or CAST(x AS TIMESTAMP)"),
    (&["json_extract", "json_value"], "a path such as meta.a[0].b"),
];

const CASTS: [(&[&str], Cast, Type, &[Type]); 6] = [
    (&["boolean", "bool"], Cast::Bool, Type::Bool, SPELLED.split_at(5).0),
    (&["bigint", "int", "integer", "int64"], Cast::Int, Type::Int, SPELLED.split_at(5).0),
    (&["double", "float", "real", "float64"], Cast::Float, Type::Float, SPELLED.split_at(5).0),
    (&["text", "varchar", "string"], Cast::String, Type::String, SPELLED),
    (&["timestamp", "timestamptz"], Cast::Timestamp, Type::Timestamp, &[Type::String, Type::Timestamp]),
    (&["date"], Cast::Date, Type::Timestamp, &[Type::String, Type::Timestamp]),
];

impl Binder<'_> {
    pub(super) fn call(&mut self, written: &str, arguments: &[Node], place: Place) -> Result<(Expr, Type)> {
        let name = written.to_ascii_lowercase();
        let bound = match (name.as_str(), arguments) {
            ("array_has_any", [list, elements]) => return self.list_test(Expr::HasAny, list, elements),
            ("array_has_all", [list, elements]) => self.list_test(Expr::HasAll, list, elements),
            _ => self.operands(arguments).and_then(|operands| self.call_on(&name, operands, place)),
        }?;
        if !["lower", "length", "array_contains"].contains(&name.as_str()) {
            self.needs_second_level(&quoted(&name), place)?;
        }
        Ok(bound)
    }

    fn call_on(&mut self, name: &str, operands: Vec<Operand>, place: Place) -> Result<(Expr, Type)> {
        let level = self.table.level;
        let choice = |function, operands| unify(operands, level).map(|(all, ty)| (Expr::Call(function, all), ty));
        if let Some((_, signature)) = SIGNATURES.iter().find(|(known, _)| *known == name) {
            return signature.bind(name, operands, place);
        }
        match (name, operands.len()) {
            ("now", 0) => {
                Ok((self.parameter(NOW, place).and_then(|now| self.literal(now, place))?.expr, Type::Timestamp))
            }
            ("coalesce", 1..) => choice(Function::Coalesce, operands),
            ("least", 1..) => choice(Function::Extreme(Ordering::Less), operands),
            ("greatest", 1..) => choice(Function::Extreme(Ordering::Greater), operands),
            (CONCAT, _) => {
                let parts = operands.into_iter().map(|part| Ok(part.expect(SPELLED)?.expr));
                Ok((Expr::Call(Function::Concat, parts.collect::<Result<_>>()?), Type::String))
            }
            _ => match <[Operand; 2]>::try_from(operands) {
                Ok([first, second]) => self.call_on_two(name, first, second, place),
                Err(_) => Err(place.error(unknown(name))),
            },
        }
    }

    fn call_on_two(&self, name: &str, mut first: Operand, mut second: Operand, place: Place) -> Result<(Expr, Type)> {
        let level = self.table.level;
        Ok(match name {
            "array_contains" => {
                let (list, ty) = as_list(first)?;
                match second.comparable_with(ty, level)? {
                    Expr::Literal(value) if !value.is_null() => (Expr::HasAny(list, Set::new(vec![value])), Type::Bool),
                    element => (Expr::Contains(list, element.into()), Type::Bool),
                }
            }
            "nullif" | DISTINCT => {
                first.adapt_to(second.ty, level)?;
                let (function, ty) =
                    if name == DISTINCT { (Function::IsDistinct, Type::Bool) } else { (Function::NullIf, first.ty) };
                (Expr::Call(function, vec![first.expr, second.comparable_with(first.ty, level)?]), ty)
            }
            "extract" | "date_part" => {
                let unit = unit(&first, Unit::ALL)?;
                second.adapt_to(Type::Timestamp, level)?;
                if second.ty == Type::Interval && unit != Unit::Epoch {
                    return Err(first.place.error("an interval has only an epoch, its length in seconds"));
                }
                let time = if second.ty == Type::Interval { second.expr } else { as_time(second)? };
                (
                    Expr::Call(Function::Extract(unit), vec![time]),
                    if unit == Unit::Epoch { Type::Float } else { Type::Int },
                )
            }
            "date_trunc" => {
                second.adapt_to(Type::Timestamp, level)?;
                (Expr::Call(Function::Truncate(unit(&first, Unit::PERIODS)?), vec![as_time(second)?]), Type::Timestamp)
            }
            _ => return Err(place.error(unknown(name))),
        })
    }

    fn list_test(&mut self, test: fn(Box<Expr>, Set) -> Expr, list: &Node, elements: &Node) -> Result<(Expr, Type)> {
        let (list, ty) = as_list(self.operand(list)?)?;
        match self.members(std::slice::from_ref(elements), ty)? {
            (constants, others) if others.is_empty() => Ok((test(list, Set::new(constants)), Type::Bool)),
            _ => Err(elements.place.error("expected a list of constants, such as ['a', 'b'] or $list")),
        }
    }

    pub(super) fn cast(&mut self, subject: &Node, name: &str, place: Place) -> Result<(Expr, Type)> {
        self.needs_second_level("a cast or a typed constant", place)?;
        self.operand(subject).and_then(|subject| cast(subject, &name.to_ascii_lowercase()))
    }
}

impl Signature {
    fn bind(&self, name: &str, operands: Vec<Operand>, place: Place) -> Result<(Expr, Type)> {
        let (least, most) = (self.takes.len() - usize::from(self.has_default), self.takes.len());
        if !(least..=most).contains(&operands.len()) {
            let words = ["one", "two", "three", "four"];
            let fewer = if least < most { format!("{} or ", words[least - 1]) } else { String::new() };
            let plural = if most > 1 { "s" } else { "" };
            return Err(place.error(format!("{name} takes {fewer}{} argument{plural}", words[most - 1])));
        }
        let ty = self.gives.unwrap_or(operands[0].ty.with_number(Type::Int));
        let checked = operands.into_iter().zip(self.takes).map(|(operand, types)| Ok(operand.expect(types)?.expr));
        let mut arguments: Vec<Expr> = checked.collect::<Result<_>>()?;
        // As a pattern it can use zone maps and indexes.
        if let (Function::StartsWith, [_, Expr::Literal(Value::String(prefix))]) = (self.function, &arguments[..]) {
            let pattern = Pattern::starting_with(prefix);
            return Ok((Expr::Like(arguments.swap_remove(0).into(), pattern), ty));
        }
        Ok((Expr::Call(self.function, arguments), ty))
    }
}

fn cast(subject: Operand, name: &str) -> Result<(Expr, Type)> {
    let Operand { expr, ty: from, place } = subject;
    if name == "interval" {
        let Expr::Literal(Value::String(text)) = &expr else {
            return Err(place.error("an interval is a constant; for others write interval '1 day' * n"));
        };
        return Ok((Expr::Interval(Interval::parse(text).map_err(|error| place.locate(error))?), Type::Interval));
    }
    let Some(&(_, cast, to, takes)) = CASTS.iter().find(|(names, ..)| names.contains(&name)) else {
        let known = CASTS.map(|(names, ..)| names[0]).join(", ");
        return Err(place.error(format!("unknown type {}; expected one of {known}", quoted(name))));
    };
    if !takes.contains(&from) && !matches!(from, Type::Null | Type::Json) {
        let hint = if from.is_time() { "; use extract(epoch FROM …)" } else { "" };
        return Err(place.error(format!("cannot cast {} to {name}{hint}", from.name())));
    }
    let has_value = matches!(&expr, Expr::Literal(value) if !value.is_null());
    match row::fold(Expr::Call(Function::Cast(cast), vec![expr])) {
        Expr::Literal(Value::Null) if has_value => {
            let example = if to == Type::Timestamp { ", such as '2024-05-31' or '2024-05-31 12:00:00'" } else { "" };
            Err(place.error(format!("this constant is not a valid {name}{example}")))
        }
        expr => Ok((expr, to)),
    }
}

/// A list or a JSON array, and the type of its elements.
fn as_list(operand: Operand) -> Result<(Box<Expr>, Type)> {
    let Operand { expr, ty, .. } = operand.expect(LIST)?;
    let elements = match ty {
        Type::List => Type::String,
        Type::JsonList => Type::Json,
        other => other,
    };
    Ok((expr.into(), elements))
}

/// JSON has no times of its own, so its strings are read as times.
fn as_time(operand: Operand) -> Result<Expr> {
    let Operand { expr, ty, .. } = operand.expect(&[Type::Timestamp])?;
    Ok(if ty == Type::Json { Expr::Call(Function::Cast(Cast::Timestamp), vec![expr]) } else { expr })
}

fn unit(operand: &Operand, units: &[(&str, Unit)]) -> Result<Unit> {
    let name = if let Expr::Literal(Value::String(name)) = &operand.expr { name.as_str() } else { "" };
    units.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, unit)| unit).ok_or_else(|| {
        let known: Vec<&str> = units.iter().map(|&(known, _)| known).collect();
        operand.place.error(format!("expected one of the units {}", known.join(", ")))
    })
}

/// Why a call fits no function, and what to write instead.
fn unknown(name: &str) -> String {
    if let Some((_, form)) = SPECIAL.iter().find(|(known, _)| *known == name) {
        return format!("{name} is written as in {form}");
    }
    let known = SIGNATURES.iter().map(|(known, _)| *known).chain(SPECIAL.map(|(known, _)| known));
    let foreign = FOREIGN.iter().find(|(names, _)| names.contains(&name));
    let hint = foreign.map_or_else(|| nearest_hint(name, known), |(_, form)| format!("; use {form}"));
    format!("unknown function {}{hint}", quoted(name))
}
