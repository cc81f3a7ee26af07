//! Nearest-neighbour search whose answers do not depend on the CPU or on how rows are laid out.
//!
//! A shard is a list of *sources*, each an immutable, key-sorted run of rows with a mask of the
//! rows that a read may use. This crate knows them by number only, and never sees a key.
//!
//! - [`Nearest`] ranks rows at full precision. Offering it every row is exact search.
//! - [`train`] makes a [`Codebook`] from a sample: cells, 4-bit sub-quantizers, and a calibration.
//! - [`Encoder`] turns the vectors of one source into [`Codes`]. A row's cell and code depend on
//!   that row and the codebook alone, so [`Codes::merge`] can copy them when sources are compacted.
//! - [`Codebook::plan`] decides from logical counts whether a search is approximate, and
//!   [`Codebook::shortlist`] then picks the rows to offer to [`Nearest`].

mod aligned;
mod calibration;
mod cells;
mod codebook;
mod codes;
mod distance;
mod kernel;
mod nearest;
mod quantizer;
mod shortlist;
#[cfg(test)]
mod testing;
mod train;

pub use calibration::{Budget, Demand};
pub use codebook::Codebook;
pub use codes::{Codes, Encoder};
pub use distance::distance;
pub use kernel::instruction_set;
pub use nearest::{Address, Nearest, Neighbour};
pub use shortlist::{CodedSource, Shortlist};
pub use train::{MIN_TRAINING_ROWS, sample_rows, train};
