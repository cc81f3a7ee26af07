//! What is known of a value before any row is read, and how values of different types meet.

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_model::{ColumnType, Error, FeatureLevel, Result, Value, quoted};

use crate::expr::{Arithmetic, Expr};
use crate::function::{Cast, Function};
use crate::token::Place;
use crate::{Scalar, row, time};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Null,
    Bool,
    Int,
    Float,
    /// An integer or a float, which differs from row to row; or an integer that 64 bits cannot hold.
    Number,
    String,
    Binary,
    Timestamp,
    Interval,
    List,
    /// What a path with `[*]` finds.
    JsonList,
    Vector,
    /// Of any kind, which differs from row to row.
    Json,
}

pub(super) const NUMBER: &[Type] = &[Type::Int, Type::Float, Type::Number];
pub(super) const LIST: &[Type] = &[Type::List, Type::JsonList];

impl Type {
    pub fn of_column(ty: ColumnType) -> Self {
        match ty {
            ColumnType::Bool => Self::Bool,
            ColumnType::Int64 => Self::Int,
            ColumnType::Float64 => Self::Float,
            ColumnType::String => Self::String,
            ColumnType::Binary => Self::Binary,
            ColumnType::Timestamp => Self::Timestamp,
            ColumnType::StringList => Self::List,
            ColumnType::Json => Self::Json,
            ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => Self::Vector,
        }
    }

    /// The column that a reply would hold such values in.
    pub fn column_type(self) -> Option<ColumnType> {
        Some(match self {
            Self::Bool => ColumnType::Bool,
            Self::Int => ColumnType::Int64,
            Self::Float => ColumnType::Float64,
            Self::String => ColumnType::String,
            Self::Binary => ColumnType::Binary,
            Self::Timestamp => ColumnType::Timestamp,
            Self::List => ColumnType::StringList,
            Self::Null | Self::Number | Self::JsonList | Self::Json => ColumnType::Json,
            Self::Interval | Self::Vector => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Null => "NULL",
            Self::Bool => "a bool",
            Self::Int | Self::Float | Self::Number => "a number",
            Self::String => "a string",
            Self::Binary => "binary",
            Self::Timestamp => "a timestamp",
            Self::Interval => "an interval",
            Self::List | Self::JsonList => "a list",
            Self::Vector => "a vector",
            Self::Json => "json",
        }
    }

    pub fn is_number(self) -> bool {
        NUMBER.contains(&self)
    }

    pub fn is_time(self) -> bool {
        matches!(self, Self::Timestamp | Self::Interval)
    }

    /// The type of a result of arithmetic on two numbers, each of which may be NULL or come from JSON.
    pub fn with_number(self, other: Self) -> Self {
        match (self, other) {
            (Self::Float, _) | (_, Self::Float) => Self::Float,
            (Self::Int | Self::Null, Self::Int | Self::Null) => Self::Int,
            _ => Self::Number,
        }
    }

    /// The type of a result of arithmetic that has a timestamp or an interval in it.
    pub fn with_time(self, operator: Arithmetic, other: Self) -> Option<Self> {
        use Arithmetic::{Add, Multiply, Subtract};
        use Type::{Int, Interval, Json, Null, Number, Timestamp};
        match (self, operator, other) {
            (Timestamp, Add | Subtract, Interval) | (Interval, Add, Timestamp) => Some(Timestamp),
            (Timestamp, Subtract, Timestamp) | (Interval, Add | Subtract, Interval) => Some(Interval),
            (Interval, Multiply, Int | Number | Json) | (Int | Number | Json, Multiply, Interval) => Some(Interval),
            (Null, ..) | (.., Null) => Some(Null),
            _ => None,
        }
    }

    /// The type that holds the values of both.
    fn or(self, other: Self) -> Option<Self> {
        let fits_json = |ty: Self| ty.is_number() || matches!(ty, Self::Bool | Self::String);
        match (self, other) {
            (Self::Null, ty) | (ty, Self::Null) => Some(ty),
            _ if self == other => Some(self),
            _ if self.is_number() && other.is_number() => Some(self.with_number(other)),
            (Self::Json, ty) | (ty, Self::Json) if fits_json(ty) => Some(Self::Json),
            _ => None,
        }
    }
}

pub(super) struct Operand {
    pub expr: Expr,
    pub ty: Type,
    pub place: Place,
}

impl Operand {
    pub fn literal(value: Value, place: Place, level: FeatureLevel) -> Result<Self> {
        let ty = match value {
            Value::Null => Type::Null,
            Value::Bool(_) => Type::Bool,
            Value::Float(number) if !number.is_finite() => return Err(place.error("the number is not finite")),
            Value::Int(_) => Type::Int,
            Value::Float(_) => Type::Float,
            Value::BigInt(_) if level < FeatureLevel::SECOND => return Self::literal(rounded(&value), place, level),
            Value::BigInt(_) => Type::Number,
            Value::String(_) => Type::String,
            Value::Binary(_) => Type::Binary,
            Value::Timestamp(_) => Type::Timestamp,
            Value::List(_) => return Err(place.error("a list can only follow IN, or be given to array_has_any")),
            Value::Json(_) => return Err(place.error("a JSON object cannot be compared; compare a path inside it")),
        };
        Ok(Self { expr: Expr::Literal(value), ty, place })
    }

    pub fn expect(self, types: &[Type]) -> Result<Self> {
        if types.contains(&self.ty) || matches!(self.ty, Type::Null | Type::Json) {
            return Ok(self);
        }
        Err(self.place.error(format!("expected {}, found {}", types[0].name(), self.ty.name())))
    }

    /// Reads a constant as what it stands for where it meets a value of type `ty`.
    pub fn adapt_to(&mut self, ty: Type, level: FeatureLevel) -> Result<()> {
        if let Expr::Literal(value) = &self.expr
            && let Some(adapted) = adapted(value, ty, level)
        {
            *self = Self::literal(adapted.map_err(|error| self.place.locate(error))?, self.place, level)?;
        }
        Ok(())
    }

    pub fn comparable_with(mut self, subject: Type, level: FeatureLevel) -> Result<Expr> {
        self.adapt_to(subject, level)?;
        let hint = match (subject, self.ty) {
            (a, b) if LIST.contains(&a) || LIST.contains(&b) => "; use array_contains or array_has_any",
            (Type::Vector, _) | (_, Type::Vector) => "",
            (Type::Null | Type::Json, _) | (_, Type::Null | Type::Json) => return Ok(self.expr),
            (a, b) if a == b || a.is_number() && b.is_number() => return Ok(self.expr),
            _ => "",
        };
        Err(self.place.error(format!("cannot compare {} with {}{hint}", subject.name(), self.ty.name())))
    }
}

/// Brings the choices of a `CASE`, a `coalesce` or the like to one type.
pub(super) fn unify(mut choices: Vec<Operand>, level: FeatureLevel) -> Result<(Vec<Expr>, Type)> {
    let spelled = choices.iter().map(|choice| choice.ty).find(|ty| matches!(ty, Type::Timestamp | Type::Binary));
    let mut common = Type::Null;
    for choice in &mut choices {
        choice.adapt_to(spelled.unwrap_or(Type::Null), level)?;
        let clash = || format!("expected {} here too, found {}; use CAST", common.name(), choice.ty.name());
        common = common.or(choice.ty).ok_or_else(|| choice.place.error(clash()))?;
    }
    let widened = |Operand { expr, ty, .. }| match common {
        Type::Float if ty != common => row::fold(Expr::Call(Function::Cast(Cast::Float), vec![expr])),
        _ => expr,
    };
    Ok((choices.into_iter().map(widened).collect(), common))
}

/// What a constant stands for beside a column of type `ty`, as it would in a comparison with that column.
pub fn constant_as(value: &Value, ty: ColumnType) -> Result<Value> {
    adapted(value, Type::of_column(ty), FeatureLevel::NEWEST).unwrap_or_else(|| Ok(value.clone()))
}

/// `None` if it stands for itself.
fn adapted(value: &Value, ty: Type, level: FeatureLevel) -> Option<Result<Value>> {
    Some(match (value, ty) {
        (Value::String(text), Type::Timestamp) => time::parse_strictly(text)
            .or_else(|_| {
                let time = time::parse(text)?;
                level.allow(FeatureLevel::SECOND, "a time that is not in RFC 3339").map(|()| time)
            })
            .map(Value::Timestamp),
        (Value::String(text), Type::Binary) => BASE64_STANDARD
            .decode(text)
            .map(Value::Binary)
            .map_err(|_| Error::invalid_argument(format!("{} is not base64", quoted(text)))),
        // A float64 column rounded these digits too when they were written to it.
        (Value::BigInt(_), Type::Int | Type::Float) => Ok(rounded(value)),
        _ => return None,
    })
}

fn rounded(number: &Value) -> Value {
    Value::Float(Scalar::from(number).as_float().unwrap_or(f64::INFINITY))
}
