//! Resolves names and parameters, checks types and folds constants.
//!
//! Invariant: an expression that binds cannot fail on any row. What cannot be known from the schema (the kind of
//! a JSON value, an overflow) makes a result NULL instead, or in an update refuses the row. Only what the table's
//! feature level has is bound.

mod calls;
mod conditions;
mod formula;
mod types;

use std::collections::BTreeSet;

use lockstep_model::{
    Column, ColumnType, Error, FeatureLevel, Params, Result, Table, Value, limits, nearest_hint, quoted,
};

pub use self::types::constant_as;
use self::types::{NUMBER, Operand, Type, unify};
use crate::expr::{Arithmetic, Expr, Field};
use crate::json::Step;
use crate::syntax::{Node, Syntax};
use crate::token::Place;
use crate::{Rank, parse, row};

/// The parameter that `now()` stands for. No `$name` can spell it.
pub const NOW: &str = "now()";

/// The parameters that an expression uses.
#[derive(Clone, Debug, Default)]
pub struct Bound {
    pub names: BTreeSet<String>,
    /// Each use of a parameter copies it, so a short filter could otherwise fill the memory.
    pub bytes: usize,
}

pub(crate) struct Binder<'a> {
    table: &'a Table,
    params: &'a Params,
    ranks: &'a [Rank],
    fold: fn(Expr) -> Expr,
    /// What the slots of fields refer to.
    pub columns: Vec<Column>,
    pub bound: Bound,
}

impl<'a> Binder<'a> {
    pub fn new(table: &'a Table, params: &'a Params, ranks: &'a [Rank]) -> Self {
        Self { table, params, ranks, fold: row::fold, columns: Vec::new(), bound: Bound::default() }
    }

    pub fn for_update(table: &'a Table, params: &'a Params) -> Self {
        Self { fold: row::fold_strictly, ..Self::new(table, params, &[]) }
    }

    /// Parses `sql` and binds it by `rule`. An error starts with `what`.
    pub fn compile<T>(&mut self, what: &str, sql: &str, rule: impl FnOnce(&mut Self, &Node) -> Result<T>) -> Result<T> {
        if sql.len() > limits::FILTER_BYTES {
            let (length, limit) = (sql.len(), limits::FILTER_BYTES);
            return Err(Error::too_large(format!("the {what} has {length} bytes, and the limit is {limit}")));
        }
        let bound = parse::parse(sql).and_then(|node| rule(self, &node));
        bound.map_err(|error| Error::new(error.code, format!("{what}, {}", error.message)))
    }

    pub fn value(&mut self, node: &Node) -> Result<(Expr, ColumnType)> {
        self.needs_second_level("an expression outside a filter", node.place)?;
        let Operand { expr, ty, place } = self.operand(node)?;
        let hint = if ty == Type::Interval { "; use extract(epoch FROM …) for its seconds" } else { "" };
        Ok((expr, ty.column_type().ok_or_else(|| place.error(format!("{} cannot be a result{hint}", ty.name())))?))
    }

    fn operand(&mut self, node: &Node) -> Result<Operand> {
        let place = node.place;
        let bound = match &node.syntax {
            Syntax::Literal(value) => return self.literal(value.clone(), place),
            Syntax::Parameter(name) => return self.parameter(name, place).and_then(|value| self.literal(value, place)),
            Syntax::List(_) => {
                let cause =
                    "a list can only follow IN, or be given to array_has_any; compare rows as in (a, b) IN ((1, 2))";
                return Err(place.error(cause));
            }
            Syntax::Name(name, path) => self.field(name, path).map_err(|error| place.locate(error)),
            Syntax::Call(name, arguments) => self.call(name, arguments, place),
            Syntax::Cast(subject, name) => self.cast(subject, name, place),
            Syntax::Case(subject, branches, otherwise) => {
                self.case(subject.as_deref(), branches, otherwise.as_deref(), place)
            }
            Syntax::Arithmetic(first, rest) => self.arithmetic(first, rest),
            _ => self.test(node).map(|expr| (expr, Type::Bool)),
        };
        bound.map(|(expr, ty)| Operand { expr: (self.fold)(expr), ty, place })
    }

    fn operands(&mut self, nodes: &[Node]) -> Result<Vec<Operand>> {
        let mut operands = Vec::with_capacity(nodes.len());
        for node in nodes {
            operands.push(self.operand(node)?);
        }
        Ok(operands)
    }

    fn literal(&self, value: Value, place: Place) -> Result<Operand> {
        Operand::literal(value, place, self.table.level)
    }

    fn needs_second_level(&self, what: &str, place: Place) -> Result<()> {
        self.table.level.allow(FeatureLevel::SECOND, what).map_err(|error| place.locate(error))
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

    fn field(&mut self, name: &str, path: &[Step]) -> Result<(Expr, Type)> {
        if let Some(&rank) = Rank::ALL.iter().find(|rank| rank.name() == name && path.is_empty()) {
            let missing = || Error::invalid_argument(format!("there is no {name} here"));
            return self.ranks.contains(&rank).then_some((Expr::Rank(rank), Type::Float)).ok_or_else(missing);
        }
        let column = self.table.column(name).map_err(|unknown| {
            let hint = match name.to_ascii_lowercase().as_str() {
                "current_timestamp" | "current_date" => "; use now() or date_trunc('day', now())".to_owned(),
                _ if name.starts_with('_') => nearest_hint(name, self.ranks.iter().map(|rank| rank.name())),
                _ => String::new(),
            };
            if hint.is_empty() {
                unknown
            } else {
                Error::invalid_argument(format!("unknown column {}{hint}", quoted(name)))
            }
        })?;
        let ty = match (column.ty, path) {
            (ty, []) => Type::of_column(ty),
            (ColumnType::Json, _) if path.contains(&Step::Every) => Type::JsonList,
            (ColumnType::Json, _) => Type::Json,
            (ColumnType::StringList, [Step::Index(_)]) => Type::String,
            (ty, _) => {
                return Err(Error::invalid_argument(format!(
                    "a path needs a json column, and {} is {ty}",
                    quoted(name)
                )));
            }
        };
        let slot = self.columns.iter().position(|known| known.id == column.id).unwrap_or_else(|| {
            self.columns.push(column.clone());
            self.columns.len() - 1
        });
        let keys = path.iter().map_while(|step| if let Step::Key(key) = step { Some(key.clone()) } else { None });
        let field = Field { slot, path: keys.collect() };
        match &path[field.path.len()..] {
            [] => Ok((Expr::Field(field), ty)),
            rest => {
                self.table.level.allow(FeatureLevel::SECOND, "a path into an array")?;
                Ok((Expr::Descend(field, rest.to_vec()), ty))
            }
        }
    }

    fn arithmetic(&mut self, first: &Node, rest: &[(Arithmetic, Node)]) -> Result<(Expr, Type)> {
        let first = self.operand(first)?;
        let (mut ty, mut steps) = (first.ty, Vec::with_capacity(rest.len()));
        for (operator, node) in rest {
            let mut operand = self.operand(node)?;
            ty = self.result_type((ty, first.place), *operator, &mut operand)?;
            steps.push((*operator, operand.expr));
        }
        Ok((Expr::Arithmetic(first.expr.into(), steps), ty))
    }

    fn result_type(&self, (left, place): (Type, Place), operator: Arithmetic, right: &mut Operand) -> Result<Type> {
        if !left.is_time() && !right.ty.is_time() {
            for (ty, place) in [(left, place), (right.ty, right.place)] {
                Operand { expr: Expr::Literal(Value::Null), ty, place }.expect(NUMBER)?;
            }
            return Ok(left.with_number(right.ty));
        }
        self.needs_second_level("arithmetic on times", place)?;
        right.adapt_to(left, self.table.level)?;
        left.with_time(operator, right.ty).ok_or_else(|| {
            let (left, name) = (left.name(), right.ty.name());
            right
                .place
                .error(format!("cannot calculate this with {left} and {name}; write as in made - interval '1 day' * 7"))
        })
    }

    fn case(
        &mut self,
        subject: Option<&Node>,
        branches: &[(Node, Node)],
        otherwise: Option<&Node>,
        place: Place,
    ) -> Result<(Expr, Type)> {
        self.needs_second_level("CASE", place)?;
        let (subject, level) = (subject.map(|subject| self.operand(subject)).transpose()?, self.table.level);
        let (mut whens, mut results) = (Vec::new(), Vec::new());
        for (when, then) in branches {
            whens.push(self.when(subject.as_ref(), when)?);
            results.push(self.operand(then)?);
        }
        results.extend(otherwise.map(|otherwise| self.operand(otherwise)).transpose()?);
        let (mut results, ty) = unify(results, level)?;
        let otherwise = results.drain(whens.len()..).next().unwrap_or(Expr::Literal(Value::Null));
        let subject = subject.map_or(Expr::Literal(true.into()), |subject| subject.expr);
        Ok((Expr::Case(subject.into(), whens.into_iter().zip(results).collect(), otherwise.into()), ty))
    }

    fn when(&mut self, subject: Option<&Operand>, when: &Node) -> Result<Expr> {
        match subject {
            Some(subject) => self.operand(when)?.comparable_with(subject.ty, self.table.level),
            None => self.predicate(when),
        }
    }
}

fn bytes_of(value: &Value) -> usize {
    size_of::<i64>()
        + match value {
            Value::String(text) | Value::Json(text) | Value::BigInt(text) => text.len(),
            Value::Binary(bytes) => bytes.len(),
            Value::List(values) => values.iter().map(bytes_of).sum(),
            _ => 0,
        }
}
