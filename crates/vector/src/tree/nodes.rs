//! The tree above the cells. The children of a node are all cells or all nodes, and a node's centre is the mean of its cells.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cells::Cells;
use crate::distance::{difference, length, mean};
use crate::kernel::GROUP;

/// How a tree branches. Every number of children is a multiple of [`GROUP`].
pub(crate) enum Outline {
    Cells(usize),
    Branches(Vec<Outline>),
}

impl Outline {
    fn cells(&self) -> usize {
        match self {
            Self::Cells(count) => *count,
            Self::Branches(branches) => branches.iter().map(Self::cells).sum(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tree {
    /// Children come before their parent, so the root is last.
    pub(super) nodes: Vec<Node>,
    cells: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    /// Relative to the node's centre, so that each level has its seven bits for itself.
    pub children: Cells,
    pub below: Below,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Below {
    Cells { first: u32 },
    Branches(Vec<Branch>),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Branch {
    pub node: u32,
    /// How far its cells lie from its centre, at least and at most.
    pub inner: f32,
    pub outer: f32,
}

impl Tree {
    /// `centroids` has those of the outline's cells, depth first.
    pub fn new(outline: &Outline, centroids: &[Vec<f32>]) -> Self {
        let mut tree = Self { nodes: Vec::new(), cells: centroids.len() as u32 };
        tree.add(outline, centroids, 0..centroids.len());
        tree
    }

    /// Adds the node over `cells`, and gives its centre.
    fn add(&mut self, outline: &Outline, centroids: &[Vec<f32>], cells: Range<usize>) -> Vec<f32> {
        let centre = mean(centroids[cells.clone()].iter().map(Vec::as_slice));
        let mut children = Vec::new();
        let below = match outline {
            Outline::Cells(_) => {
                children.extend(centroids[cells.clone()].iter().map(|centroid| difference(centroid, &centre)));
                Below::Cells { first: cells.start as u32 }
            }
            Outline::Branches(outlines) => {
                let (mut branches, mut own) = (Vec::new(), cells.start..cells.start);
                for outline in outlines {
                    own = own.end..own.end + outline.cells();
                    let child = self.add(outline, centroids, own.clone());
                    let reaches = centroids[own.clone()].iter().map(|centroid| length(&difference(centroid, &child)));
                    let (inner, outer) = reaches.fold((f32::MAX, 0.0), |(low, high), it| (it.min(low), it.max(high)));
                    branches.push(Branch { node: self.nodes.len() as u32 - 1, inner, outer });
                    children.push(difference(&child, &centre));
                }
                Below::Branches(branches)
            }
        };
        debug_assert!(children.len().is_multiple_of(GROUP));
        self.nodes.push(Node { children: Cells::new(&centre, &children), below });
        centre
    }

    pub fn cell_count(&self) -> usize {
        self.cells as usize
    }

    pub fn has_branches(&self) -> bool {
        self.nodes.len() > 1
    }

    pub fn is_well_formed(&self, dimensions: usize) -> bool {
        let is_sound = |(number, Node { children, below }): (usize, &Node)| {
            let leads_down = match below {
                Below::Cells { first } => *first as usize + children.count() <= self.cell_count(),
                Below::Branches(branches) => {
                    branches.len() == children.count() && branches.iter().all(|it| (it.node as usize) < number)
                }
            };
            leads_down && children.is_well_formed() && children.dimensions() == dimensions
        };
        !self.nodes.is_empty() && self.nodes.iter().enumerate().all(is_sound)
    }
}
