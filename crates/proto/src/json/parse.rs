//! Reads a request body strictly, with errors that say where the fault is.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use lockstep_model::{Error, Result, Value, limits};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::FIELD_BYTES;

const MESSAGE_BYTES: usize = 600;

/// Parses one JSON object. No bytes at all stand for `{}`.
pub fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    let text = str::from_utf8(body)
        .map_err(|error| Error::invalid_argument(format!("the body is not UTF-8 at byte {}", error.valid_up_to())))?;
    let text = if text.is_empty() { "{}" } else { text };
    serde_json::from_str(text).map(|Object(value)| value).map_err(|error| {
        // Tracking the path costs allocations, so only a body that failed is read that way.
        let again = serde_path_to_error::deserialize::<_, Object<T>>(&mut serde_json::Deserializer::from_str(text));
        let message = match again {
            _ if !error.is_data() => format!("the body is not valid JSON: {error}"),
            Err(located) if located.path().iter().len() > 0 => located.to_string(),
            _ => error.to_string(),
        };
        Error::invalid_argument(shortened(message))
    })
}

/// serde quotes an offending string in full. The cause is at the start of a message, and the place at its end.
fn shortened(message: String) -> String {
    if message.len() <= MESSAGE_BYTES {
        return message;
    }
    let head = &message[..message.floor_char_boundary(MESSAGE_BYTES / 2)];
    let tail = &message[message.ceil_char_boundary(message.len() - MESSAGE_BYTES / 2)..];
    format!("{head}…{tail}")
}

/// A struct that must be spelled as an object. serde alone also takes an array of its fields.
#[derive(Debug)]
pub(super) struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Object)
    }
}

/// An array of ops or keys, which stops growing once it is known to be too long.
#[derive(Debug)]
pub(super) struct List<T>(Vec<T>);

impl<T> List<T> {
    pub(super) fn items(&self, what: &str) -> Result<&[T]> {
        if self.0.len() > limits::REQUEST_ROWS {
            return Err(Error::too_large(format!("a request has at most {} {what}", limits::REQUEST_ROWS)));
        }
        Ok(&self.0)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an array")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Vec<T>, A::Error> {
                let mut items = Vec::new();
                while let Some(item) = seq.next_element()? {
                    items.push(item);
                    if items.len() > limits::REQUEST_ROWS {
                        while seq.next_element::<IgnoredAny>()?.is_some() {}
                        break;
                    }
                }
                Ok(items)
            }
        }

        deserializer.deserialize_seq(Items(PhantomData)).map(List)
    }
}

/// A field beside the rows or keys of a large request, refused past [`FIELD_BYTES`] before it is decoded.
#[derive(Debug, Default)]
pub(super) struct Small<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Small<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get();
        if text.len() > FIELD_BYTES {
            return Err(de::Error::custom(format_args!("this field is over {} MiB", FIELD_BYTES >> 20)));
        }
        serde_json::from_str(text).map(Small).map_err(|error| de::Error::custom(cause(&error)))
    }
}

/// The message of an error in a fragment, whose line and column would be mistaken for the whole input's.
pub(super) fn cause(error: &serde_json::Error) -> String {
    let mut message = error.to_string();
    message.truncate(message.rfind(" at line ").unwrap_or(message.len()));
    shortened(message)
}

macro_rules! schema_of {
    ($wrapper:ty, $inner:ty) => {
        impl<T: JsonSchema> JsonSchema for $wrapper {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                <$inner>::schema_name()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                generator.subschema_for::<$inner>()
            }
        }
    };
}

schema_of!(Object<T>, T);
schema_of!(Small<T>, T);
schema_of!(List<T>, Vec<T>);

/// A value bound to a filter's `$name`: a scalar, or an array of scalars.
#[derive(Clone, Debug)]
pub struct Param(pub Value);

super::schema!(Param, "Param", {
    "description": "The value of a filter's $name. A timestamp or binary value is a string.",
    "type": ["null", "boolean", "number", "string", "array"],
    "items": {"type": ["null", "boolean", "number", "string"]},
});

impl<'de> Deserialize<'de> for Param {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        ParamVisitor { in_list: false }.read(&text).map(Param)
    }
}

struct ParamVisitor {
    in_list: bool,
}

impl ParamVisitor {
    /// It starts from the text, since serde would round an integer that 64 bits cannot hold.
    fn read<E: de::Error>(self, text: &RawValue) -> Result<Value, E> {
        let other = || serde_json::Deserializer::from_str(text.get()).deserialize_any(self);
        Value::parse_integer(text.get()).map_or_else(other, Ok).map_err(|error| E::custom(cause(&error)))
    }
}

impl<'de> Visitor<'de> for ParamVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("null, a bool, a number, a string, or a flat array of those")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        if self.in_list {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        }
        let mut values = Vec::new();
        while let Some(text) = seq.next_element()? {
            let at = |error: A::Error| de::Error::custom(format_args!("element {}: {error}", values.len()));
            values.push(Self { in_list: true }.read(text).map_err(at)?);
        }
        Ok(values.into())
    }
}
