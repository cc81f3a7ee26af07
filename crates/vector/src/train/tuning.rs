//! Measures how far and how carefully a codebook must be searched for every kind of probe to find its neighbours.
//!
//! No search is run. A probe's walk is followed until it has met its neighbours, and each of them says what it would
//! have taken to find it. A setting is then the one that would have found nearly all.

use lockstep_model::{Blob, Corrupt};

use super::parallel;
use super::probes::{Probe, Probes, THINNING};
use crate::codes::{CodeWriter, Codes};
use crate::distance::{cost_under, length};
use crate::kernel::BLOCK_ROWS;
use crate::request::FEWEST_NEIGHBOURS;
use crate::tree::{ENTRIES_PER_ROW, Estimator, Progress, TreeCodebook, Tuning, Walk};

/// The shares of the neighbours whose cells must be reached, for the plain probes and for the harder ones, and whose
/// bounds must pass. They leave room for chance, and for a table that is denser than its sample.
const PLAIN_REACHED: f64 = 0.985;
const HARD_REACHED: f64 = 0.975;
const PASSED: f64 = 0.995;
/// The share of the plain probes that get no drift.
const USUAL: f64 = 0.95;
/// The least that any codebook gets, since no probe stands for every query. In standard deviations of twice the product
/// of two random directions.
const LEAST_MARGIN: f32 = 1.5;
const LEAST_DRIFT: f32 = 2.5;
const LEANS: [f32; 5] = [0.2, 0.3, 0.45, 0.7, 1.0];
/// About how many codes can be estimated in the time that it takes to compare a point with one centroid.
const ESTIMATES_PER_CENTROID: f64 = 2.0;

/// The least settings that find one neighbour of one probe.
struct Need {
    reach: f32,
    overshoot: f32,
    margin: f32,
    progress: Progress,
}

struct Tuner<'a> {
    codebook: &'a TreeCodebook,
    /// About how many entries the probes' points have in each cell.
    entries: Vec<usize>,
}

/// A probe with the codes of its neighbours.
struct Case<'a> {
    probe: &'a Probe<'a>,
    codes: Codes,
    /// One point in this many matches.
    thinning: usize,
}

/// `rows` is the size of a shard.
pub(super) fn measure(codebook: &TreeCodebook, probes: &Probes, rows: f64) -> Result<Tuning, Corrupt> {
    let mut tuner = Tuner { codebook, entries: vec![0; codebook.tree.cell_count()] };
    for cell in parallel::map(&probes.points, |point| codebook.tree.nearest(point).cell) {
        tuner.entries[cell as usize] += ENTRIES_PER_ROW;
    }
    let (plain, sample_rows) = (tuner.cases(&probes.plain, 1)?, probes.points.len());
    let mut tuning = Tuning { sample_rows, overshoot: f32::MIN, ..codebook.tuning.clone() };

    let mut best = (f64::INFINITY, 1.0);
    for lean in LEANS.into_iter().filter(|_| codebook.tree.has_branches()) {
        let reach = enough(tuner.needs(&plain, lean)?.iter().map(|need| need.reach), PLAIN_REACHED);
        let (entries, centroids) = tuner.work(&plain, &Tuning { lean, reach, ..tuning.clone() });
        let cost = entries * rows / sample_rows as f64 + centroids * ESTIMATES_PER_CENTROID;
        best = if cost < best.0 { (cost, lean) } else { best };
    }
    tuning.lean = best.1;

    let needs = |probes, thinning| tuner.needs(&tuner.cases(probes, thinning)?, tuning.lean);
    let (thinned, opposed, unlike) =
        (needs(&probes.thinned, THINNING)?, needs(&probes.opposed, 1)?, needs(&probes.unlike, 1)?);
    let moved = needs(&probes.moved, 1)?;
    let easy = tuner.needs(&plain, tuning.lean)?;
    // Each part of the rule must serve its own kind of probe alone, and all together the other kinds.
    tuning.overshoot = enough(opposed.iter().map(|need| need.overshoot), PLAIN_REACHED);
    let deviation = 2.0 / (codebook.origin.len() as f32).sqrt();
    tuning.usual_remoteness = enough(easy.iter().map(|need| need.progress.remoteness), USUAL);
    let is_overshot = |need: &Need| need.overshoot <= tuning.overshoot;
    let is_strange = |need: &Need| tuning.strangeness(&need.progress) > 0.0;
    let reach = [&thinned, &unlike]
        .map(|needs| {
            enough(
                needs.iter().map(|need| if is_overshot(need) || is_strange(need) { 0.0 } else { need.reach }),
                HARD_REACHED,
            )
        })
        .into_iter()
        .fold(enough(easy.iter().map(|need| need.reach), PLAIN_REACHED), f32::max);
    let drift = |need: &Need| match is_overshot(need) {
        true => 0.0,
        false => (need.reach - reach) * need.progress.stride / tuning.strangeness(&need.progress),
    };
    let drifts = [&unlike, &moved].map(|needs| enough(needs.iter().map(drift), PASSED));
    (tuning.reach, tuning.drift) = (reach, drifts.into_iter().fold(LEAST_DRIFT * deviation, f32::max));
    let margins =
        [&easy, &thinned, &opposed, &unlike].map(|needs| enough(needs.iter().map(|need| need.margin), PASSED));
    tuning.margin = margins.into_iter().fold(LEAST_MARGIN * deviation, f32::max);
    tuning.visited = tuner.work(&plain, &tuning).0 / (ENTRIES_PER_ROW * sample_rows) as f64;
    Ok(tuning)
}

/// The least value that is at least this `share` of `needs`; zero if there are none.
fn enough(needs: impl Iterator<Item = f32>, share: f64) -> f32 {
    // A need is no number where the setting has no effect.
    let mut needs = Vec::from_iter(needs.map(|need| if need.is_finite() { need } else { 0.0 }));
    needs.sort_by(f32::total_cmp);
    needs.get((needs.len() as f64 * share) as usize).copied().unwrap_or(0.0)
}

impl Tuner<'_> {
    fn cases<'p>(&self, probes: &'p [Probe], thinning: usize) -> Result<Vec<Case<'p>>, Corrupt> {
        let encode = |probe: &Probe| {
            let mut writer = CodeWriter::new(self.codebook.shape());
            (0..).zip(&probe.neighbours).for_each(|(row, point)| self.codebook.encode(row, point, &mut writer));
            Codes::open(self.codebook.shape(), Blob::in_memory(writer.finish()))
        };
        let codes = parallel::map(probes, encode);
        probes.iter().zip(codes).map(|(probe, codes)| Ok(Case { probe, codes: codes?, thinning })).collect()
    }

    fn needs(&self, cases: &[Case], lean: f32) -> Result<Vec<Need>, Corrupt> {
        let needs = parallel::map(cases, |case| self.needs_of(case, lean)).into_iter();
        Ok(needs.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    fn needs_of(&self, case: &Case, lean: f32) -> Result<Vec<Need>, Corrupt> {
        let Probe { query, neighbours, threshold } = case.probe;
        let (estimator, (anchor, anchor_cells)) = (Estimator::new(self.codebook, query), self.anchor(case, lean));
        let progress = self.codebook.tuning.progress(self.codebook.metric, estimator.point_length, anchor, *threshold);
        let stride = progress.stride;
        let mut needs = Vec::from_iter(neighbours.iter().map(|_| None));
        let mut walk = self.walk(case, lean);
        for cells in 0.. {
            let Some(visit) = walk.next(f32::INFINITY).filter(|_| needs.iter().any(Option::is_none)) else { break };
            // Its neighbours' entries are too few to fill more than one block.
            let Some(cell) = case.codes.cell(visit.cell)? else { continue };
            let [estimates, lowered] = [0.0, 1.0].map(|margin| {
                let mut bounds = [0.0; BLOCK_ROWS];
                estimator.bounds(cell.blocks, cell.blocks, &estimator.coefficients(&visit, margin), 0.0, &mut bounds);
                bounds
            });
            let limit = walk.latest_turn() + progress.impatience(cells, anchor_cells);
            for (slot, row) in (cell.skipped..).zip(cell.rows) {
                needs[u32::from_le_bytes(*row) as usize].get_or_insert(Need {
                    reach: (limit - anchor) / stride,
                    overshoot: (limit - threshold) / stride,
                    margin: (estimates[slot] - threshold) / (estimates[slot] - lowered[slot]),
                    progress,
                });
            }
        }
        Ok(needs.into_iter().flatten().collect())
    }

    /// The entries that a search visits, and the centroids that it compares, on average.
    fn work(&self, cases: &[Case], tuning: &Tuning) -> (f64, f64) {
        let work = parallel::map(cases, |case| {
            let ((anchor, anchor_cells), threshold) = (self.anchor(case, tuning.lean), case.probe.threshold);
            let progress = tuning.progress(self.codebook.metric, length(&case.probe.query), anchor, threshold);
            let (mut walk, limit) = (self.walk(case, tuning.lean), tuning.limit(&progress, 1.0));
            let visits = (0..).map_while(|cells| walk.next(limit - progress.impatience(cells, anchor_cells)));
            let entries: usize = visits.map(|visit| self.entries[visit.cell as usize]).sum();
            (entries, walk.compared())
        });
        let mean = |sum: usize| sum as f64 / work.len().max(1) as f64;
        (mean(work.iter().map(|work| work.0).sum()), mean(work.iter().map(|work| work.1).sum()))
    }

    fn walk<'w>(&'w self, case: &'w Case, lean: f32) -> Walk<'w> {
        Walk::new(&self.codebook.tree, &case.probe.query, cost_under(self.codebook.metric), lean)
    }

    /// The cost of the cell in which a search has met enough matches, and the cells up to there. A table is denser than
    /// its sample, so without a filter that is taken to be the first.
    fn anchor(&self, case: &Case, lean: f32) -> (f32, usize) {
        let (mut walk, mut entries, mut anchor) = (self.walk(case, lean), 0, (0.0, 0));
        while let Some(visit) = walk.next(f32::INFINITY) {
            (entries, anchor) = (entries + self.entries[visit.cell as usize], (visit.cost, anchor.1 + 1));
            if case.thinning == 1 || entries >= ENTRIES_PER_ROW * FEWEST_NEIGHBOURS * case.thinning {
                break;
            }
        }
        anchor
    }
}
