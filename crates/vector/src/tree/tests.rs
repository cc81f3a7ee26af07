//! The walk, the homes and the search against their obvious twins.

use std::collections::BTreeSet;

use lockstep_model::{FeatureLevel, RowMask};
use rand::prelude::*;

use super::*;
use crate::codebook::Format;
use crate::distance::{cost_of_distance, cost_under};
use crate::kernel::{BLOCK_ROWS, Cost};
use crate::testing::{Case, METRICS, coded, train};
use crate::{Address, Demand, distance};

/// Its codebook is for a table of `rows` rows, so that it may have branches.
fn case(seed: u64, metric: Metric, dimensions: usize, rows: usize) -> Case {
    let mut case = Case::new(seed, FeatureLevel::FIRST, metric, dimensions, 700);
    // Copies, so that bounds tie.
    (600..700).for_each(|row| case.rows[row] = case.rows[row % 4].clone());
    Case { codebook: train(FeatureLevel::NEWEST, metric, &case.rows, rows), ..case }
}

fn tree_of(case: &Case) -> &TreeCodebook {
    let Format::Tree(tree) = &case.codebook.0 else { panic!("the newest level gave another format") };
    tree
}

fn centroids(tree: &Tree) -> Vec<Vec<f32>> {
    let leaves = tree.nodes.iter().filter(|node| matches!(node.below, nodes::Below::Cells { .. }));
    leaves.flat_map(|node| (0..node.children.count()).map(|cell| node.children.centroid(cell))).collect()
}

#[test]
fn a_walk_gives_every_cell_once_with_its_cost_and_in_order_if_it_leans_fully() {
    let case = case(1, Metric::L2, 20, 200_000);
    let (tree, centroids) = (&tree_of(&case).tree, centroids(&tree_of(&case).tree));
    assert!(tree.has_branches());
    for (query, cost) in case.queries.iter().zip([Cost::SquaredDistance, Cost::NegatedProduct].repeat(10)) {
        let metric = if cost == Cost::NegatedProduct { Metric::Dot } else { Metric::L2 };
        let (mut walk, mut seen, mut highest) = (Walk::new(tree, query, cost, 1.0), BTreeSet::new(), f32::MIN);
        while let Some(visit) = walk.next(f32::INFINITY) {
            let exact = cost_of_distance(metric, distance(metric, query, &centroids[visit.cell as usize]));
            assert!(seen.insert(visit.cell) && (visit.cost - exact).abs() <= 6.0 * visit.rounding + 1e-4);
            assert!(visit.cost >= highest - 0.5, "{} after {highest}", visit.cost);
            highest = highest.max(visit.cost);
        }
        assert_eq!(seen.len(), centroids.len());
    }
}

#[test]
fn a_row_lies_in_its_nearest_cell_and_in_the_best_other_one() {
    let case = case(2, Metric::L2, 20, 2000);
    let (tree, centroids) = (&tree_of(&case).tree, centroids(&tree_of(&case).tree));
    for row in &case.queries {
        let [first, second] = tree.homes(row);
        let first_residual = difference(row, &first.centroid);
        let loss = |centroid: &[f32], weight: f32| {
            let residual = difference(row, centroid);
            let along = kernels().floats.product(&residual, &first_residual) / length(&first_residual);
            length(&residual).powi(2) + weight * along * along
        };
        let others = || (0..).zip(&centroids).filter(|&(cell, _)| cell != first.cell).map(|(_, centroid)| centroid);
        assert_ne!(first.cell, second.cell);
        assert_eq!(second.centroid, centroids[second.cell as usize]);
        assert!(others().all(|other| loss(&first.centroid, 0.0) <= 1.05 * loss(other, 0.0)));
        assert!(others().all(|other| loss(&second.centroid, 1.5) <= 1.05 * loss(other, 1.5)));
    }
}

/// The search as it is defined, one entry at a time and with no notion of a source. Gives the rows that it re-ranks.
fn obvious(case: &Case, query: &[f32], matching: &[bool], demand: &Demand) -> BTreeSet<usize> {
    let (codebook, k) = (tree_of(case), demand.k.max(10));
    let (metric, tuning, point) = (codebook.metric, &codebook.tuning, point_of(codebook.metric, query));
    let (estimator, margin) = (Estimator::new(codebook, &point), tuning.margin_for(demand));
    let codes = case.codes(&Vec::from_iter(0..case.rows.len()));
    let entries = |visit: &walk::Visit| -> Vec<(f32, usize)> {
        let Some(cell) = codes.cell(visit.cell).unwrap() else { return Vec::new() };
        let bounds = cell.blocks.chunks(codebook.shape().block_bytes()).flat_map(|block| {
            let mut bounds = [0.0; BLOCK_ROWS];
            estimator.bounds(block, block, &estimator.coefficients(visit, margin), 0.0, &mut bounds);
            bounds
        });
        let rows = cell.rows.iter().map(|row| u32::from_le_bytes(*row) as usize);
        bounds.skip(cell.skipped).zip(rows).filter(|&(_, row)| matching[row]).collect()
    };
    let threshold = |rows: &BTreeSet<usize>| {
        let mut distances = Vec::from_iter(rows.iter().map(|&row| distance(metric, query, &case.rows[row])));
        distances.sort_by(f32::total_cmp);
        distances.get(k - 1).map_or(f32::INFINITY, |&last| cost_of_distance(metric, last))
    };
    let rerank = |waiting: &mut Vec<(f32, usize)>, reranked: &mut BTreeSet<usize>, quota: usize| {
        waiting.sort_by(|a, b| a.0.total_cmp(&b.0));
        let last = waiting.get(quota - 1).map_or(f32::INFINITY, |entry| entry.0);
        loop {
            let most = threshold(reranked);
            waiting.retain(|entry| entry.0 <= most);
            let Some(&(end, _)) = waiting.iter().take(search::BATCH).rfind(|entry| entry.0 <= last) else { break };
            reranked.extend(waiting.extract_if(.., |entry| entry.0 <= end).map(|entry| entry.1));
        }
    };

    let mut walk = Walk::new(&codebook.tree, &point, cost_under(metric), tuning.lean);
    let (mut waiting, mut reranked, mut anchor, mut cells) = (Vec::new(), BTreeSet::new(), 0.0, 0);
    while waiting.len() < 2 * k
        && let Some(visit) = walk.next(f32::INFINITY)
    {
        waiting.extend(entries(&visit));
        (anchor, cells) = (visit.cost, cells + 1);
    }
    rerank(&mut waiting, &mut reranked, 2 * k);
    let anchor_cells = cells;
    loop {
        let progress = tuning.progress(metric, length(&point), anchor, threshold(&reranked));
        let limit = tuning.limit(&progress, demand.effort);
        let round = Vec::from_iter(
            (cells..)
                .take(search::ROUND_GROWTH * cells)
                .map_while(|cells| walk.next(limit - progress.impatience(cells, anchor_cells))),
        );
        waiting.extend(round.iter().flat_map(entries));
        cells += round.len();
        rerank(&mut waiting, &mut reranked, if round.is_empty() { usize::MAX } else { k });
        if round.is_empty() {
            return reranked;
        }
    }
}

#[test]
fn every_layout_reranks_the_rows_of_the_definition() {
    for (number, dimensions) in [1, 2, 7, 33, 101, 300].into_iter().enumerate() {
        let case = case(number as u64, METRICS[number % 3], dimensions, [700, 200_000][number % 2]);
        for seed in 0..20 {
            let mut rng = StdRng::seed_from_u64(seed);
            let share = *[1.0, 0.7, 0.08, 0.005].choose(&mut rng).unwrap();
            let matching: Vec<bool> = case.rows.iter().map(|_| rng.random_bool(share)).collect();
            let matches = matching.iter().filter(|&&matches| matches).count();
            let [effort, overfetch] = [(); 2].map(|()| *[1e-6, 0.3, 1.0, 3.0].choose(&mut rng).unwrap());
            let demand = Demand { effort, overfetch, ..case.demand(rng.random_range(1..40), matches) };
            let query = [&case.queries[seed as usize], &case.rows[0]][usize::from(seed % 5 == 0)];

            let layout = case.scatter(&mut rng);
            let mask = |keys: &[usize]| {
                RowMask::from_rows(keys.len(), (0..keys.len() as u32).filter(|&row| matching[keys[row as usize]]))
            };
            let parts: Vec<_> = layout.iter().map(|keys| (case.codes(keys), mask(keys))).collect();
            let sources: Vec<_> = (0..).zip(&parts).map(|(number, (codes, mask))| coded(number, codes, mask)).collect();
            let mut reranked = BTreeSet::new();
            let mut rows = |at: Address| {
                let key = layout[at.source as usize][at.row as usize];
                assert!(reranked.insert(key), "a row was re-ranked twice");
                &case.rows[key][..]
            };
            let found = case.codebook.search(query, &sources, &demand, &mut rows).unwrap();
            assert!(found.neighbours.len() >= matches.min(demand.k), "{dimensions} dimensions, seed {seed}");
            assert_eq!(reranked, obvious(&case, query, &matching, &demand), "{dimensions} dimensions, seed {seed}");
        }
    }
}
