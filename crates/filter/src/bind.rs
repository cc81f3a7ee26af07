//! Resolves names and parameters, checks types and folds constants.
//!
//! Invariant: a filter that binds cannot fail on any row. What cannot be known from the schema (the kind of
//! a JSON value, an overflow) makes a result NULL instead.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_model::{
    Column, ColumnType, Error, Params, Result, Table, Value, limits, nearest_hint, quoted, timestamp,
};

use crate::expr::{Arithmetic, Comparison, Expr, Field, Function, Junction, Set};
use crate::like::Pattern;
use crate::parse::{Node, Syntax};
use crate::row;
use crate::token::Place;

const FUNCTIONS: [&str; 4] = ["lower", "length", "array_contains", "array_has_any"];

/// The predicate, the columns that its fields' slots refer to, and the parameters that it uses.
pub(crate) fn bind(table: &Table, params: &Params, node: &Node) -> Result<(Expr, Vec<Column>, Bound)> {
    let mut binder = Binder { table, params, columns: Vec::new(), bound: Bound::default() };
    Ok((binder.predicate(node)?, binder.columns, binder.bound))
}

/// The parameters that a filter uses.
#[derive(Clone, Debug, Default)]
pub struct Bound {
    pub names: BTreeSet<String>,
    /// Each use of a parameter copies it, so a short filter could otherwise fill the memory.
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Null,
    Bool,
    Number,
    String,
    Binary,
    Timestamp,
    List,
    Vector,
    /// Of any kind, which differs from row to row.
    Json,
}

impl Type {
    fn of_column(ty: ColumnType) -> Self {
        match ty {
            ColumnType::Bool => Self::Bool,
            ColumnType::Int64 | ColumnType::Float64 => Self::Number,
            ColumnType::String => Self::String,
            ColumnType::Binary => Self::Binary,
            ColumnType::Timestamp => Self::Timestamp,
            ColumnType::StringList => Self::List,
            ColumnType::Json => Self::Json,
            ColumnType::Vector { .. } => Self::Vector,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Null => "NULL",
            Self::Bool => "a bool",
            Self::Number => "a number",
            Self::String => "a string",
            Self::Binary => "binary",
            Self::Timestamp => "a timestamp",
            Self::List => "a list",
            Self::Vector => "a vector",
            Self::Json => "json",
        }
    }
}

struct Operand {
    expr: Expr,
    ty: Type,
    place: Place,
}

impl Operand {
    fn literal(value: Value, place: Place) -> Result<Self> {
        let ty = match value {
            Value::Null => Type::Null,
            Value::Bool(_) => Type::Bool,
            Value::Float(number) if !number.is_finite() => return Err(place.error("the number is not finite")),
            Value::Int(_) | Value::Float(_) => Type::Number,
            Value::String(_) => Type::String,
            Value::Binary(_) => Type::Binary,
            Value::Timestamp(_) => Type::Timestamp,
            Value::List(_) => return Err(place.error("a list can only follow IN, or be given to array_has_any")),
            Value::Json(_) => return Err(place.error("a JSON object cannot be compared; compare a path inside it")),
        };
        Ok(Self { expr: Expr::Literal(value), ty, place })
    }

    fn expect(self, types: &[Type]) -> Result<Self> {
        if types.contains(&self.ty) || matches!(self.ty, Type::Null | Type::Json) {
            return Ok(self);
        }
        Err(self.place.error(format!("expected {}, found {}", types[0].name(), self.ty.name())))
    }

    /// Reads a string constant as what it spells, where it meets a timestamp or binary.
    fn adapt_to(&mut self, ty: Type) -> Result<()> {
        let Expr::Literal(Value::String(text)) = &self.expr else { return Ok(()) };
        let value = match ty {
            Type::Timestamp => timestamp::parse(text)
                .or_else(|error| timestamp::parse(&format!("{text}T00:00:00Z")).or(Err(error)))
                .map(Value::Timestamp),
            Type::Binary => BASE64_STANDARD
                .decode(text)
                .map(Value::Binary)
                .map_err(|_| Error::invalid_argument(format!("{} is not base64", quoted(text)))),
            _ => return Ok(()),
        };
        *self = Self::literal(value.map_err(|error| self.place.locate(error))?, self.place)?;
        Ok(())
    }

    fn comparable_with(mut self, subject: Type) -> Result<Expr> {
        self.adapt_to(subject)?;
        let hint = match (subject, self.ty) {
            (Type::List, _) | (_, Type::List) => "; use array_contains or array_has_any",
            (Type::Vector, _) | (_, Type::Vector) => "",
            (Type::Null | Type::Json, _) | (_, Type::Null | Type::Json) => return Ok(self.expr),
            (a, b) if a == b => return Ok(self.expr),
            _ => "",
        };
        Err(self.place.error(format!("cannot compare {} with {}{hint}", subject.name(), self.ty.name())))
    }
}

struct Binder<'a> {
    table: &'a Table,
    params: &'a Params,
    columns: Vec<Column>,
    bound: Bound,
}

impl Binder<'_> {
    fn predicate(&mut self, node: &Node) -> Result<Expr> {
        let operand = self.operand(node)?;
        match operand.ty {
            Type::Null => Ok(operand.expr),
            Type::Bool if !matches!(operand.expr, Expr::Field(_)) => Ok(operand.expr),
            Type::Bool | Type::Json => Ok(Expr::Compare(
                operand.expr.into(),
                Junction::And,
                vec![(Comparison::Eq, Expr::Literal(true.into()))],
            )),
            other => Err(node.place.error(format!("expected a condition, found {}", other.name()))),
        }
    }

    fn operand(&mut self, node: &Node) -> Result<Operand> {
        let place = node.place;
        let (expr, ty) = match &node.syntax {
            Syntax::Literal(value) => return Operand::literal(value.clone(), place),
            Syntax::Parameter(name) => return Operand::literal(self.parameter(name, place)?, place),
            Syntax::List(_) => return Operand::literal(Value::List(Vec::new()), place),
            Syntax::Name(names) => self.field(names).map_err(|error| place.locate(error)),
            Syntax::Call(name, arguments) => self.call(name, arguments, place),
            Syntax::Arithmetic(first, rest) => self.arithmetic(first, rest).map(|expr| (expr, Type::Number)),
            _ => self.test(node).map(|expr| (expr, Type::Bool)),
        }?;
        Ok(Operand { expr: row::fold(expr), ty, place })
    }

    fn test(&mut self, node: &Node) -> Result<Expr> {
        match &node.syntax {
            Syntax::Not(inner) => self.predicate(inner).map(|inner| Expr::Not(inner.into())),
            Syntax::Join(junction, parts) => self.join(*junction, parts),
            Syntax::Is(inner, Some(truth)) => self.predicate(inner).map(|inner| Expr::Is(inner.into(), *truth)),
            Syntax::Is(inner, None) => self.operand(inner).map(|inner| Expr::IsNull(inner.expr.into())),
            Syntax::Compare(subject, operands) => self.compare(subject, operands),
            Syntax::In(subject, members) => self.membership(subject, members),
            Syntax::Like(subject, pattern, escape) => self.like(subject, pattern, *escape),
            _ => self.predicate(node),
        }
    }

    fn parameter(&mut self, name: &str, place: Place) -> Result<Value> {
        let Some(value) = self.params.get(name) else {
            let hint = nearest_hint(name, self.params.keys().map(String::as_str));
            return Err(place.error(format!("parameter {} is not in \"params\"{hint}", quoted(name))));
        };
        self.bound.names.insert(name.to_owned());
        self.bound.bytes += bytes_of(value);
        if self.bound.bytes > limits::REQUEST_BYTES {
            let cause = format!("with its parameters filled in it has more than {} bytes", limits::REQUEST_BYTES);
            return Err(place.locate(Error::too_large(cause)));
        }
        Ok(value.clone())
    }

    fn field(&mut self, names: &[String]) -> Result<(Expr, Type)> {
        let Some((name, path)) = names.split_first() else { return Err(Error::internal("a name is empty")) };
        let column = self.table.column(name)?;
        if !path.is_empty() && column.ty != ColumnType::Json {
            let cause = format!("a path needs a json column, and {} is {}", quoted(name), column.ty);
            return Err(Error::invalid_argument(cause));
        }
        let slot = self.columns.iter().position(|known| known.id == column.id).unwrap_or_else(|| {
            self.columns.push(column.clone());
            self.columns.len() - 1
        });
        Ok((Expr::Field(Field { slot, path: path.to_vec() }), Type::of_column(column.ty)))
    }

    fn arithmetic(&mut self, first: &Node, rest: &[(Arithmetic, Node)]) -> Result<Expr> {
        let mut number = |node| self.operand(node)?.expect(&[Type::Number]).map(|operand| operand.expr);
        let first = number(first)?;
        let rest = rest.iter().map(|(operator, node)| Ok((*operator, number(node)?)));
        Ok(Expr::Arithmetic(first.into(), rest.collect::<Result<_>>()?))
    }

    fn call(&mut self, name: &str, arguments: &[Node], place: Place) -> Result<(Expr, Type)> {
        let mut unary = |function, argument, types: &[Type], ty| {
            self.operand(argument)?.expect(types).map(|argument| (Expr::Call(function, argument.expr.into()), ty))
        };
        match (name.to_ascii_lowercase().as_str(), arguments) {
            ("lower", [text]) => unary(Function::Lower, text, &[Type::String], Type::String),
            ("length", [text]) => {
                unary(Function::Length, text, &[Type::String, Type::Binary, Type::List], Type::Number)
            }
            ("array_contains", [list, element]) => Ok((self.array_contains(list, element)?, Type::Bool)),
            ("array_has_any", [list, elements]) => Ok((self.array_has_any(list, elements)?, Type::Bool)),
            ("lower" | "length", _) => Err(place.error(format!("{name} takes one argument"))),
            ("array_contains" | "array_has_any", _) => Err(place.error(format!("{name} takes two arguments"))),
            _ => Err(place.error(format!("unknown function {}{}", quoted(name), nearest_hint(name, FUNCTIONS)))),
        }
    }

    /// A list or a JSON array, and the type of its elements.
    fn array(&mut self, node: &Node) -> Result<(Box<Expr>, Type)> {
        let list = self.operand(node)?.expect(&[Type::List])?;
        Ok((list.expr.into(), if list.ty == Type::List { Type::String } else { list.ty }))
    }

    fn array_contains(&mut self, list: &Node, element: &Node) -> Result<Expr> {
        let (list, ty) = self.array(list)?;
        Ok(match self.operand(element)?.comparable_with(ty)? {
            Expr::Literal(value) if !value.is_null() => Expr::HasAny(list, Set::new(vec![value])),
            element => Expr::Contains(list, element.into()),
        })
    }

    fn array_has_any(&mut self, list: &Node, elements: &Node) -> Result<Expr> {
        let (list, ty) = self.array(list)?;
        match self.members(std::slice::from_ref(elements), ty)? {
            (constants, others) if others.is_empty() => Ok(Expr::HasAny(list, Set::new(constants))),
            _ => Err(elements.place.error("expected a list of constants, such as ['a', 'b'] or $list")),
        }
    }

    fn join(&mut self, junction: Junction, nodes: &[Node]) -> Result<Expr> {
        let parts = nodes.iter().map(|node| self.predicate(node)).collect::<Result<_>>()?;
        Ok(Expr::Join(junction, if junction == Junction::Or { gather_equalities(parts) } else { parts }))
    }

    fn compare(&mut self, subject: &Node, nodes: &[(Comparison, Node)]) -> Result<Expr> {
        let mut subject = self.operand(subject)?;
        let mut operands = Vec::new();
        for (comparison, node) in nodes {
            let operand = self.operand(node)?;
            subject.adapt_to(operand.ty)?;
            operands.push((*comparison, operand));
        }
        let checked = operands.into_iter().map(|(by, operand)| Ok((by, operand.comparable_with(subject.ty)?)));
        let mut operands: Vec<_> = checked.collect::<Result<_>>()?;
        if let (Expr::Literal(_), [(comparison, operand)]) = (&subject.expr, &mut operands[..]) {
            *comparison = comparison.mirrored();
            std::mem::swap(&mut subject.expr, operand);
        }
        Ok(Expr::Compare(subject.expr.into(), Junction::And, operands))
    }

    fn membership(&mut self, subject: &Node, members: &[Node]) -> Result<Expr> {
        let subject = self.operand(subject)?;
        let (constants, others) = self.members(members, subject.ty)?;
        Ok(if !others.is_empty() {
            let members = constants.into_iter().map(Expr::Literal).chain(others);
            Expr::Compare(subject.expr.into(), Junction::Or, members.map(|member| (Comparison::Eq, member)).collect())
        } else if constants.is_empty() {
            Expr::Literal(false.into())
        } else {
            Expr::In(subject.expr.into(), Set::new(constants))
        })
    }

    /// The constants among `nodes`, lists spread out, and the other expressions.
    fn members(&mut self, nodes: &[Node], ty: Type) -> Result<(Vec<Value>, Vec<Expr>)> {
        let (mut constants, mut others) = (Vec::new(), Vec::new());
        let mut add = |operand: Operand| {
            operand.comparable_with(ty).map(|member| match member {
                Expr::Literal(value) => constants.push(value),
                other => others.push(other),
            })
        };
        for node in nodes {
            match &node.syntax {
                Syntax::List(members) => members.iter().try_for_each(|member| add(self.operand(member)?))?,
                Syntax::Parameter(name) => {
                    let values = match self.parameter(name, node.place)? {
                        Value::List(values) => values,
                        value => vec![value],
                    };
                    values.into_iter().try_for_each(|value| add(Operand::literal(value, node.place)?))?;
                }
                _ => add(self.operand(node)?)?,
            }
        }
        Ok((constants, others))
    }

    fn like(&mut self, subject: &Node, pattern: &Node, escape: Option<char>) -> Result<Expr> {
        let subject = self.operand(subject)?.expect(&[Type::String])?.expr.into();
        match self.operand(pattern)?.expect(&[Type::String])?.expr {
            Expr::Literal(Value::String(text)) => Pattern::new(&text, escape)
                .map(|compiled| Expr::Like(subject, compiled))
                .ok_or_else(|| pattern.place.error("the pattern ends in its escape character")),
            other => Ok(Expr::LikeEach(subject, other.into(), escape)),
        }
    }
}

/// Turns `a = 1 OR a = 2 OR …` into `a IN (1, 2, …)`, which costs a search for each row instead of a pass for each part.
fn gather_equalities(parts: Vec<Expr>) -> Vec<Expr> {
    let (mut sets, mut others) = (BTreeMap::<Field, Vec<Value>>::new(), Vec::new());
    for part in parts {
        if let Expr::Compare(subject, _, operands) = &part
            && let (Expr::Field(field), [(Comparison::Eq, Expr::Literal(value))]) = (&**subject, &operands[..])
        {
            sets.entry(field.clone()).or_default().push(value.clone());
        } else {
            others.push(part);
        }
    }
    sets.into_iter()
        .map(|(field, values)| Expr::In(Expr::Field(field).into(), Set::new(values)))
        .chain(others)
        .collect()
}

fn bytes_of(value: &Value) -> usize {
    size_of::<i64>()
        + match value {
            Value::String(text) | Value::Json(text) => text.len(),
            Value::Binary(bytes) => bytes.len(),
            Value::List(values) => values.iter().map(bytes_of).sum(),
            _ => 0,
        }
}
