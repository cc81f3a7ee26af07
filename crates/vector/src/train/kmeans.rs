//! Lloyd's algorithm, for the centroids of cells and for the words of sub-quantizers.
//!
//! Both assign points with the kernels that later encode rows, so they fit what will really be used.

use rand::prelude::*;

use super::parallel;
use crate::cells::{Cells, Narrow};
use crate::distance::{length, mean};
use crate::kernel::WORDS;
use crate::quantizer::Quantizer;

const CELL_ROUNDS: usize = 10;
/// These first rounds only find rough places, which half of the points can tell.
const ROUGH_ROUNDS: usize = 4;
const WORD_ROUNDS: usize = 16;
/// Sixteen words are settled by far fewer points than the cells need.
pub(super) const WORD_POINTS: usize = 4096;

/// `points` are in random order, and there is at least one. With a `radius`, centroids are kept on that sphere.
pub(super) fn cells(points: &[&[f32]], count: usize, radius: Option<f32>, rng: &mut StdRng) -> Cells {
    let origin = mean(points.iter().copied());
    let points = parallel::map(points, |point| Narrow::relative(point, &origin));
    let centroid_at = |point: &Narrow| point.values().take(origin.len()).collect::<Vec<f32>>();
    let mut centroids: Vec<Vec<f32>> = points.iter().cycle().take(count).map(centroid_at).collect();
    let mut members = vec![Members { count: 0, sums: vec![0.0; origin.len()] }; count];
    let mut homes: Vec<Option<usize>> = vec![None; points.len()];
    for round in 1..=CELL_ROUNDS {
        let cells = Cells::new(&origin, &centroids);
        let used = if round <= ROUGH_ROUNDS { &points[..points.len() / 2] } else { &points };
        let nearest = parallel::map(used, |point| cells.nearest(point) as usize);
        // Few points move after the first rounds, so the sums are corrected and not made anew.
        for ((point, home), cell) in used.iter().zip(&mut homes).zip(nearest) {
            if *home != Some(cell) {
                home.replace(cell).into_iter().for_each(|left| members[left].add(point, -1));
                members[cell].add(point, 1);
            }
        }
        for (centroid, Members { count, sums }) in centroids.iter_mut().zip(&members) {
            // A centroid stuck on an outlier is wasted. A random point most likely splits a large cell.
            *centroid = if *count == 0 || (*count <= 2 && round <= CELL_ROUNDS / 2) {
                centroid_at(&points[rng.random_range(0..points.len())])
            } else {
                let mut centroid = Vec::from_iter(sums.iter().map(|sum| (sum / f64::from(*count)) as f32));
                if radius.is_some() {
                    centroid.iter_mut().zip(&origin).for_each(|(value, origin)| *value += origin);
                    project(&mut centroid, radius);
                    centroid.iter_mut().zip(&origin).for_each(|(value, origin)| *value -= origin);
                }
                centroid
            };
        }
    }
    Cells::new(&origin, &centroids)
}

/// Moves a centroid onto the sphere of the points, if they lie on one. The mean of a loose cell is far inside it, where
/// it would draw in ever more points.
pub(super) fn project(centroid: &mut [f32], radius: Option<f32>) {
    if let Some(scale) = radius.map(|radius| radius / length(centroid)).filter(|scale| scale.is_finite()) {
        centroid.iter_mut().for_each(|value| *value *= scale);
    }
}

/// The points of one cell.
#[derive(Clone)]
struct Members {
    count: i32,
    sums: Vec<f64>,
}

impl Members {
    fn add(&mut self, point: &Narrow, times: i32) {
        self.count += times;
        self.sums.iter_mut().zip(point.values()).for_each(|(sum, value)| *sum += f64::from(times) * f64::from(value));
    }
}

/// `points` are in random order.
pub(super) fn quantizer(points: &[&[f32]], rng: &mut StdRng) -> Quantizer {
    let points = &points[..points.len().min(WORD_POINTS)];
    let dimensions = points[0].len();
    let mut quantizer = Quantizer::blank(dimensions);
    let width = quantizer.width();
    let subspaces = || (0..dimensions).step_by(width).map(|start| start..dimensions.min(start + width));
    for subspace in subspaces() {
        let parts: Vec<&[f32]> = points.iter().map(|point| &point[subspace.clone()]).collect();
        for (word, seed) in spread_seeds(&parts, rng).into_iter().enumerate() {
            subspace.clone().zip(seed).for_each(|(dimension, &value)| *quantizer.value_mut(word, dimension) = value);
        }
    }
    for _ in 0..WORD_ROUNDS {
        let mut sums = vec![[0.0_f64; WORDS]; dimensions];
        let mut sizes = vec![[0_u32; WORDS]; quantizer.subspaces()];
        for point in points {
            let parts = point.chunks(width).zip(sums.chunks_mut(width));
            for ((word, sizes), (part, sums)) in quantizer.encode(point).into_iter().zip(&mut sizes).zip(parts) {
                sizes[usize::from(word)] += 1;
                sums.iter_mut().zip(part).for_each(|(sums, &value)| sums[usize::from(word)] += f64::from(value));
            }
        }
        for (dimension, sums) in sums.iter().enumerate() {
            for (word, &size) in sizes[dimension / width].iter().enumerate().filter(|&(_, &size)| size > 0) {
                *quantizer.value_mut(word, dimension) = (sums[word] / f64::from(size)) as f32;
            }
        }
    }
    quantizer
}

/// k-means++: draws each seed with odds of its squared distance from the earlier ones. Sparse data
/// would otherwise start most words at zero.
fn spread_seeds<'a>(parts: &[&'a [f32]], rng: &mut StdRng) -> Vec<&'a [f32]> {
    let mut seeds = vec![parts[0]];
    let mut gaps = vec![f64::INFINITY; parts.len()];
    while seeds.len() < WORDS {
        let newest = seeds[seeds.len() - 1];
        for (gap, part) in gaps.iter_mut().zip(parts) {
            *gap = gap.min(part.iter().zip(newest).map(|(a, b)| f64::from(a - b).powi(2)).sum());
        }
        let mut left = rng.random::<f64>() * gaps.iter().sum::<f64>();
        let drawn = gaps.iter().position(|gap| {
            left -= gap;
            left < 0.0
        });
        seeds.push(parts[drawn.unwrap_or(0)]);
    }
    seeds
}
