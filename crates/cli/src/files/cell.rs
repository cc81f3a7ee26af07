//! One value as its file holds it, before it is given a column's type.

use std::borrow::Cow;

use base64::prelude::*;
use lockstep_model::timestamp;

use super::json;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// Text from a format without types, which may spell anything.
    Text(Cow<'a, str>),
    /// Valid JSON other than `null`.
    Json(Cow<'a, str>),
    Bool(bool),
    Int(i64),
    Float(f64),
    String(&'a str),
    Binary(&'a [u8]),
    Timestamp(i64),
    Floats(&'a [f64]),
}

impl<'a> Cell<'a> {
    pub fn of_json(json: &'a str) -> Self {
        if json == "null" { Self::Null } else { Self::Json(json.into()) }
    }

    /// The value as a `string` column would hold it: a string's content, and anything else in JSON's spelling.
    pub fn to_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::String(text) => Cow::Borrowed(text),
            Self::Json(text) => json::unquote(text).unwrap_or(Cow::Borrowed(text)),
            Self::Binary(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Timestamp(micros) => timestamp::format(*micros).into(),
            _ => self.to_json(),
        }
    }

    pub fn to_json(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "null".into(),
            Self::Json(text) => Cow::Borrowed(text),
            Self::Bool(flag) => flag.to_string().into(),
            Self::Int(number) => number.to_string().into(),
            Self::Float(number) => serde_json::Value::from(*number).to_string().into(),
            Self::Floats(numbers) => serde_json::Value::from(*numbers).to_string().into(),
            Self::Text(_) | Self::String(_) | Self::Binary(_) | Self::Timestamp(_) => {
                json::quote(&self.to_text()).into()
            }
        }
    }
}
