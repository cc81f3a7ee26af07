//! Grows a tree of cells from the top down, and then lets the cells move across its branches.

use rand::prelude::*;

use super::{kmeans, parallel};
use crate::kernel::GROUP;
use crate::tree::{Outline, Tree};

/// A node that would have more children than this gets a level of branches below it.
const WIDEST_ROOT: usize = 512;
const WIDEST_BRANCH: usize = 256;
/// A tree has as few levels as give its nodes no more children than this, on average.
const FAN_OUT: f64 = 128.0;

pub(super) struct Growth {
    outline: Outline,
    radius: Option<f32>,
    pub tree: Tree,
    /// For each cell, how many points it has drawn in this pass. Once it has any, its centroid is their sum.
    counts: Vec<u32>,
    centroids: Vec<Vec<f32>>,
}

impl Growth {
    /// A tree of about `cells` cells. `points` are in random order.
    pub fn new(points: &[&[f32]], cells: usize, radius: Option<f32>, rng: &mut StdRng) -> Self {
        let mut centroids = Vec::with_capacity(cells);
        let outline = divide(points, cells, WIDEST_ROOT, radius, rng, &mut centroids);
        Self { tree: Tree::new(&outline, &centroids), outline, radius, counts: vec![0; centroids.len()], centroids }
    }

    /// Takes some of the points of one pass of Lloyd's algorithm.
    pub fn add(&mut self, points: &[&[f32]]) {
        let homes = parallel::map(points, |point| self.tree.nearest(point).cell as usize);
        for (point, cell) in points.iter().zip(homes) {
            if self.counts[cell] == 0 {
                self.centroids[cell].fill(0.0);
            }
            self.counts[cell] += 1;
            self.centroids[cell].iter_mut().zip(*point).for_each(|(sum, value)| *sum += value);
        }
    }

    pub fn end_pass(&mut self) {
        for (centroid, count) in self.centroids.iter_mut().zip(&mut self.counts).filter(|(_, count)| **count > 0) {
            let count = std::mem::take(count) as f32;
            centroid.iter_mut().for_each(|sum| *sum /= count);
            kmeans::project(centroid, self.radius);
        }
        self.tree = Tree::new(&self.outline, &self.centroids);
    }
}

/// Appends the centroids of about `cells` cells, and gives the outline above them.
fn divide(
    points: &[&[f32]],
    cells: usize,
    widest: usize,
    radius: Option<f32>,
    rng: &mut StdRng,
    centroids: &mut Vec<Vec<f32>>,
) -> Outline {
    let in_groups = |count: f64| ((count / GROUP as f64).round() as usize).max(1) * GROUP;
    if cells <= widest {
        let leaves = kmeans::cells(points, in_groups(cells as f64), radius, rng);
        centroids.extend((0..leaves.count()).map(|cell| leaves.centroid(cell)));
        return Outline::Cells(leaves.count());
    }
    let levels = (cells as f64).log(FAN_OUT).ceil().max(2.0);
    let branches = kmeans::cells(points, in_groups((cells as f64).powf(1.0 / levels)), radius, rng);
    let mut members = vec![Vec::new(); branches.count()];
    for (&point, branch) in points.iter().zip(parallel::map(points, |point| branches.assign(point))) {
        members[branch as usize].push(point);
    }
    let outlines = members.iter().enumerate().map(|(branch, own)| {
        // Points that are all alike stay together at every level, so a branch's share must shrink regardless.
        let share = (cells * own.len() / points.len()).min(cells / 4);
        let centre = branches.centroid(branch);
        let own = if own.is_empty() { &[&centre[..]][..] } else { own };
        divide(own, share, WIDEST_BRANCH, radius, rng, centroids)
    });
    Outline::Branches(outlines.collect())
}
