//! A query's vector in JSON. Its binary form is shorter, and far quicker to write and to read.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Debug, Default)]
pub(super) struct Near(pub Vec<f32>);

impl<'de> Deserialize<'de> for Near {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Near {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of numbers, or little-endian 32-bit floats in base64")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, numbers: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(numbers)).map(Self)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        let refuse = |why: &dyn fmt::Display| E::custom(format_args!("expected 32-bit floats in padded base64: {why}"));
        let bytes = STANDARD.decode(text).map_err(|error| refuse(&error))?;
        let (floats, []) = bytes.as_chunks() else { return Err(refuse(&format_args!("it has {} bytes", bytes.len()))) };
        Ok(Self(floats.iter().map(|&float| f32::from_le_bytes(float)).collect()))
    }
}

impl JsonSchema for Near {
    fn schema_name() -> Cow<'static, str> {
        "Near".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let packed = json_schema!({"type": "string", "description": "Little-endian 32-bit floats, in base64."});
        json_schema!({"anyOf": [generator.subschema_for::<Vec<f32>>(), packed]})
    }
}
