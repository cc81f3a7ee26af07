//! What a vector index needs next, as a function of replicated state.

use lockstep_catalog::MeasuredRecall;
use lockstep_model::{CodebookInfo, FeatureLevel};
use serde::{Deserialize, Serialize};

/// With fewer vectors than this, exact search is quick and a codebook is not trained.
pub(super) const FEWEST_VECTORS: u64 = 4096;
/// What the default effort promises.
pub(super) const LEAST_RECALL: f64 = 0.95;
/// Recall is measured again once one row in this many has been written.
const REMEASURE_ONE_IN: u64 = 50;

/// What the catalog says of one index.
#[derive(Clone, Copy)]
pub(super) struct Recorded<'a> {
    pub level: FeatureLevel,
    pub codebook: Option<&'a CodebookInfo>,
    /// Of that codebook.
    pub measured: Option<&'a MeasuredRecall>,
}

/// What one shard says of one index.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct IndexCounts {
    pub rows: u64,
    /// The rows that have a vector, counted no further than [`FEWEST_VECTORS`].
    pub vectors: u64,
    pub rows_written: u64,
    pub active: Option<u64>,
    pub staged: Option<u64>,
    /// The active codebook has the first release's format.
    #[serde(default)]
    pub is_outdated: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum TrainingStep {
    Rest,
    Measure {
        epoch: u64,
    },
    Train {
        epoch: u64,
    },
    /// Switch on these staged epochs, each in the shard of the survey that has this number.
    Activate(Vec<(usize, u64)>),
}

/// `surveys` has one for each shard, in order.
pub(super) fn next_step(
    Recorded { level, codebook: recorded, measured }: Recorded,
    surveys: &[IndexCounts],
) -> TrainingStep {
    let staged: Vec<_> = (0..).zip(surveys).filter_map(|(shard, survey)| Some((shard, survey.staged?))).collect();
    if !staged.is_empty() {
        return TrainingStep::Activate(staged);
    }
    let sum = |count: fn(&IndexCounts) -> u64| surveys.iter().map(count).sum::<u64>();
    let is_many = |written: u64| written > sum(|survey| survey.rows) / REMEASURE_ONE_IN;
    let is_due = recorded.is_none_or(|recorded| {
        // A trainer that crashed before it had staged its codebook everywhere took the bytes with it.
        let is_lost = surveys.iter().any(|survey| survey.active < Some(recorded.epoch));
        // Half as many rows again, or half of them replaced. The second bound spares a column that few rows fill.
        let written = sum(|survey| survey.rows_written).saturating_sub(recorded.rows_written);
        // With nearly the same rows, another training would fare no better.
        let has_fallen = measured.is_some_and(|MeasuredRecall { recall, rows_written, .. }| {
            recall.all.min(recall.recent) < LEAST_RECALL && is_many(rows_written.saturating_sub(recorded.rows_written))
        });
        let is_outdated = !level.is_first() && surveys.iter().any(|survey| survey.is_outdated);
        is_lost
            || has_fallen
            || is_outdated
            || written >= (recorded.trained_rows / 2).max(sum(|survey| survey.rows) / 3)
    });
    if !is_due || sum(|survey| survey.vectors) < FEWEST_VECTORS {
        let is_stale = measured
            .is_none_or(|measured| is_many(sum(|survey| survey.rows_written).saturating_sub(measured.rows_written)));
        return match recorded.filter(|_| is_stale && !level.is_first()) {
            Some(&CodebookInfo { epoch, .. }) => TrainingStep::Measure { epoch },
            None => TrainingStep::Rest,
        };
    }
    let epochs = surveys.iter().filter_map(|survey| survey.active).chain(recorded.map(|recorded| recorded.epoch));
    TrainingStep::Train { epoch: epochs.max().unwrap_or(0) + 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORDED: CodebookInfo = CodebookInfo { epoch: 2, cells: 256, trained_rows: 20_000, rows_written: 50_000 };

    fn shard(rows: u64, rows_written: u64, active: Option<u64>) -> IndexCounts {
        IndexCounts { rows, vectors: rows.min(FEWEST_VECTORS), rows_written, active, ..IndexCounts::default() }
    }

    /// Where nothing is measured.
    fn next_step(codebook: Option<&CodebookInfo>, surveys: &[IndexCounts]) -> TrainingStep {
        super::next_step(Recorded { level: FeatureLevel::FIRST, codebook, measured: None }, surveys)
    }

    /// `measured` is the rows that had been written since the training by then, and the recall for recent rows.
    fn watched_step(measured: Option<(u64, f64)>, survey: IndexCounts) -> TrainingStep {
        let measured = measured.map(|(written, recent)| {
            let recall = lockstep_model::Recall { all: 0.99, recent, measured_at: 0 };
            MeasuredRecall { epoch: 2, rows_written: RECORDED.rows_written + written, recall }
        });
        let recorded = Recorded { level: FeatureLevel::SECOND, codebook: Some(&RECORDED), measured: measured.as_ref() };
        super::next_step(recorded, &[survey])
    }

    #[test]
    fn recall_is_measured_after_writes_and_a_fall_calls_for_a_training() {
        let after = |measured, written: u64| watched_step(measured, shard(20_000, 50_000 + written, Some(2)));
        assert_eq!([after(None, 0), after(Some((0, 0.99)), 401)], [const { TrainingStep::Measure { epoch: 2 } }; 2]);
        assert_eq!([after(Some((0, 0.99)), 400), after(Some((400, 0.9)), 400)], [const { TrainingStep::Rest }; 2]);
        assert_eq!(after(Some((401, 0.9)), 401), TrainingStep::Train { epoch: 3 });
    }

    #[test]
    fn a_codebook_of_the_first_release_is_replaced_once_the_level_allows() {
        let outdated = IndexCounts { is_outdated: true, ..shard(20_000, 50_000, Some(2)) };
        assert_eq!(next_step(Some(&RECORDED), &[outdated]), TrainingStep::Rest);
        assert_eq!(watched_step(None, outdated), TrainingStep::Train { epoch: 3 });
    }

    #[test]
    fn the_first_codebook_waits_for_enough_vectors_in_the_whole_table() {
        assert_eq!(next_step(None, &[shard(2047, 9000, None); 2]), TrainingStep::Rest);
        assert_eq!(next_step(None, &[shard(2048, 2048, None); 2]), TrainingStep::Train { epoch: 1 });
        assert_eq!(next_step(None, &[IndexCounts { vectors: 3, ..shard(90_000, 90_000, None) }]), TrainingStep::Rest);
    }

    #[test]
    fn growth_and_replacement_call_for_another() {
        let after = |rows, written: u64| next_step(Some(&RECORDED), &[shard(rows, 50_000 + written, Some(2))]);
        assert_eq!(
            [after(20_000, 9999), after(29_999, 9999), after(900_000, 10_000), after(10, 10_000)],
            [const { TrainingStep::Rest }; 4]
        );
        assert_eq!([after(20_000, 10_000), after(30_000, 10_000)], [const { TrainingStep::Train { epoch: 3 } }; 2]);
    }

    #[test]
    fn work_that_a_crash_cut_short_is_finished_or_done_again() {
        let (behind, done) = (shard(10_000, 25_000, Some(1)), shard(10_000, 25_000, Some(2)));
        let staged = IndexCounts { staged: Some(2), ..behind };
        assert_eq!(next_step(Some(&RECORDED), &[done, staged]), TrainingStep::Activate(vec![(1, 2)]));
        assert_eq!(next_step(Some(&RECORDED), &[done, behind]), TrainingStep::Train { epoch: 3 });
        assert_eq!(next_step(Some(&RECORDED), &[done, done]), TrainingStep::Rest);
    }

    #[test]
    fn a_new_epoch_passes_those_of_shards_restored_with_an_older_record() {
        assert_eq!(next_step(None, &[shard(9000, 9000, Some(5))]), TrainingStep::Train { epoch: 6 });
    }
}
