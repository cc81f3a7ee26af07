//! Every kind of query beside Lucene, each side with one segment.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::engine::{Engine, Kind, TURN, Timed};
use crate::judge::Judge;
use crate::lockstep::Lockstep;
use crate::lucene::{Counting, Lucene};

/// Judging an answer reads every row, so only one in this many is judged. All are held against Lucene's counts.
const JUDGED: usize = 20;
/// The JVM runs every kind for at least this long before any is timed, so that its compiler has finished.
const WARM_UP: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
pub struct Input {
    lucene: Vec<String>,
    texts: Vec<String>,
    works: Vec<Work>,
    rounds: usize,
}

#[derive(Deserialize)]
struct Work {
    kind: Kind,
    queries: Vec<String>,
}

/// For each work, the queries a second of Lockstep and of Lucene.
pub fn run(Input { lucene, texts, works, rounds }: Input) -> Result<Value> {
    let rows: Vec<_> = texts.iter().map(String::as_str).enumerate().collect();
    let (mut theirs, mut ours, judge) = (Lucene::open(&lucene, &texts)?, Lockstep::open(true)?, Judge::new(&rows, &[]));
    ours.upsert(&rows)?;
    ours.compact()?;
    for work in &works {
        check(work, &round(work, &ours, &mut theirs)?, &judge)?;
    }
    let warming = Instant::now();
    while warming.elapsed() < WARM_UP {
        works.iter().try_for_each(|Work { kind, queries }| {
            ways(*kind).iter().try_for_each(|&way| theirs.ask(queries, *kind, way).map(drop))
        })?;
    }
    let speeds = works.iter().map(|work| {
        let timed = (0..rounds).map(|_| Ok(round(work, &ours, &mut theirs)?.iter().map(|it| it.seconds).collect()));
        let timed: Vec<Vec<f64>> = timed.collect::<Result<_>>()?;
        let speed = |side: usize| {
            let mut seconds = Vec::from_iter(timed.iter().map(|round| round[side]));
            seconds.sort_by(f64::total_cmp);
            work.queries.len() as f64 / seconds[rounds / 2]
        };
        Ok(json!([speed(0), (1..timed[0].len()).map(speed).fold(0.0, f64::max)]))
    });
    speeds.collect()
}

/// Lockstep's answers, and then Lucene's by each way that it has.
fn round(Work { kind, queries }: &Work, ours: &Lockstep, theirs: &mut Lucene) -> Result<Vec<Timed>> {
    let ways = ways(*kind);
    let mut sides = Vec::from_iter((0..=ways.len()).map(|_| Timed::default()));
    for turn in queries.chunks(TURN) {
        sides[0].add(ours.ask(turn, *kind)?);
        for (side, &way) in sides[1..].iter_mut().zip(ways) {
            side.add(theirs.ask(turn, *kind, way)?);
        }
    }
    Ok(sides)
}

fn ways(kind: Kind) -> &'static [Counting] {
    if kind.counts { &[Counting::Apart, Counting::Together] } else { &[Counting::None] }
}

fn check(Work { kind, queries }: &Work, sides: &[Timed], judge: &Judge) -> Result<()> {
    for (number, query) in queries.iter().enumerate() {
        let counts = |side: &Timed| (side.answers[number].len(), side.totals.get(number).copied());
        ensure!(
            sides.iter().all(|side| counts(side) == counts(&sides[0])),
            "the counts for {query:?} differ: {kind:?}"
        );
        if number % JUDGED == 0 {
            let (truth, total) = (judge.truth(query, *kind), counts(&sides[0]).1);
            let is_right = truth.agrees_with(&sides[0].answers[number]) && total.is_none_or(|it| it == truth.total);
            ensure!(is_right, "Lockstep's answer to {query:?} is wrong: {kind:?}");
        }
    }
    Ok(())
}
