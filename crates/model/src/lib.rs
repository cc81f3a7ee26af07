//! Lockstep's vocabulary: schemas, values, keys, requests, errors and limits. Nothing here does I/O.

mod analyzer;
mod blob;
pub mod codec;
mod command;
mod definition;
mod error;
mod ids;
pub mod ipc;
mod key;
mod level;
pub mod limits;
mod mask;
mod read;
pub mod rows;
mod schema;
mod status;
mod synonyms;
pub mod timestamp;
mod value;
mod write;

pub use analyzer::{Analyzer, Language, analyzer_in};
pub use blob::{Blob, Corrupt, PAGE_BYTES, page_checksums};
pub use command::*;
pub use definition::*;
pub use error::*;
pub use ids::*;
pub use key::{Key, KeyEncoder};
pub use level::FeatureLevel;
pub use mask::RowMask;
pub use read::*;
pub use schema::*;
pub use status::*;
pub use synonyms::{Synonyms, check_synonyms};
pub use value::{Value, cmp_digits, cmp_digits_float, cmp_int_float};
pub use write::*;
