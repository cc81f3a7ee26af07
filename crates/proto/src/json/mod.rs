//! The JSON form of the API: rows to and from Arrow, and the body of every request and reply.
//!
//! Invariant: no digit is lost in either direction, and no input can overflow the stack or make memory grow
//! far beyond its own size. The OpenAPI document is generated from the types here.

mod cells;
mod changes;
mod near;
mod parse;
mod read;
mod reader;
mod replies;
mod row;
mod status;
mod table;
mod text;
mod write;

pub use changes::*;
use parse::{List, Object, Small};
pub use parse::{Param, parse};
pub use read::*;
pub use reader::RowReader;
pub use replies::*;
pub use row::{Cell, JsonValue, Row, Rows};
pub use status::*;
pub use table::*;
pub use text::Text;
pub use write::*;

/// Gives a type that is read or written by hand its schema.
macro_rules! schema {
    ($ty:ty, $name:literal, $schema:tt) => {
        impl schemars::JsonSchema for $ty {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                $name.into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

use schema;
