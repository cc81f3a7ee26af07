//! The first release's codebooks: one level of cells, one cell for each row, and a search that stops at a count.
//!
//! Invariant: its answers are the first release's to the bit, since replicas of both builds may share a shard.

pub(crate) mod calibration;
mod shortlist;

use lockstep_model::{Metric, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use self::calibration::{Budget, Calibration};
use crate::cells::Cells;
use crate::codes::{CodeWriter, Shape};
use crate::distance::point_of;
use crate::quantizer::Quantizer;
use crate::{CodedSource, Demand, Found, Nearest, Rows};

/// Covers the fields below, and the arithmetic that turns a row into its cell and code.
pub(crate) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct FlatCodebook {
    pub metric: Metric,
    pub cells: Cells,
    /// Its words describe a point itself, not the point's offset from a centroid.
    pub quantizer: Quantizer,
    pub calibration: Calibration,
    /// Tells this codebook's codes from any other's.
    fingerprint: u64,
}

impl FlatCodebook {
    pub fn uncalibrated(metric: Metric, cells: Cells, quantizer: Quantizer) -> Self {
        let fingerprint = xxh3_64(&codec::encode(&(metric, &cells, &quantizer)));
        Self { metric, cells, quantizer, calibration: Calibration::default(), fingerprint }
    }

    pub fn is_well_formed(&self) -> bool {
        self.cells.is_well_formed() && self.quantizer.is_well_formed(self.cells.dimensions())
    }

    pub fn shape(&self) -> Shape {
        let (cells, subspaces) = (self.cells.count(), self.quantizer.subspaces());
        Shape { format: FORMAT, fingerprint: self.fingerprint, cells, subspaces }
    }

    pub fn encode(&self, row: u32, vector: &[f32], writer: &mut CodeWriter) {
        let point = point_of(self.metric, vector);
        writer.push(self.cells.assign(&point), row, &self.quantizer.encode(&point), None);
    }

    pub fn search<'v, R: Rows<'v>>(
        &self,
        query: &[f32],
        sources: &[CodedSource],
        demand: &Demand,
        rows: &mut R,
    ) -> Result<Found, R::Error> {
        let everything = Budget { candidates: demand.matches, shortlist: demand.matches };
        let shortlist = self.shortlist(query, sources, self.calibration.budget(demand).unwrap_or(everything))?;
        let mut offers = Vec::with_capacity(shortlist.rows.len());
        for address in shortlist.rows {
            offers.extend(rows.vector(address)?.map(|vector| (address, vector)));
        }
        let mut nearest = Nearest::new(self.metric, query, demand.k);
        nearest.offer(&offers);
        Ok(Found { neighbours: nearest.finish(), cells: shortlist.cells, estimated: shortlist.candidates })
    }
}
