//! Conversions between the messages of [`crate::v1`] and the model's types, in both directions.
//!
//! Invariant: a round trip changes no meaning. A request is made with `new(table, request)`, since the model's
//! requests do not name their table; whatever can be malformed on the wire converts by `TryFrom`.

mod changes;
mod read;
mod status;
mod table;
mod write;

use lockstep_model::{Error, Result};

fn all<A, B: From<A>>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}

fn try_all<A, B: TryFrom<A, Error = Error>>(items: Vec<A>) -> Result<Vec<B>> {
    items.into_iter().map(B::try_from).collect()
}

fn missing(field: &str) -> Error {
    Error::invalid_argument(format!("{field} must be set"))
}

/// Protobuf enums are open: any number may arrive.
fn known<E: TryFrom<i32>>(field: &str, number: i32) -> Result<E> {
    E::try_from(number).map_err(|_| Error::invalid_argument(format!("unknown {field} {number}")))
}

/// Maps an enum of the model onto one of the wire, whose zero value stands for `None`.
macro_rules! enum_pair {
    ($name:ident, $($variant:ident),*) => {
        impl From<lockstep_model::$name> for crate::v1::$name {
            fn from(value: lockstep_model::$name) -> Self {
                match value {
                    $(lockstep_model::$name::$variant => Self::$variant),*
                }
            }
        }

        impl crate::v1::$name {
            fn stated(field: &str, number: i32) -> Result<Option<lockstep_model::$name>> {
                Ok(match super::known(field, number)? {
                    Self::Unspecified => None,
                    $(Self::$variant => Some(lockstep_model::$name::$variant)),*
                })
            }
        }
    };
}

/// Converts, both ways, between two structs whose fields have the same names and types.
macro_rules! struct_pair {
    ($model:ident, $wire:ident, $($field:ident),*) => {
        impl From<lockstep_model::$model> for crate::v1::$wire {
            fn from(value: lockstep_model::$model) -> Self {
                Self { $($field: value.$field),* }
            }
        }

        impl From<crate::v1::$wire> for lockstep_model::$model {
            fn from(value: crate::v1::$wire) -> Self {
                Self { $($field: value.$field),* }
            }
        }
    };
}

use {enum_pair, struct_pair};
