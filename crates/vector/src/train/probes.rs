//! The queries that a codebook is tuned with, and their true neighbours.
//!
//! Queries that are like the rows and have no filter are the easiest kind, so harder kinds are made up beside them.

use std::borrow::Cow;

use foldhash::HashSet;
use lockstep_model::Metric;
use rand::prelude::*;

use super::exact::{between_points, exact_neighbours};
use super::{kmeans, parallel};
use crate::distance::{cost_of_distance, distance, point_of};
use crate::kernel::GROUP;
use crate::request::FEWEST_NEIGHBOURS;

/// A thinned search matches one point in this many.
pub(super) const THINNING: usize = 8;
/// Of the [`GROUP`] regions, how many an opposed search leaves out.
const EXCLUDED_REGIONS: usize = 2;
const REGION_POINTS: usize = 2048;

pub(super) struct Probe<'a> {
    pub query: Vec<f32>,
    pub neighbours: Vec<Cow<'a, [f32]>>,
    /// The cost of the best point beyond them, which is what a search goes by if it has missed one.
    pub threshold: f32,
}

pub(super) struct Probes<'a> {
    /// The points that they search. None is a copy of a query, since it would be found for nothing.
    pub points: Vec<&'a [f32]>,
    pub plain: Vec<Probe<'a>>,
    /// Under a filter that ignores the vectors.
    pub thinned: Vec<Probe<'a>>,
    /// Under a filter that leaves out the regions nearest to the query.
    pub opposed: Vec<Probe<'a>>,
    /// Each value of the query comes from another point.
    pub unlike: Vec<Probe<'a>>,
    /// Plain probes that were moved, neighbours and all, to where those queries are. They stand for rows of a new kind.
    pub moved: Vec<Probe<'a>>,
}

impl<'a> Probes<'a> {
    pub fn new(metric: Metric, points: &[&'a [f32]], queries: &[&[f32]], rng: &mut StdRng) -> Self {
        let asked = HashSet::<&[u32]>::from_iter(queries.iter().map(|query| bytemuck::cast_slice(query)));
        let mut others =
            Vec::from_iter(points.iter().copied().filter(|point| !asked.contains(bytemuck::cast_slice(point))));
        if others.len() < points.len() / 4 {
            others = points.to_vec();
        }
        let mut mixture =
            || Vec::from_iter((0..points[0].len()).map(|at| points[rng.random_range(0..points.len())][at]));
        let mixtures = Vec::from_iter((0..queries.len() / 3).map(|_| point_of(metric, &mixture()).into_owned()));
        let unlike = search(metric, &others, &Vec::from_iter(mixtures.iter().map(Vec::as_slice)));
        let thinned = search(metric, &Vec::from_iter(others.iter().copied().step_by(THINNING)), queries);

        // One pass over each region serves the plain and the opposed probes.
        let regions = kmeans::cells(&others[..others.len().min(REGION_POINTS)], GROUP, None, rng);
        let mut members = vec![Vec::new(); GROUP];
        for (&point, region) in others.iter().zip(parallel::map(&others, |point| regions.assign(point))) {
            members[region as usize].push(point);
        }
        let nearest = Vec::from_iter(members.iter().map(|points| ranked(metric, points, queries)));
        let without = |excluded: usize| {
            let probe = |(number, query): (usize, &&[f32])| {
                let mut lists =
                    Vec::from_iter(nearest.iter().map(|of_region| &of_region[number]).filter(|it| !it.is_empty()));
                lists.sort_by(|a, b| a[0].0.total_cmp(&b[0].0));
                let mut merged = Vec::from_iter(lists.into_iter().skip(excluded).flatten().copied());
                merged.sort_by(|a, b| a.0.total_cmp(&b.0));
                probe(query, &merged)
            };
            queries.iter().enumerate().filter_map(probe).collect()
        };
        let plain: Vec<Probe> = without(0);
        let moved = plain.iter().zip(mixtures).map(|(probe, query)| moved(metric, probe, query)).collect();
        Self { plain, moved, opposed: without(EXCLUDED_REGIONS), thinned, unlike, points: others }
    }
}

fn moved<'a>(metric: Metric, probe: &Probe, query: Vec<f32>) -> Probe<'a> {
    let shift = |point: &Cow<[f32]>| {
        let shifted =
            Vec::from_iter(point.iter().zip(&probe.query).zip(&query).map(|((value, from), to)| value - from + to));
        Cow::Owned(point_of(metric, &shifted).into_owned())
    };
    let (neighbours, metric): (Vec<Cow<[f32]>>, _) =
        (probe.neighbours.iter().map(shift).collect(), between_points(metric));
    let costs = neighbours.iter().map(|point| cost_of_distance(metric, distance(metric, &query, point)));
    Probe { threshold: costs.fold(f32::MIN, f32::max), query, neighbours }
}

fn search<'a>(metric: Metric, points: &[&'a [f32]], queries: &[&[f32]]) -> Vec<Probe<'a>> {
    queries.iter().zip(ranked(metric, points, queries)).filter_map(|(query, ranked)| probe(query, &ranked)).collect()
}

/// For each query, its nearest points with their costs.
fn ranked<'a>(metric: Metric, points: &[&'a [f32]], queries: &[&[f32]]) -> Vec<Vec<(f32, &'a [f32])>> {
    let with_cost = |found: crate::Neighbour| {
        (cost_of_distance(between_points(metric), found.distance), points[found.address.row as usize])
    };
    let lists = exact_neighbours(metric, points, queries, FEWEST_NEIGHBOURS + 1).into_iter();
    lists.map(|list| list.into_iter().map(with_cost).collect()).collect()
}

fn probe<'a>(query: &[f32], ranked: &[(f32, &'a [f32])]) -> Option<Probe<'a>> {
    let (&(threshold, _), neighbours) = ranked[..ranked.len().min(FEWEST_NEIGHBOURS + 1)].split_last()?;
    Some(Probe {
        query: query.to_vec(),
        neighbours: neighbours.iter().map(|&(_, point)| point.into()).collect(),
        threshold,
    })
}
