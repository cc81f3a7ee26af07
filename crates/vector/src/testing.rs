//! Seeded data for the tests.

use lockstep_model::{Blob, Metric, RowMask};
use rand::prelude::*;

use crate::{Codebook, CodedSource, Codes, Encoder, sample_rows, train};

pub const METRICS: [Metric; 3] = [Metric::L2, Metric::Cosine, Metric::Dot];

pub fn coded<'a>(number: u32, codes: &'a Codes, mask: &'a RowMask) -> CodedSource<'a> {
    CodedSource { number, codes, mask, hides_rows: mask.count() < mask.universe() }
}

/// Clustered rows, whose keys are their places, with queries drawn like them and a codebook.
pub struct Case {
    pub rows: Vec<Vec<f32>>,
    pub queries: Vec<Vec<f32>>,
    pub codebook: Codebook,
}

impl Case {
    pub fn new(seed: u64, metric: Metric, dimensions: usize, rows: usize) -> Self {
        Self::sampled(seed, metric, dimensions, rows, sample_rows(dimensions))
    }

    pub fn sampled(seed: u64, metric: Metric, dimensions: usize, rows: usize, sample: usize) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut centre = || (0..dimensions).map(|_| rng.random_range(-1.0..1.0)).collect::<Vec<f32>>();
        let centres: Vec<_> = (0..30).map(|_| centre()).collect();
        let mut draw = || centres.choose(&mut rng).unwrap().iter().map(|at| at + rng.random_range(-0.5..0.5)).collect();
        let rows: Vec<Vec<f32>> = (0..rows).map(|_| draw()).collect();
        let queries = (0..100).map(|_| draw()).collect();
        let codebook = train(metric, dimensions, rows[..sample.min(rows.len())].concat(), rows.len() as u64).unwrap();
        Self { rows, queries, codebook }
    }

    /// Deals the keys out to sources of very different sizes.
    pub fn scatter(&self, rng: &mut StdRng) -> Vec<Vec<usize>> {
        let mut sources = vec![Vec::new(); rng.random_range(1..12)];
        for key in 0..self.rows.len() {
            let source = (rng.random::<u32>().trailing_zeros() as usize).min(sources.len() - 1);
            sources[source].push(key);
        }
        sources.shuffle(rng);
        sources
    }

    pub fn encode(&self, keys: &[usize]) -> Vec<u8> {
        let mut encoder = Encoder::new(&self.codebook);
        (0..).zip(keys).for_each(|(row, &key)| encoder.push(row, &self.rows[key]));
        encoder.finish()
    }

    pub fn codes(&self, keys: &[usize]) -> Codes {
        Codes::open(&self.codebook, Blob::in_memory(self.encode(keys))).unwrap()
    }
}
