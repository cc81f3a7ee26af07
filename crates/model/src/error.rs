//! The one error that crosses crates and reaches users: a public code, and a message that names the cause.

use serde::{Deserialize, Serialize};

use crate::Corrupt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    Unauthenticated,
    PermissionDenied,
    NotFound,
    AlreadyExists,
    SnapshotExpired,
    TooLarge,
    Overloaded,
    Internal,
    Unavailable,
    DiskFull,
}

/// What became of a write that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// No attempt of it has applied, or can apply, in any shard.
    NotApplied,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// Set on failed writes only.
    pub outcome: Option<Outcome>,
}

macro_rules! codes {
    ($($code:ident $name:ident),*) => {
        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code),*];

            /// The name that the API uses.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$code => stringify!($name)),*
                }
            }
        }

        impl Error {
            $(pub fn $name(message: impl Into<String>) -> Self {
                Self::new(Code::$code, message)
            })*
        }
    };
}

codes!(
    InvalidArgument invalid_argument, Unauthenticated unauthenticated, PermissionDenied permission_denied,
    NotFound not_found, AlreadyExists already_exists, SnapshotExpired snapshot_expired, TooLarge too_large,
    Overloaded overloaded, Internal internal, Unavailable unavailable, DiskFull disk_full
);

impl Code {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }
}

impl Outcome {
    /// The name that the API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::NotApplied => "not_applied",
            Self::Unknown => "unknown",
        }
    }
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), outcome: None }
    }

    /// Puts the place in front of the message: `op 3: column "price": …`.
    #[doc(hidden)]
    pub fn at(mut self, place: impl std::fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    #[doc(hidden)]
    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.outcome = Some(outcome);
        self
    }
}

impl From<Corrupt> for Error {
    fn from(corrupt: Corrupt) -> Self {
        Self::internal(corrupt.to_string())
    }
}

/// Users' text in quotes for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(128) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// `; did you mean "…"?` for the nearest of `known`, or nothing if none is near.
pub fn nearest_hint<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name: String = name.chars().take(256).flat_map(char::to_lowercase).collect();
    let distances = known.into_iter().map(|other| (strsim::osa_distance(&name, &other.to_lowercase()), other));
    match distances.min() {
        Some((distance, other)) if distance <= (name.chars().count() / 2).max(1) => {
            format!("; did you mean {}?", quoted(other))
        }
        _ => String::new(),
    }
}
