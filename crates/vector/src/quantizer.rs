//! Product quantization: a point is cut into subspaces, and each is replaced by the nearest of 16 words.

use serde::{Deserialize, Serialize};

use crate::aligned::AlignedBytes;
use crate::kernel::{Cost, GROUP, Lane, TableScale, WORDS, kernels};

/// The subspaces that the widest register scans at once. Codes are padded to a multiple of it.
const SCANNED_TOGETHER: usize = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct Quantizer {
    dimensions: usize,
    /// The adjacent dimensions that form one subspace.
    width: usize,
    /// `[group of subspaces][word][dimension in subspace]`. Padding is zero, and so costs nothing.
    words: Vec<Lane>,
}

impl Quantizer {
    /// A quantizer whose words are all zero. Short vectors get more bits for each dimension.
    pub fn blank(dimensions: usize) -> Self {
        let width = match dimensions {
            0..=64 => 1,
            65..=255 => 2,
            _ => 4,
        };
        let mut blank = Self { dimensions, width, words: Vec::new() };
        blank.words = vec![[0.0; GROUP]; blank.groups() * WORDS * width];
        blank
    }

    pub fn is_well_formed(&self, dimensions: usize) -> bool {
        (self.dimensions == dimensions && [1, 2, 4].contains(&self.width))
            && self.words.len() == self.groups() * WORDS * self.width
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The words in a code, padding included.
    pub fn subspaces(&self) -> usize {
        self.dimensions.div_ceil(self.width).next_multiple_of(SCANNED_TOGETHER)
    }

    /// The value that `word` of the subspace holding `dimension` gives to that dimension.
    pub fn value_mut(&mut self, word: usize, dimension: usize) -> &mut f32 {
        let subspace = dimension / self.width;
        &mut self.words[(subspace / GROUP * WORDS + word) * self.width + dimension % self.width][subspace % GROUP]
    }

    /// The nearest word in each subspace.
    pub fn encode(&self, point: &[f32]) -> Vec<u8> {
        let mut code = vec![0; self.groups() * GROUP];
        kernels().nearest_words(&self.lanes(point), &self.words, &mut code);
        code.truncate(self.subspaces());
        code
    }

    /// The point that `code` stands for.
    pub fn decode(&self, code: &[u8]) -> Vec<f32> {
        let mut point = vec![0.0; code.len() * self.width];
        for (subspace, (values, &word)) in point.chunks_exact_mut(self.width).zip(code).enumerate() {
            let lanes = &self.words[(subspace / GROUP * WORDS + usize::from(word)) * self.width..];
            values.iter_mut().zip(lanes).for_each(|(value, lane)| *value = lane[subspace % GROUP]);
        }
        point.truncate(self.dimensions);
        point
    }

    /// The cost of each word of each subspace for `query`. Its sum over a code is that row's estimate.
    pub fn lookup_table(&self, query: &[f32], cost: Cost) -> (AlignedBytes, TableScale) {
        let mut table = AlignedBytes::filled(0, self.groups() * GROUP * WORDS);
        let scale = kernels().lookup_table(&self.lanes(query), &self.words, cost, &mut table);
        table.truncate(self.subspaces() * WORDS);
        (table, scale)
    }

    fn groups(&self) -> usize {
        self.subspaces().div_ceil(GROUP)
    }

    /// Rearranges a point so that the subspaces of a group lie side by side.
    fn lanes(&self, point: &[f32]) -> Vec<Lane> {
        match self.width {
            1 => transpose::<1>(point),
            2 => transpose::<2>(point),
            _ => transpose::<4>(point),
        }
    }
}

/// With the width known, the compiler turns this into shuffles.
fn transpose<const WIDTH: usize>(point: &[f32]) -> Vec<Lane> {
    let mut lanes = vec![[0.0; GROUP]; point.len().div_ceil(GROUP * WIDTH) * WIDTH];
    let (whole, _) = point.as_chunks::<WIDTH>().0.as_chunks::<GROUP>();
    for (group, lanes) in whole.iter().zip(lanes.as_chunks_mut::<WIDTH>().0) {
        for dimension in 0..WIDTH {
            for subspace in 0..GROUP {
                lanes[dimension][subspace] = group[subspace][dimension];
            }
        }
    }
    for (at, &value) in point[whole.len() * GROUP * WIDTH..].iter().enumerate() {
        lanes[whole.len() * WIDTH + at % WIDTH][at / WIDTH] = value;
    }
    lanes
}
