//! Binds what an update sets one column to.
//!
//! The column's type is known, so it is passed down through `CASE` and `coalesce`. That lets them choose among lists,
//! vectors and JSON documents, which no operator takes.

use lockstep_model::{ColumnType, Result, Value};

use super::Binder;
use super::types::{Operand, Type};
use crate::expr::Expr;
use crate::syntax::{Node, Syntax};
use crate::token::Place;
use crate::update::{Formula, Target};

impl Binder<'_> {
    pub fn formula(&mut self, node: &Node, target: &Target) -> Result<Formula> {
        let place = node.place;
        let constant = |value| target.fit(value).map(Formula::Constant).map_err(|error| place.locate(error));
        match &node.syntax {
            Syntax::Parameter(name) => constant(self.parameter(name, place)?),
            Syntax::List(elements) => {
                let elements = elements.iter().map(|element| Ok(self.value(element)?.0));
                let elements = elements.collect::<Result<Vec<_>>>()?;
                let literal = |expr: &Expr| if let Expr::Literal(value) = expr { Some(value.clone()) } else { None };
                match elements.iter().map(literal).collect() {
                    Some(values) => constant(Value::List(values)),
                    None => check_type(Type::JsonList, target, place).map(|()| Formula::List(elements)),
                }
            }
            Syntax::Call(name, choices) if name.eq_ignore_ascii_case("coalesce") && !choices.is_empty() => {
                choices.iter().map(|choice| self.formula(choice, target)).collect::<Result<_>>().map(Formula::Coalesce)
            }
            Syntax::Cast(subject, name) if name.eq_ignore_ascii_case("json") => {
                match self.operand(subject)?.expect(&[Type::String])? {
                    Operand { expr: Expr::Literal(Value::String(text)), .. } => constant(Value::Json(text)),
                    Operand { expr, ty: Type::String, .. } => Ok(Formula::Parsed(expr)),
                    Operand { expr, ty, .. } => self.computed(expr, ty, target, place),
                }
            }
            Syntax::Case(subject, branches, otherwise) => {
                let subject = subject.as_deref().map(|subject| self.operand(subject)).transpose()?;
                let mut bound = Vec::with_capacity(branches.len());
                for (when, then) in branches {
                    bound.push((self.when(subject.as_ref(), when)?, self.formula(then, target)?));
                }
                let otherwise = otherwise.as_deref().map(|otherwise| self.formula(otherwise, target)).transpose()?;
                let subject = subject.map_or(Expr::Literal(true.into()), |subject| subject.expr);
                Ok(Formula::Case(subject, bound, otherwise.unwrap_or(Formula::Constant(Value::Null)).into()))
            }
            _ => match self.operand(node)? {
                Operand { expr: Expr::Literal(value), .. } => constant(value),
                Operand { expr, ty, .. } => self.computed(expr, ty, target, place),
            },
        }
    }

    fn computed(&self, expr: Expr, ty: Type, target: &Target, place: Place) -> Result<Formula> {
        check_type(ty, target, place)?;
        Ok(match expr {
            Expr::Field(field) if ty == Type::Vector => {
                let (from, to) = (self.columns[field.slot].ty, target.column.ty);
                if from.dimensions() != to.dimensions() {
                    return Err(place.error(format!("expected {to}, found {from}")));
                }
                Formula::Vector(field.slot)
            }
            Expr::Field(field) if ty == Type::Json && target.column.ty == ColumnType::Json => Formula::JsonText(field),
            expr => Formula::Computed(expr),
        })
    }
}

/// Refuses a type of which no value but NULL fits the column.
fn check_type(from: Type, target: &Target, place: Place) -> Result<()> {
    let to = Type::of_column(target.column.ty);
    let may_fit = match (from, to) {
        (Type::Null | Type::Json, _) | (Type::JsonList, Type::List | Type::Vector) => true,
        (_, Type::Json) => !matches!(from, Type::Interval | Type::Vector),
        _ => from == to || from.is_number() && to.is_number(),
    };
    if may_fit {
        return Ok(());
    }
    let hint = match (from, to) {
        (Type::String, Type::Bool | Type::Int | Type::Float | Type::Timestamp) => "; use CAST",
        (Type::Bool | Type::Int | Type::Float | Type::Number | Type::Timestamp, Type::String) => "; use CAST",
        _ => "",
    };
    Err(place.error(format!("expected {}, found {}{hint}", target.column.ty, from.name())))
}
