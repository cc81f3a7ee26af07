//! Everything that an approximate answer depends on, apart from the rows and the request.
//!
//! Invariant: a codebook is immutable, and [`Codebook::from_bytes`] gives every replica the same one.

use std::borrow::Cow;

use lockstep_model::{Error, Metric, Result, codec, limits};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::calibration::{Budget, Calibration, Demand};
use crate::cells::Cells;
use crate::kernel::{Cost, kernels};
use crate::quantizer::Quantizer;

/// Covers the fields below, and the arithmetic that turns a row into its cell and code.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Codebook {
    pub(crate) metric: Metric,
    pub(crate) cells: Cells,
    pub(crate) quantizer: Quantizer,
    pub(crate) calibration: Calibration,
    /// Tells this codebook's codes from any other's.
    pub(crate) fingerprint: u64,
}

impl Codebook {
    pub(crate) fn uncalibrated(metric: Metric, cells: Cells, quantizer: Quantizer) -> Self {
        let fingerprint = xxh3_64(&codec::encode(&(metric, &cells, &quantizer)));
        Self { metric, cells, quantizer, calibration: Calibration::default(), fingerprint }
    }

    /// The format number, the fields, and a checksum of both.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = FORMAT.to_le_bytes().to_vec();
        codec::encode_into(&mut bytes, self);
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |reason: &str| Error::internal(format!("cannot read a codebook: {reason}"));
        let (format, fields) = (bytes.split_last_chunk())
            .filter(|(covered, checksum)| xxh3_64(covered) == u64::from_le_bytes(**checksum))
            .and_then(|(covered, _)| covered.split_first_chunk())
            .ok_or_else(|| refuse("it fails its checksum"))?;
        let format = u32::from_le_bytes(*format);
        if format != FORMAT {
            return Err(refuse(&format!("it has format {format}, and this build reads {FORMAT}")));
        }
        let codebook: Self = codec::decode(fields)?;
        let well_formed = (1..=limits::DIMENSIONS as usize).contains(&codebook.dimensions())
            && codebook.cells.is_well_formed()
            && codebook.quantizer.is_well_formed(codebook.dimensions());
        if well_formed { Ok(codebook) } else { Err(refuse("its parts do not fit together")) }
    }

    pub fn dimensions(&self) -> usize {
        self.cells.dimensions()
    }

    pub fn cell_count(&self) -> usize {
        self.cells.count()
    }

    /// How much an approximate search must do to meet `demand`, or `None` if exact search is cheaper.
    pub fn plan(&self, demand: &Demand) -> Option<Budget> {
        self.calibration.plan(demand)
    }

    pub(crate) fn cost(&self) -> Cost {
        match self.metric {
            Metric::L2 | Metric::Cosine => Cost::SquaredDistance,
            Metric::Dot => Cost::NegatedProduct,
        }
    }
}

/// The point that stands for `vector` in a codebook. Among unit vectors, cosine ranks as L2 does.
pub(crate) fn point_of(metric: Metric, vector: &[f32]) -> Cow<'_, [f32]> {
    if metric != Metric::Cosine {
        return Cow::Borrowed(vector);
    }
    let length = kernels().product(vector, vector).sqrt();
    let scale = if length == 0.0 { 0.0 } else { 1.0 / length };
    vector.iter().map(|value| value * scale).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Case;

    #[test]
    fn a_codebook_survives_its_encoding_and_damage_is_refused() {
        let bytes = Case::new(1, Metric::Cosine, 5, 600).codebook.to_bytes();
        assert_eq!(Codebook::from_bytes(&bytes).unwrap().to_bytes(), bytes);
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            assert!(Codebook::from_bytes(&damaged).is_err() && Codebook::from_bytes(&bytes[..at]).is_err());
        }
    }
}
