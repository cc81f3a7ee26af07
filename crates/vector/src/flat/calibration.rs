//! Turns a request into how many rows to estimate and how many to re-rank.
//!
//! Invariant: a plan depends on the codebook, the request and logical counts only.
//!
//! Training measures, on its sample, what finding the nearest 1, 3, 10, … rows takes. The `k`
//! nearest of `n` rows fill the same region of space as the `k · sample / n` nearest of the sample,
//! and there are `n / sample` times as many rows in it to look at. So one curve serves every `k`,
//! shard size and filter, and stays right as the table grows.

use serde::{Deserialize, Serialize};

use crate::request::{Demand, ESTIMATES_PER_MEASUREMENT, FEWEST_NEIGHBOURS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    /// Cells are visited until this many matching rows have been estimated.
    pub candidates: usize,
    /// The rows with the lowest estimates that are re-ranked.
    pub shortlist: usize,
}

impl Budget {
    /// About how many rows could be measured in the time that this search takes.
    pub fn cost(&self, demand: &Demand) -> usize {
        // Rows that fail the filter lie among the candidates, and are estimated with them.
        let estimates = self.candidates as f64 * demand.rows as f64 / demand.matches.max(1) as f64;
        self.shortlist.saturating_add((estimates / ESTIMATES_PER_MEASUREMENT) as usize)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Calibration {
    pub sample_rows: usize,
    /// By ascending `neighbours`.
    pub needs: Vec<Need>,
}

/// What it took to find nearly all of the nearest `neighbours` rows of the sample.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Need {
    pub neighbours: f64,
    pub candidates: f64,
    pub shortlist: f64,
}

impl Calibration {
    pub fn budget(&self, demand: &Demand) -> Option<Budget> {
        let (k, matches) = (demand.k as f64, demand.matches.max(1) as f64);
        let density = matches / self.sample_rows.max(1) as f64;
        let neighbours = demand.k.max(FEWEST_NEIGHBOURS) as f64 / density;
        let candidates = self.read_curve(neighbours, |need| need.candidates)? * density * demand.effort;
        let candidates = candidates.min(matches).max(k).ceil();
        // More candidates bring more rows whose estimates flatter them.
        let shortlist = self.read_curve(neighbours, |need| need.shortlist)? * density * demand.effort.sqrt();
        let shortlist = (shortlist * demand.overfetch).max(k).ceil();
        Some(Budget { candidates: candidates as usize, shortlist: shortlist as usize })
    }

    /// Follows a power law between the two nearest measurements, or past the end of the curve.
    fn read_curve(&self, neighbours: f64, value: fn(&Need) -> f64) -> Option<f64> {
        /// Caps the saving that is assumed below the first measurement.
        const STEEPEST_FALL: f64 = 0.5;
        let (first, last) = (self.needs.first()?, self.needs.last()?);
        let slope =
            |low: &Need, high: &Need| libm::log(value(high) / value(low)) / libm::log(high.neighbours / low.neighbours);
        let (from, slope) = match self.needs.windows(2).find(|pair| neighbours <= pair[1].neighbours) {
            Some(pair) if neighbours < first.neighbours => (first, slope(first, &pair[1]).clamp(0.0, STEEPEST_FALL)),
            Some(pair) => (&pair[0], slope(&pair[0], &pair[1])),
            None => (last, 1.0),
        };
        Some(value(from) * libm::pow(neighbours / from.neighbours, slope))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(k: usize, effort: f64, rows: usize, matches: usize) -> Option<(usize, usize)> {
        let needs = [(1.0, 500.0, 8.0), (10.0, 1000.0, 40.0), (100.0, 2000.0, 300.0)];
        let needs = needs.map(|(neighbours, candidates, shortlist)| Need { neighbours, candidates, shortlist });
        let calibration = Calibration { sample_rows: 30_000, needs: needs.into() };
        let demand = Demand { k, effort, overfetch: 1.0, rows, matches };
        let budget = calibration.budget(&demand).filter(|budget| budget.cost(&demand) < matches)?;
        Some((budget.candidates, budget.shortlist))
    }

    #[test]
    fn a_plan_scales_the_measured_need_and_never_falls_below_k() {
        assert_eq!(plan(10, 4.0, 300_000, 300_000), Some((20_000, 160)));
        assert_eq!(plan(1, 1.0, 300_000, 300_000), Some((5000, 80)));
        assert_eq!(plan(50, 1e-9, 30_000, 30_000), Some((50, 50)));
    }

    #[test]
    fn selective_filters_small_shards_and_huge_efforts_are_exact() {
        assert_eq!(plan(10, 1.0, 300_000, 300), None);
        assert_eq!(plan(10, 1.0, 20, 20), None);
        assert_eq!(plan(10, 1.0, 0, 0), None);
        assert_eq!(plan(10, 1e300, 30_000, 30_000), None);
    }
}
