//! Holds a shard's text search, in any layout and at any position, equal to one over the visible rows alone.

use std::collections::BTreeMap;

use lockstep_model::{
    Analyzer, Code, ColumnType, IndexKindSpec, IndexSpec, Language, Operator, TableChange, TableSpec, TextMode, Value,
};
use rand::prelude::*;

use super::*;
use crate::query::{FilterText, HighlightSpec, Ranking, Search, ShardRead, ShardReply, SortKey};
use crate::tests::Fixture;

type Rows = BTreeMap<i64, Vec<Value>>;

fn text_index(column: &str, path: Option<&str>, analyzer: Analyzer) -> IndexSpec {
    let kind = IndexKindSpec::Text { analyzer: Some(analyzer) };
    IndexSpec { name: column.into(), column: column.into(), path: path.map(String::from), kind }
}

fn spec() -> TableSpec {
    use ColumnType::{Int64, Json, String, StringList};
    let indexes = vec![
        text_index("body", None, Analyzer::Standard),
        text_index("meta", Some("a.title"), Analyzer::English),
        text_index("tags", None, Analyzer::Keyword),
        IndexSpec {
            name: "note".into(),
            ..text_index("meta", Some("note"), Analyzer::Natural { language: Some(Language::English) })
        },
    ];
    let synonyms = vec![vec!["w2".into(), "w7".into(), "w1 w3".into()]];
    TableSpec {
        indexes,
        synonyms,
        ..Fixture::spec(&[("id", Int64), ("body", String), ("meta", Json), ("tags", StringList)])
    }
}

fn words(rng: &mut StdRng, most: usize) -> Vec<String> {
    // The rarer words are long enough for typos, and many are a typo away from each other.
    let word = |number: u32| {
        if number < 10 { format!("w{number}") } else { format!("w{number:b}").replace('0', "a").replace('1', "b") }
    };
    (0..rng.random_range(1..=most)).map(|_| word(30f64.powf(rng.random()) as u32)).collect()
}

fn random_row(rng: &mut StdRng, id: i64) -> Vec<Value> {
    let meta = format!(
        r#"{{"a": {{"title": "{}"}}, "note": "{}"}}"#,
        words(rng, 3).join(" the "),
        words(rng, 4).join(["-", " "].choose(rng).unwrap())
    );
    let list = words(rng, 2).into_iter().map(Value::String).collect();
    let cells = [Value::String(words(rng, 5).join(" ")), Value::Json(meta), Value::List(list)];
    [Value::Int(id)]
        .into_iter()
        .chain(cells.map(|cell| if rng.random_bool(0.1) { Value::Null } else { cell }))
        .collect()
}

fn random_query(rng: &mut StdRng) -> TextQuery {
    if rng.random_bool(0.75) {
        return random_leaf(rng);
    }
    let [must, should, must_not] =
        [0..2, 1..4, 0..2].map(|count| (0..rng.random_range(count)).map(|_| random_leaf(rng)).collect());
    TextQuery { must, should, must_not, boost: Some(1.5), ..TextQuery::default() }
}

fn random_leaf(rng: &mut StdRng) -> TextQuery {
    let query = words(rng, 3).join(" ");
    TextQuery {
        query: if rng.random_bool(0.2) { format!("\"{query}\"") } else { query },
        columns: if rng.random() { vec!["body".into()] } else { Vec::new() },
        operator: if rng.random_bool(0.2) { Operator::And } else { Operator::Or },
        weights: [("body".into(), *[1.0, 2.5].choose(rng).unwrap())].into(),
        prefix: rng.random_bool(0.3),
        mode: if rng.random() { TextMode::Search } else { TextMode::Bm25 },
        ..TextQuery::default()
    }
}

fn holding(rows: &Rows) -> Reader {
    let mut fresh = Fixture::new(&spec(), 4096);
    fresh.upsert(&rows.values().cloned().collect::<Vec<_>>());
    fresh.reader()
}

fn keyed(reader: &Reader, address: RowAddress, score: f32) -> (Key, f32) {
    (Key(reader.key(address).unwrap().to_vec()), score)
}

/// Scores every row, then sorts.
fn ranking(reader: &Reader, query: &TextQuery) -> Vec<(Key, f32)> {
    let search = TextSearch::new(reader, query).unwrap();
    let (stats, mut ranking) = (search.stats().unwrap(), Vec::new());
    for (number, part) in reader.parts().iter().enumerate() {
        let hits = search.scores(&stats, number, part.mask()).unwrap();
        assert!(search.matches(&stats, number, part.mask()).unwrap().rows().eq(hits.iter().map(|hit| hit.row)));
        ranking
            .extend(hits.iter().map(|hit| keyed(reader, RowAddress { part: number as u32, row: hit.row }, hit.score)));
    }
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    ranking
}

fn first_pages(reader: &Reader, query: &TextQuery, pages: usize, k: usize) -> Vec<(Key, f32)> {
    let search = TextSearch::new(reader, query).unwrap();
    let masks: Vec<&RowMask> = reader.parts().iter().map(|part| &**part.mask()).collect();
    let (stats, mut hits) = (search.stats().unwrap(), Vec::<(Key, f32)>::new());
    let matches = (0..masks.len()).map(|part| search.scores(&stats, part, masks[part]).unwrap().len() as u64);
    let total: u64 = matches.sum();
    for _ in 0..pages {
        let after = hits.last().map(|(key, score)| (f64::from(*score), key));
        let page = search.top_k(&stats, &masks, k, after, true).unwrap();
        assert_eq!(page.total, total);
        hits.extend(page.hits.into_iter().map(|(address, score)| keyed(reader, address, score)));
    }
    hits
}

fn stats(reader: &Reader, query: &TextQuery) -> TextStats {
    TextSearch::new(reader, query).unwrap().stats().unwrap()
}

#[test]
fn hidden_rows_never_count_in_any_layout_or_at_any_position() {
    for seed in 0..6 {
        let rng = &mut StdRng::seed_from_u64(seed);
        // The same few queries throughout, so that cached counts are moved forwards and backwards.
        let queries: Vec<_> = (0..6).map(|_| random_query(rng)).collect();
        let (mut fixture, mut rows, mut history) = (Fixture::new(&spec(), 32), Rows::new(), Vec::new());
        for step in 0..20 {
            let count = if step == 0 { 300 } else { *[1, 3, 8, 60].choose(rng).unwrap() };
            let ids: Vec<i64> = (0..count).map(|_| rng.random_range(0..250)).collect();
            if step > 0 && rng.random_bool(0.3) {
                fixture.delete(&ids.iter().map(|&id| vec![Value::Int(id)]).collect::<Vec<_>>());
                rows.retain(|id, _| !ids.contains(id));
            } else {
                let written: Vec<_> = ids.iter().map(|&id| random_row(rng, id)).collect();
                fixture.upsert(&written);
                rows.extend(ids.into_iter().zip(written));
            }
            history.push((fixture.reader().position(), holding(&rows)));
            match rng.random_range(0..10) {
                0 | 1 => fixture.flush(),
                2 => fixture.compact(),
                3 | 4 => fixture.maintain(),
                _ => {}
            }
            for (position, fresh) in [history.choose(rng).unwrap(), history.last().unwrap()] {
                let reader = fixture.shard.view().at(*position).unwrap();
                for query in &queries {
                    let (case, expected) = (format!("seed {seed}, step {step}: {query:?}"), ranking(fresh, query));
                    assert_eq!(stats(&reader, query), stats(fresh, query), "{case}");
                    assert_eq!(ranking(&reader, query), expected, "{case}");
                    assert_eq!(first_pages(&reader, query, 3, 5), expected[..expected.len().min(15)], "{case}");
                }
            }
        }
    }
}

#[test]
fn a_brief_search_builds_no_large_index_and_gives_the_usual_hits() {
    let rng = &mut StdRng::seed_from_u64(0);
    let reader = holding(&(0..1000).map(|id| (id, random_row(rng, id))).collect());
    let search = Search {
        filter: None,
        ranking: Ranking::Text { query: TextQuery { query: "w3 w9".into(), ..TextQuery::default() }, stats: None },
        order: vec![SortKey { target: None, descending: true }],
        after: None,
        limit: 10,
        count: false,
        ..Search::default()
    };
    let hits = |reply| if let ShardReply::Hits(page) = reply { page.hits } else { panic!("not a page") };
    let search = ShardRead::Search(Box::new(search));
    assert!(reader.read_if_brief(&search).unwrap().is_none());
    let usual = hits(reader.read(&search).unwrap());
    assert_eq!(reader.read_if_brief(&search).unwrap().map(hits), Some(usual));
}

#[test]
fn the_statistics_of_shards_add_up_to_those_of_the_table() {
    let rng = &mut StdRng::seed_from_u64(0);
    let rows: Rows = (0..90).map(|id| (id, random_row(rng, id))).collect();
    let (even, odd): (Rows, Rows) = rows.clone().into_iter().partition(|(id, _)| id % 2 == 0);
    let (whole, shards) = (holding(&rows), [holding(&even), Fixture::new(&spec(), 32).reader(), holding(&odd)]);
    for query in (0..60).map(|_| random_query(rng)) {
        let mut sum = TextStats::default();
        shards.iter().for_each(|shard| sum.add(&stats(shard, &query)));
        assert_eq!(sum, stats(&whole, &query), "{query:?}");
    }
}

#[test]
fn the_statistics_of_a_filter_are_those_of_a_table_of_its_rows() {
    let rng = &mut StdRng::seed_from_u64(0);
    let (mut fixture, mut rows) = (Fixture::new(&spec(), 32), Rows::new());
    for ids in [0..120, 100..130, 20..50] {
        rows.extend(ids.clone().map(|id| (id, random_row(rng, id))));
        fixture.upsert(&Vec::from_iter(rows.range(ids).map(|(_, row)| row.clone())));
        fixture.flush();
    }
    rows.retain(|&id, _| id < 40);
    let (alone, filter) = (holding(&rows), FilterText { sql: "id < 40".into(), params: Default::default() });
    for text in (0..40).map(|_| random_query(rng)) {
        let reply = fixture.reader().read(&ShardRead::FilteredTextStats { filter: filter.clone(), text: text.clone() });
        assert!(matches!(reply, Ok(ShardReply::TextStats(counted)) if counted == stats(&alone, &text)), "{text:?}");
    }
}

#[test]
fn json_paths_and_lists_are_searched_and_highlighted() {
    let mut fixture = Fixture::new(&TableSpec { indexes: Vec::new(), ..spec() }, 32);
    let row = |id, meta: &str, tags: &[&str]| {
        let tags = Value::List(tags.iter().map(|&tag| tag.into()).collect());
        vec![Value::Int(id), Value::Null, Value::Json(meta.into()), tags]
    };
    fixture.upsert(&[
        row(1, r#"{"a": {"title": "Les caf\u00e9s"}}"#, &[]),
        row(2, r#"{"a": {"title": ["tea", 7, "a cafe"]}}"#, &["bar", "cafe"]),
        row(3, r#"{"a": {"title": {"cafe": "cafe"}, "other": "cafe"}}"#, &["Cafe", "cafe bar"]),
    ]);
    fixture.flush();
    spec().indexes.into_iter().for_each(|index| fixture.alter(&TableChange::AddIndex(index)));

    let (reader, text) = (fixture.reader(), TextQuery { query: "cafe".into(), ..TextQuery::default() });
    let spec =
        HighlightSpec { text: text.clone(), indexes: fixture.table.indexes.iter().map(|index| index.id).collect() };
    let highlights = Highlights::new(&reader, &spec).unwrap();
    let mut shown = Vec::new();
    for (key, _) in ranking(&reader, &text) {
        let row = highlights.of_row(&reader, reader.find(&key.0).unwrap().unwrap()).unwrap();
        shown.extend(row.iter().map(|(name, snippet)| format!("{name}: {} {:?}", snippet.text, snippet.matches)));
    }
    assert_eq!(shown, ["meta.a.title: a cafe [(2, 6)]", "tags: cafe [(0, 4)]", "meta.a.title: Les cafés [(4, 9)]"]);
}

#[test]
fn a_column_or_weight_without_a_searched_index_is_refused() {
    let table = Fixture::new(&spec(), 32).table;
    for (columns, weighted, cause) in [
        ("id", "body", "\"id\" has no text index"),
        ("bdy", "body", "did you mean \"body\""),
        ("body", "tags", "\"tags\" is not among text.columns"),
    ] {
        let text = TextQuery {
            columns: vec![columns.into()],
            weights: [(weighted.into(), 2.0)].into(),
            ..TextQuery::default()
        };
        let error = check(&table, &text).unwrap_err();
        assert!(error.code == Code::InvalidArgument && error.message.contains(cause), "{error}");
    }
}
