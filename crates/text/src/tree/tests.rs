//! Holds a tree equal to running each of its leaves alone, and combining their scores row by row.

use lockstep_model::RowMask;
use rand::prelude::*;

use super::*;
use crate::tests::{self, index, mask, query_text, texts};
use crate::{After, FieldStatistics, Hit, TextIndex, TopK};

/// Runs `run` under the statistics of `allowed`. `indexes` has one for each of the tree's fields.
pub(crate) fn with_statistics<T>(
    tree: &Tree,
    indexes: &[&TextIndex],
    allowed: &RowMask,
    run: impl FnOnce(&[FieldStatistics]) -> T,
) -> T {
    let counts = indexes.iter().enumerate().map(|(field, index)| {
        let rows = |term: &Term| index.holders(term)?.count_in(allowed);
        let typos =
            tree.typos(field).iter().map(|typos| index.candidates(typos, |token, _| rows(&Term::Exact(token.into()))));
        let terms: Vec<_> = tree.terms(field).iter().map(|term| rows(term).unwrap()).collect();
        (index.tokens_in(allowed.rows()).unwrap(), terms, Vec::from_iter(typos.map(Result::unwrap)))
    });
    let counts: Vec<_> = counts.collect();
    run(&Vec::from_iter(counts.iter().map(|(tokens, rows_with_term, typos)| FieldStatistics {
        tokens: *tokens,
        rows_with_term,
        typos,
    })))
}

fn parse(text: &TextQuery) -> Result<Tree> {
    Tree::parse(text, &Synonyms::default(), |_| Ok(vec![Field { analyzer: tests::NATURAL, weight: 1.0 }]))
}

fn with_searcher<T>(text: &TextQuery, index: &TextIndex, allowed: &RowMask, run: impl FnOnce(TreeSearcher) -> T) -> T {
    let tree = parse(text).unwrap();
    let indexes = vec![index; tree.fields()];
    with_statistics(&tree, &indexes, allowed, |statistics| {
        let scorer = TreeScorer::new(&tree, allowed.count() as u64, statistics).unwrap();
        run(TreeSearcher::new(&scorer, &indexes, allowed).unwrap())
    })
}

fn random_tree(rng: &mut StdRng, depth: usize, modes: &[TextMode]) -> TextQuery {
    let boost = *[None, None, Some(2.5), Some(0.1), Some(0.0)].choose(rng).unwrap();
    if depth == 0 || (depth == 1 && rng.random()) {
        let operator = if rng.random_bool(0.2) { Operator::And } else { Operator::Or };
        let (mode, prefix) = (*modes.choose(rng).unwrap(), rng.random_bool(0.2));
        return TextQuery {
            query: query_text(rng),
            operator,
            prefix,
            mode,
            typos: Some(false),
            boost,
            ..TextQuery::default()
        };
    }
    let [must, should, must_not] = [1, 3, 1]
        .map(|most| (0..rng.random_range(0..=most)).map(|_| random_tree(rng, depth - 1, modes)).collect::<Vec<_>>());
    let minimum_should_match = (should.is_empty() || rng.random()).then(|| rng.random_range(0..=should.len() as u32));
    TextQuery { must, should, must_not, minimum_should_match, boost, ..TextQuery::default() }
}

/// By row, its score if it matches.
fn combine_leaves(text: &TextQuery, index: &TextIndex, allowed: &RowMask) -> Vec<Option<f64>> {
    let mut scores = vec![None; allowed.universe()];
    let boost = text.boost.unwrap_or(1.0);
    if !is_group(text) {
        let hits = with_searcher(&TextQuery { boost: None, ..text.clone() }, index, allowed, |alone| alone.score_all());
        hits.unwrap().into_iter().for_each(|hit| scores[hit.row as usize] = Some(f64::from(hit.score) * boost));
        return scores;
    }
    let [must, should, must_not] = [&text.must, &text.should, &text.must_not]
        .map(|parts| Vec::from_iter(parts.iter().map(|part| combine_leaves(part, index, allowed))));
    let minimum = text.minimum_should_match.map_or(usize::from(must.is_empty()), |minimum| minimum as usize);
    for row in allowed.rows().map(|row| row as usize) {
        let [musts, shoulds, nots] =
            [&must, &should, &must_not].map(|parts| Vec::from_iter(parts.iter().filter_map(|part| part[row])));
        if musts.len() == must.len() && shoulds.len() >= minimum && nots.is_empty() {
            scores[row] = Some(musts.iter().chain(&shoulds).sum::<f64>() * boost);
        }
    }
    scores
}

#[test]
fn a_tree_equals_its_leaves_combined_and_pruning_changes_nothing() {
    let mut pruned = 0;
    for seed in 0..10 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let size = *[60, 700, 1500].choose(rng).unwrap();
        let index = index(tests::NATURAL, &texts(rng, size));
        for modes in [&[TextMode::Bm25][..], &[TextMode::Bm25], &[TextMode::Bm25, TextMode::Search]].repeat(4) {
            let (text, allowed) = (random_tree(rng, 2, modes), mask(rng, size));
            let obvious = combine_leaves(&text, &index, &allowed);
            with_searcher(&text, &index, &allowed, |searcher| {
                let (case, mut hits) = (format!("seed {seed}: {text:?}"), searcher.score_all().unwrap());
                let rows = || (0..size as u32).filter(|&row| obvious[row as usize].is_some());
                assert!(
                    rows().eq(hits.iter().map(|hit| hit.row)) && rows().eq(searcher.matches().unwrap().rows()),
                    "{case}"
                );
                let is_close = |hit: &Hit| {
                    obvious[hit.row as usize].is_some_and(|score| (score - f64::from(hit.score)).abs() <= 1e-5 * score)
                };
                assert!(hits.iter().all(is_close), "{case}");
                hits.sort_by(|a, b| b.score.total_cmp(&a.score));
                for (k, skipped) in [(1, 0), (10, 0), (5, hits.len() / 3)] {
                    let after = hits[..skipped].last().map(|hit| After { score: hit.score, next_row: hit.row + 1 });
                    let (best, examined) = searcher.top_k(TopK { k, after, ..TopK::default() }).unwrap();
                    assert_eq!(best, hits[skipped..hits.len().min(skipped + k)], "{case}");
                    pruned += usize::from(examined < hits.len() as u64);
                }
            });
        }
    }
    assert!(pruned > 0);
}

#[test]
fn a_bad_tree_is_refused_with_its_place() {
    let leaf = |query: &str| TextQuery { query: query.into(), ..TextQuery::default() };
    let group = |must| TextQuery { must, ..TextQuery::default() };
    let nested = |depth| (1..depth).fold(leaf("a"), |inner, _| group(vec![inner]));
    let boosted = |boost, text| TextQuery { boost: Some(boost), ..text };
    assert!(parse(&nested(16)).is_ok() && parse(&group(vec![leaf("a b c d"); 255])).is_ok());
    for (text, cause) in [
        (nested(17), "at most 16 deep"),
        (group(vec![leaf("a"); 256]), "text.must[255]: a query has at most 256 text objects"),
        (group(vec![leaf(&"a ".repeat(600)); 2]), "text.must[1]: text.query has more than 1024 terms"),
        (TextQuery { mode: TextMode::Search, ..leaf(&"a ".repeat(1025)) }, "more than 1024 terms"),
        (group(vec![TextQuery { prefix: true, ..nested(2) }]), "text.must[0]: \"prefix\" cannot stand beside must"),
        (boosted(0.0, group(vec![boosted(-1.0, leaf("a"))])), "text.must[0]: boost is -1"),
        (boosted(1e10, group(vec![boosted(1e10, leaf("a"))])), "text.must[0]: boost"),
        (group(vec![TextQuery { statistics: Some("true".into()), ..leaf("a") }]), "text.must[0]: statistics hold"),
        (boosted(f64::NAN, leaf("a")), "text: boost is NaN"),
        (TextQuery { typos: Some(true), ..leaf("a") }, "typos need \"mode\": \"search\""),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.code == lockstep_model::Code::InvalidArgument && error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_query_of_the_first_release_keeps_its_bytes_and_its_level() {
    #[derive(serde::Serialize)]
    struct Released {
        query: String,
        columns: Vec<String>,
        operator: Operator,
        weights: std::collections::BTreeMap<String, f64>,
        prefix: bool,
    }
    let text = TextQuery { query: "raft".into(), prefix: true, ..TextQuery::default() };
    let TextQuery { query, columns, operator, weights, prefix, .. } = text.clone();
    let released = lockstep_model::codec::encode(&Released { query, columns, operator, weights, prefix });
    assert_eq!(lockstep_model::codec::encode(&text), released);
    assert_eq!(lockstep_model::codec::decode::<TextQuery>(&released).unwrap(), text);
    assert_eq!(feature_level(&text), FeatureLevel::FIRST);
    assert_eq!(feature_level(&TextQuery { boost: Some(1.0), ..text }), FeatureLevel::SECOND);
}
