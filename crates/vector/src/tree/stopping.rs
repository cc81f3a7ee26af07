//! When a search may stop. It goes by geometry, from two costs: the *anchor*, which is that of the cell in which it had
//! first met enough matches, and the *threshold*, which is that of the `k`-th best row so far.
//!
//! | the search goes on | which finds |
//! |---|---|
//! | for the *reach* past the anchor | neighbours that lie across a boundary between cells |
//! | further by the *drift*, if the anchor is unusually far | rows that are unlike the sample, and so scattered over many cells |
//! | for the *overshoot* past the threshold | the bulk of a filter's matches, when the first were strays |
//!
//! Where hundreds of cells are about equally near, each is that much less likely to hold a neighbour. So the limit also
//! draws in as the search goes on. On real sentences that more than halves the codes that a given recall takes.

use lockstep_model::Metric;
use serde::{Deserialize, Serialize};

use crate::Demand;

/// In strides, how far the limit draws in each time that the visited cells grow e-fold.
const IMPATIENCE: f32 = 0.08;

/// What training has measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tuning {
    /// See [`Walk`](super::Walk).
    pub lean: f32,
    /// These two are in strides.
    pub reach: f32,
    pub overshoot: f32,
    pub drift: f32,
    /// The remoteness that most queries stay within.
    pub usual_remoteness: f32,
    /// How far a row's estimate may be off, for each unit of its error and of the query's distance from its centroid.
    pub margin: f32,
    /// The typical length of a residual.
    pub residual: f32,
    /// The share of the entries that a search for ten neighbours among `sample_rows` visits.
    pub visited: f64,
    pub sample_rows: usize,
}

/// Where a search stands.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub anchor: f32,
    pub threshold: f32,
    /// The scale on which further cells stop holding better rows.
    pub stride: f32,
    /// How far the best rows seem to lie from their centroids.
    pub remoteness: f32,
    /// What a unit of that length can change a cell's cost by.
    pub lever: f32,
}

impl Progress {
    /// What to take off the limit after `cells`, of which the first `anchor_cells` led to the anchor.
    pub fn impatience(&self, cells: usize, anchor_cells: usize) -> f32 {
        let growth = libm::logf(cells as f32 / anchor_cells as f32).max(0.0);
        if self.stride.is_finite() { IMPATIENCE * growth * self.stride } else { 0.0 }
    }
}

impl Tuning {
    pub fn progress(&self, metric: Metric, point_length: f32, anchor: f32, threshold: f32) -> Progress {
        let (stride, remoteness, lever) = match metric {
            Metric::Dot => {
                let gain = (anchor - threshold).max(0.0);
                (point_length * self.residual + gain, gain / point_length, point_length)
            }
            // Where rows are dense and have few dimensions, the size of the cells matters more than the neighbours' distance.
            _ => (threshold.max(anchor), anchor.max(0.0).sqrt(), threshold.sqrt()),
        };
        Progress { anchor, threshold, stride, remoteness, lever }
    }

    /// The rows that are re-ranked grow about as the square of the margin. More cells are of little use without some more.
    pub fn margin_for(&self, demand: &Demand) -> f32 {
        self.margin * (demand.overfetch * demand.effort.sqrt().sqrt()).sqrt() as f32
    }

    /// What the drift is multiplied by.
    pub fn strangeness(&self, progress: &Progress) -> f32 {
        progress.lever * (progress.remoteness - self.usual_remoteness).max(0.0)
    }

    /// The cost of the last cell to visit.
    pub fn limit(&self, progress: &Progress, effort: f64) -> f32 {
        // The cells within the limit grow about exponentially with it.
        let extra = self.reach * libm::log(effort) as f32 / 4.0;
        let drift = self.drift * self.strangeness(progress) * effort.sqrt() as f32;
        let past_anchor = progress.anchor + (self.reach + extra) * progress.stride + drift;
        let past_threshold = progress.threshold + (self.overshoot + extra) * progress.stride;
        if progress.threshold.is_finite() { past_anchor.max(past_threshold) } else { f32::INFINITY }
    }
}
