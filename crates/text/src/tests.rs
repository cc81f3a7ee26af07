//! Holds the index and its searches equal to reading every row's text.

use std::sync::Arc;

use lockstep_model::{Analyzer, Blob, Code, Corrupt, Language, RowMask, Synonyms, TextMode, TextQuery};
use rand::prelude::*;

use crate::analysis::{Splitter, is_stacked, term_of};
use crate::query::Query;
use crate::search::{Scorer, Searcher};
use crate::search_mode::tests::Keeper;
use crate::*;

pub(crate) const NATURAL: Analyzer = Analyzer::Natural { language: Some(Language::English) };
pub(crate) const ANALYZERS: [Analyzer; 6] = [
    Analyzer::Standard,
    Analyzer::English,
    Analyzer::Keyword,
    Analyzer::KeywordLowercase,
    NATURAL,
    Analyzer::Natural { language: None },
];

fn encode(mut builder: IndexBuilder, texts: &[impl AsRef<str>]) -> Vec<u8> {
    texts.iter().for_each(|text| builder.push_row([text]));
    builder.finish().unwrap()
}

pub(crate) fn index(analyzer: Analyzer, texts: &[impl AsRef<str>]) -> TextIndex {
    TextIndex::open(&Blob::in_memory(encode(IndexBuilder::new(analyzer), texts))).unwrap()
}

/// Skewed, so that some words fill many blocks and others are rare; many share their first eight bytes.
fn word(rng: &mut StdRng) -> String {
    match 200f64.powf(rng.random()) as u32 {
        2 => "the".into(),
        4 => "running".into(),
        5 => "Run".into(),
        7 => "w1-w3".into(),
        9 => "the-running".into(),
        number if number > 120 => format!("wordthatislong{number}"),
        number => format!("w{number}"),
    }
}

pub(crate) fn texts(rng: &mut StdRng, rows: usize) -> Vec<String> {
    let longest = *[2, 6, 20].choose(rng).unwrap();
    (0..rows).map(|_| (0..rng.random_range(0..=longest)).map(|_| word(rng)).collect::<Vec<_>>().join(" ")).collect()
}

pub(crate) fn query_text(rng: &mut StdRng) -> String {
    let units = *[1, 1, 2, 2, 3, 4, 5].choose(rng).unwrap();
    let unit = |rng: &mut StdRng| match rng.random_range(0..8) {
        0 => format!("\"{} {}\"", word(rng), word(rng)),
        1 => format!("\"{} the {}\"", word(rng), word(rng)),
        _ => word(rng),
    };
    (0..units).map(|_| unit(rng)).collect::<Vec<_>>().join(" ")
}

pub(crate) fn mask(rng: &mut StdRng, rows: usize) -> RowMask {
    let share = *[1.0, 0.7, 0.7, 0.02].choose(rng).unwrap();
    RowMask::from_rows(rows, (0..rows as u32).filter(|_| rng.random_bool(share)))
}

/// A row's terms at each position: those that are stacked, then the word's unless it is a stop word.
pub(crate) type Tokens = Vec<Vec<String>>;

pub(crate) fn tokens(analyzer: Analyzer, text: &str) -> Tokens {
    let (mut tokens, mut here) = (Vec::new(), Vec::new());
    Splitter::new(analyzer).split(text, |word, _| {
        here.extend(term_of(analyzer, word).map(String::from));
        if !is_stacked(analyzer, word.as_bytes()) {
            tokens.push(std::mem::take(&mut here));
        }
    });
    tokens
}

pub(crate) fn length(tokens: &Tokens) -> usize {
    tokens.iter().filter(|here| !here.is_empty()).count()
}

fn frequency(tokens: &Tokens, term: &Term) -> usize {
    tokens.iter().flatten().filter(|token| term.accepts(token)).count()
}

/// `rows` is by field, then by row.
fn read_every_row(scorer: &Scorer, rows: &[Vec<Tokens>], allowed: &RowMask) -> Vec<Hit> {
    let query = scorer.query;
    let hit = |row: u32| {
        let (mut score, mut matched) = (0.0, Vec::new());
        for (number, clause) in query.clauses.iter().enumerate() {
            let (tokens, terms) = (&rows[clause.field][row as usize], query.terms(clause.field));
            let holds = |at: usize, term: &Term| {
                tokens.get(at).is_some_and(|here| here.iter().any(|token| term.accepts(token)))
            };
            if (0..tokens.len())
                .any(|at| clause.slots.iter().all(|slot| holds(at + slot.offset as usize, &terms[slot.term])))
            {
                matched.push(number);
                for slot in &clause.slots {
                    let (frequency, length) = (frequency(tokens, &terms[slot.term]), length(tokens));
                    score += scorer.terms[clause.field][slot.term].score(frequency as f32, length as f32);
                }
            }
        }
        let complete = query.required.iter().all(|group| group.iter().any(|clause| matched.contains(clause)));
        (complete && !matched.is_empty()).then_some(Hit { row, score })
    };
    allowed.rows().filter_map(hit).collect()
}

#[test]
fn searches_and_counts_equal_reading_every_row() {
    for seed in 0..32 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let size = if seed == 0 { 9000 } else { *[1, 40, 128, 256, 700, 1500].choose(rng).unwrap() };
        let (mut fields, mut indexes, mut rows) = (Vec::new(), Vec::new(), Vec::<Vec<Tokens>>::new());
        for _ in 0..rng.random_range(1..=2) {
            let (analyzer, texts) = (ANALYZERS[*[0, 0, 0, 1, 1, 2, 3, 4, 4, 5].choose(rng).unwrap()], texts(rng, size));
            fields.push(Field { analyzer, weight: *[1.0, 1.0, 1.0, 2.5, 0.0].choose(rng).unwrap() });
            indexes.push(index(analyzer, &texts));
            rows.push(texts.iter().map(|text| tokens(analyzer, text)).collect());
        }
        for _ in 0..24 {
            let (text, allowed) = (query_text(rng), mask(rng, size));
            let syntax = Syntax { require_all: rng.random_bool(0.4), prefix: rng.random_bool(0.3) };
            let query = Query::parse(&text, syntax, &fields).unwrap();
            let case = format!("seed {seed}: {text} {syntax:?}");

            let count = |field: usize, term| {
                let count =
                    allowed.rows().filter(|&row| frequency(&rows[field][row as usize], term) > 0).count() as u64;
                assert_eq!(indexes[field].holders(term).unwrap().count_in(&allowed), Ok(count), "{case}");
                assert_eq!(
                    indexes[field].holders(term).unwrap().count_among(&allowed.rows().collect::<Vec<_>>()),
                    Ok(count),
                    "{case}"
                );
                count
            };
            let counts: Vec<Vec<_>> = (0..fields.len())
                .map(|field| query.terms(field).iter().map(|term| count(field, term)).collect())
                .collect();
            let statistics: Vec<_> = (indexes.iter().zip(&counts))
                .map(|(index, counts)| FieldStatistics {
                    tokens: index.tokens_in(allowed.rows()).unwrap(),
                    rows_with_term: counts,
                    typos: &[],
                })
                .collect();
            let scorer = Scorer::new(&query, allowed.count() as u64, &statistics);
            let mut searcher = Searcher::new(&query, &indexes.iter().collect::<Vec<_>>(), &allowed).unwrap();
            let mut kept = mask(rng, size);
            kept.union(&allowed);
            let terms = (0..query.terms(0).len()).filter(|_| rng.random());
            let thinned: Vec<_> =
                terms.filter_map(|term| Some((term, searcher.thin(0, term, &kept).unwrap()?))).collect();
            thinned.iter().for_each(|(term, list)| searcher.use_thinned(0, *term, list));

            let mut obvious = read_every_row(&scorer, &rows, &allowed);
            assert_eq!(searcher.score_all(&scorer).unwrap(), obvious, "{case}");
            assert!(searcher.matches().unwrap().rows().eq(obvious.iter().map(|hit| hit.row)), "{case}");
            assert_eq!(searcher.count(), Ok(obvious.len() as u64), "{case}");
            obvious.sort_by(|a, b| b.score.total_cmp(&a.score));
            for k in [1, 3, 10, 200] {
                let floor = obvious.choose(rng).filter(|_| rng.random_bool(0.3)).map_or(0.0, |hit| hit.score);
                let skipped = if rng.random_bool(0.3) { rng.random_range(0..=obvious.len()) } else { 0 };
                let after = obvious[..skipped].last().map(|hit| After { score: hit.score, next_row: hit.row + 1 });
                let expected: Vec<_> =
                    obvious[skipped..].iter().copied().filter(|hit| hit.score >= floor).take(k).collect();
                let wanted = TopK { k, floor, rivals: &[], after };
                // This one has yet to read any positions.
                let fresh = Searcher::new(&query, &indexes.iter().collect::<Vec<_>>(), &allowed).unwrap();
                for searcher in [&searcher, &fresh] {
                    assert_eq!(searcher.top_k(&scorer, wanted).unwrap().0, expected, "{case}, k = {k}");
                }

                let rivals = Vec::from_iter(expected.iter().filter(|_| rng.random()).map(|hit| hit.score));
                let place = |at: usize| at + rivals.iter().filter(|&&rival| rival > expected[at].score).count();
                let unbeaten = &expected[..(0..expected.len()).take_while(|&at| place(at) < k).count()];
                let found = fresh.top_k(&scorer, TopK { rivals: &rivals, ..wanted }).unwrap().0;
                assert_eq!(found, unbeaten, "{case}, k = {k}, among rivals");
            }
        }
    }
}

#[test]
fn merging_gives_the_bytes_of_building_afresh() {
    for seed in 0..40 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (analyzer, size) = (*ANALYZERS.choose(rng).unwrap(), rng.random_range(0..900));
        let mut sources = vec![(Vec::new(), Vec::new()); rng.random_range(1..5)];
        let mut kept = Vec::new();
        for text in texts(rng, size) {
            let (source_texts, new_rows) = sources.choose_mut(rng).unwrap();
            let keep = rng.random_bool(0.8);
            new_rows.push(if keep { kept.len() as u32 } else { DROPPED });
            kept.extend(keep.then(|| text.clone()));
            source_texts.push(text);
        }
        let indexes: Vec<_> = sources.iter().map(|(texts, _)| index(analyzer, texts)).collect();
        let inputs: Vec<_> =
            indexes.iter().zip(&sources).map(|(index, (_, new_rows))| MergeInput { index, new_rows }).collect();
        let merged = merge(&inputs, kept.len() as u32).unwrap();
        assert!(merged == encode(IndexBuilder::new(analyzer), &kept), "seed {seed}");
        assert!(merged == encode(IndexBuilder::with_batches_of(300, analyzer), &kept), "seed {seed}, in batches");
    }
}

#[test]
fn a_score_follows_the_published_formula() {
    let index = index(Analyzer::English, &["the raft of a raft log", "log"]);
    let query =
        Query::parse("raft raft", Syntax::default(), &[Field { analyzer: Analyzer::English, weight: 3.0 }]).unwrap();
    let scorer = Scorer::new(&query, 10, &[FieldStatistics { tokens: 50, rows_with_term: &[4], typos: &[] }]);
    let hits = Searcher::new(&query, &[&index], &RowMask::all(2)).unwrap().score_all(&scorer).unwrap();
    let term = (1.0f64 + 6.5 / 4.5).ln() * 2.2 * 2.0 / (2.0 + 1.2 * (0.25 + 0.75 * 3.0 / 5.0));
    assert!(
        matches!(hits[..], [Hit { row: 0, score }] if (f64::from(score) - 2.0 * 3.0 * term).abs() < 1e-5),
        "{hits:?}"
    );
}

fn matching(fields: &[(Analyzer, &TextIndex)], text: &str, syntax: Syntax) -> Vec<u32> {
    let (fields, indexes): (Vec<_>, Vec<_>) =
        fields.iter().map(|&(analyzer, index)| (Field { analyzer, weight: 1.0 }, index)).unzip();
    let (query, all) = (Query::parse(text, syntax, &fields).unwrap(), RowMask::all(indexes[0].rows() as usize));
    Searcher::new(&query, &indexes, &all).unwrap().matches().unwrap().rows().collect()
}

#[test]
fn query_text_means_what_the_reference_says() {
    let (or, and) = (Syntax::default(), Syntax { require_all: true, prefix: false });
    let prefix = Syntax { require_all: true, prefix: true };
    let body = index(
        Analyzer::English,
        &["state of the art", "state art", "we run", "runway theory", "東京タワー", "京都の東"],
    );
    let title = index(Analyzer::Standard, &["the raft", "raft", "", "", "", ""]);
    let city = index(Analyzer::KeywordLowercase, &["", "", "New York", "York", "", ""]);
    let fields = [(Analyzer::English, &body), (Analyzer::Standard, &title), (Analyzer::KeywordLowercase, &city)];
    for (text, syntax, expected) in [
        ("\"state in an art\"", or, &[0][..]),
        ("\"the state art\"", or, &[1]),
        ("art\" (* \\", or, &[0, 1]),
        ("\"\" ?!", and, &[]),
        ("", prefix, &[]),
        ("the raft art", and, &[0, 1]),
        ("raft run", and, &[]),
        ("new YORK", and, &[2]),
        ("\"new york\" run", and, &[2]),
        ("new y", prefix, &[2]),
        ("run", prefix, &[2, 3]),
        ("running", prefix, &[2]),
        ("\"runway the\"", prefix, &[3]),
        ("東京", and, &[4, 5]),
        ("\"東京\"", or, &[4]),
    ] {
        assert_eq!(matching(&fields, text, syntax), expected, "{text}");
    }
}

#[test]
fn natural_finds_words_whole_by_their_parts_and_by_their_stems() {
    let (or, and) = (Syntax::default(), Syntax { require_all: true, prefix: false });
    let prefix = Syntax { require_all: true, prefix: true };
    let texts = [
        "mara.quill@birchmill.example",
        "tom@elm.example l'horloge",
        "vitamin A tablets",
        "a vitamin tablet for C++ and Notepad++",
        "ワイヤレスイヤホン 東京都",
        "organization of C notepad",
    ];
    let (body, other) = (index(NATURAL, &texts), index(Analyzer::Standard, &[""; 6]));
    for (text, syntax, expected) in [
        ("quill", or, &[0][..]),
        ("tom@elm.example", or, &[1]),
        ("d'horloge example", and, &[1]),
        ("\"vitamin a\"", or, &[2]),
        ("\"vitamin tablets\"", or, &[]),
        ("vitamins tablet", and, &[2, 3]),
        ("c++", or, &[3]),
        ("c", or, &[5]),
        ("notepad", or, &[3, 5]),
        ("notepad++", or, &[3]),
        ("イヤホン 京都", and, &[4]),
        ("都京", and, &[4]),
        ("\"都京\"", and, &[]),
        ("organizat", prefix, &[5]),
        ("mara.quill@bi", prefix, &[0]),
        ("notepad+", prefix, &[3]),
    ] {
        assert_eq!(matching(&[(NATURAL, &body), (Analyzer::Standard, &other)], text, syntax), expected, "{text}");
    }
    assert_eq!(index(NATURAL, &["x-rays of cats"]).tokens(), 4);
}

#[test]
fn a_phrase_stays_within_one_value_of_a_list() {
    let mut builder = IndexBuilder::new(Analyzer::Standard);
    builder.push_row(["big red", "apple"]);
    let index = TextIndex::open(&Blob::in_memory(encode(builder, &["red apple"]))).unwrap();
    assert_eq!(matching(&[(Analyzer::Standard, &index)], "\"red apple\"", Syntax::default()), [1]);
    assert_eq!(index.tokens(), 5);
}

#[test]
fn too_many_terms_and_senseless_weights_are_refused() {
    let parse = |words, weight| {
        let fields = [Field { analyzer: Analyzer::Standard, weight }];
        Query::parse(&"w ".repeat(words), Syntax::default(), &fields).err().map(|error| error.code)
    };
    assert_eq!(parse(1024, 1.0), None);
    for (words, weight) in [(1025, 1.0), (1, -1.0), (1, f64::NAN), (1, 1e300)] {
        assert_eq!(parse(words, weight), Some(Code::InvalidArgument));
    }
}

/// Checksums stand in front of this, so a wrong answer is tolerated here; a panic or a hang is not.
#[test]
fn malformed_bytes_are_reported_without_a_panic() {
    let rng = &mut StdRng::seed_from_u64(1);
    let texts: Vec<_> = (0..600).map(|row| format!("a b{} a c{}", row % 3, row % 40)).collect();
    let sound = encode(IndexBuilder::new(Analyzer::Standard), &texts);
    let fields = [Field { analyzer: Analyzer::Standard, weight: 1.0 }];
    let query = Query::parse("a b1 c7 \"b2 a\" \"a c\"", Syntax { require_all: false, prefix: true }, &fields).unwrap();
    let required = Query::parse("b1 c7 \"b1 a\"", Syntax { require_all: true, prefix: false }, &fields).unwrap();
    let counts = [FieldStatistics { tokens: 2400, rows_with_term: &[9; 5], typos: &[] }];
    let scorer = |query| Scorer::new(query, 600, &counts);
    let typed =
        TextQuery { query: "\"b2 a\" c7 b1 a c".into(), mode: TextMode::Search, prefix: true, ..TextQuery::default() };
    let tree = Tree::parse(&typed, &Synonyms::default(), |_| Ok(fields.into())).unwrap();
    let counts = FieldStatistics { tokens: 2400, rows_with_term: &vec![9; tree.terms(0).len()], typos: &[] };
    let tree_scorer = TreeScorer::new(&tree, 600, &[counts]).unwrap();
    let (all, rows) = (RowMask::all(600), (0..600).collect::<Vec<_>>());
    let exercise = |bytes: Vec<u8>| -> Result<Vec<u8>, Corrupt> {
        let index = TextIndex::open(&Blob::in_memory(bytes))?;
        for term in query.terms(0) {
            index.holders(term)?.count_in(&all)?;
            index.holders(term)?.count_among(&[3, 300, 599])?;
        }
        index.candidates(&Typos::of("cabin", true).unwrap(), |_, stored| Ok(stored))?;
        let cached = index.with_cache(Arc::<Keeper>::default());
        let searcher = TreeSearcher::new(&tree_scorer, &[&cached], &all)?;
        searcher.top_k(TopK { k: 5, ..TopK::default() })?;
        searcher.score_all()?;
        for query in [&query, &required] {
            let (searcher, scorer) = (Searcher::new(query, &[&index], &all)?, scorer(query));
            searcher.top_k(&scorer, TopK { k: 5, ..TopK::default() })?;
            searcher.score_all(&scorer)?;
            searcher.count()?;
        }
        merge(&[MergeInput { index: &index, new_rows: &rows }], 600)
    };
    assert!(exercise(sound.clone()).is_ok());
    let damaged = (0..300).map(|_| {
        let mut bytes = sound.clone();
        (0..8).for_each(|_| *bytes.choose_mut(rng).unwrap() = rng.random());
        exercise(bytes)
    });
    assert!(damaged.filter(Result::is_err).count() > 0);
    assert!(exercise(sound[..sound.len() - 1].to_vec()).is_err());
}
