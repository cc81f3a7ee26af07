//! Everything that an approximate answer depends on, apart from the rows and the request.
//!
//! Invariant: a codebook is immutable, and [`Codebook::from_bytes`] gives every replica the same one.

use lockstep_model::{Blob, Corrupt, Error, Result, codec, limits};
use xxhash_rust::xxh3::xxh3_64;

use crate::codes::{CodeWriter, Codes, Shape};
use crate::flat::{self, FlatCodebook};
use crate::tree::{self, TreeCodebook};
use crate::{CodedSource, Demand, Found, Rows};

pub struct Codebook(pub(crate) Format);

pub(crate) enum Format {
    Flat(FlatCodebook),
    Tree(TreeCodebook),
}

impl Codebook {
    /// The format number, the fields, and a checksum of both.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.shape().format.to_le_bytes().to_vec();
        match &self.0 {
            Format::Flat(flat) => codec::encode_into(&mut bytes, flat),
            Format::Tree(tree) => codec::encode_into(&mut bytes, tree),
        }
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |reason: &str| Error::internal(format!("cannot read a codebook: {reason}"));
        let (format, fields) = checked(bytes).ok_or_else(|| refuse("it fails its checksum"))?;
        let format = match format {
            flat::FORMAT => Some(codec::decode(fields)?).filter(FlatCodebook::is_well_formed).map(Format::Flat),
            tree::FORMAT => Some(codec::decode(fields)?).filter(TreeCodebook::is_well_formed).map(Format::Tree),
            other => {
                return Err(refuse(&format!("it has format {other}, and this build reads up to {}", tree::FORMAT)));
            }
        };
        let fits = |codebook: &Self| (1..=limits::DIMENSIONS as usize).contains(&codebook.dimensions());
        format.map(Self).filter(fits).ok_or_else(|| refuse("its parts do not fit together"))
    }

    /// Whether these bytes pass their checksum.
    pub fn is_intact(bytes: &[u8]) -> bool {
        checked(bytes).is_some()
    }

    /// Whether these are the bytes of a codebook in the first release's format.
    pub fn is_outdated(bytes: &[u8]) -> bool {
        bytes.starts_with(&flat::FORMAT.to_le_bytes())
    }

    pub fn dimensions(&self) -> usize {
        match &self.0 {
            Format::Flat(flat) => flat.cells.dimensions(),
            Format::Tree(tree) => tree.origin.len(),
        }
    }

    pub fn cell_count(&self) -> usize {
        self.shape().cells
    }

    pub fn encoder(&self) -> Encoder<'_> {
        Encoder { codebook: self, writer: CodeWriter::new(self.shape()) }
    }

    /// Opens what an [`Encoder`] of this codebook wrote, or a merge of that.
    pub fn open_codes(&self, blob: Blob) -> Result<Codes, Corrupt> {
        Codes::open(self.shape(), blob)
    }

    /// About how many rows could be measured in the time of [`Codebook::search`]; `None` if measuring every match is
    /// quicker. It follows from the codebook and `demand` alone.
    pub fn cost(&self, demand: &Demand) -> Option<usize> {
        let cost = match &self.0 {
            Format::Flat(flat) => flat.calibration.budget(demand)?.cost(demand),
            Format::Tree(tree) => tree.cost(demand),
        };
        (cost < demand.matches).then_some(cost)
    }

    /// Finds at least `k` rows, if that many match.
    pub fn search<'v, R: Rows<'v>>(
        &self,
        query: &[f32],
        sources: &[CodedSource],
        demand: &Demand,
        rows: &mut R,
    ) -> Result<Found, R::Error> {
        match &self.0 {
            Format::Flat(flat) => flat.search(query, sources, demand, rows),
            Format::Tree(tree) => tree.search(query, sources, demand, rows),
        }
    }

    fn shape(&self) -> Shape {
        match &self.0 {
            Format::Flat(flat) => flat.shape(),
            Format::Tree(tree) => tree.shape(),
        }
    }
}

/// The format and the fields, if they pass the checksum.
fn checked(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (covered, _) =
        bytes.split_last_chunk().filter(|(covered, sum)| xxh3_64(covered) == u64::from_le_bytes(**sum))?;
    covered.split_first_chunk().map(|(format, fields)| (u32::from_le_bytes(*format), fields))
}

/// Encodes the rows of one source.
pub struct Encoder<'a> {
    codebook: &'a Codebook,
    writer: CodeWriter,
}

impl Encoder<'_> {
    /// Adds a row that has a vector, which must have the codebook's dimensions.
    pub fn push(&mut self, row: u32, vector: &[f32]) {
        debug_assert_eq!(vector.len(), self.codebook.dimensions());
        match &self.codebook.0 {
            Format::Flat(flat) => flat.encode(row, vector, &mut self.writer),
            Format::Tree(tree) => tree.encode(row, vector, &mut self.writer),
        }
    }

    /// The bytes for [`Codebook::open_codes`].
    pub fn finish(self) -> Vec<u8> {
        self.writer.finish()
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::{Metric, RowMask};
    use rand::prelude::*;

    use super::*;
    use crate::testing::{Case, LEVELS, coded};

    #[test]
    fn a_codebook_survives_its_encoding_and_damage_is_refused() {
        for level in LEVELS {
            let bytes = Case::new(1, level, Metric::Cosine, 5, 600).codebook.to_bytes();
            assert_eq!(Codebook::from_bytes(&bytes).unwrap().to_bytes(), bytes);
            assert_eq!(Codebook::is_outdated(&bytes), level.is_first());
            for at in 0..bytes.len() {
                let mut damaged = bytes.clone();
                damaged[at] ^= 4;
                assert!(Codebook::from_bytes(&damaged).is_err() && Codebook::from_bytes(&bytes[..at]).is_err());
            }
        }
    }

    #[test]
    fn merging_codes_equals_encoding_the_merged_rows() {
        for level in LEVELS {
            let case = Case::new(2, level, Metric::L2, 70, 600);
            for seed in 0..40 {
                let mut rng = StdRng::seed_from_u64(seed);
                let sources = case.scatter(&mut rng);
                let inputs: Vec<Codes> = sources.iter().map(|keys| case.codes(keys)).collect();
                let kept: Vec<usize> = (0..case.rows.len()).filter(|_| rng.random_ratio(seed as u32, 40)).collect();
                let new_row = |input: usize, row: u32| kept.binary_search(&sources[input][row as usize]).ok();
                let merged = Codes::merge(&Vec::from_iter(&inputs), &|input, row| Some(new_row(input, row)? as u32));
                assert_eq!(merged.unwrap(), case.encode(&kept), "seed {seed}");
            }
        }
    }

    #[test]
    fn damaged_codes_never_panic_and_foreign_ones_are_refused() {
        for (level, rows) in LEVELS.into_iter().flat_map(|level| [(level, 5), (level, 40)]) {
            let case = Case::new(3, level, Metric::Dot, 3, 600);
            let bytes = case.encode(&Vec::from_iter(0..rows));
            let foreign = Case::new(4, level, Metric::Dot, 3, 600).codebook;
            let refusal = foreign.open_codes(Blob::in_memory(bytes.clone())).unwrap_err();
            assert!(refusal.reason.contains("another codebook"));
            for at in 0..bytes.len() {
                assert!(case.codebook.open_codes(Blob::in_memory(bytes[..at].to_vec())).is_err());
                let mut damaged = bytes.clone();
                damaged[at] ^= 0x81;
                let Ok(codes) = case.codebook.open_codes(Blob::in_memory(damaged)) else { continue };
                let (mask, demand) = (RowMask::all(rows), case.demand(40, rows));
                let mut coded_rows = |at: crate::Address| &case.rows[..rows][at.row as usize][..];
                drop(case.codebook.search(&case.rows[0], &[coded(0, &codes, &mask)], &demand, &mut coded_rows));
                drop(Codes::merge(&[&codes], &|_, row| Some(row)));
            }
        }
    }
}
