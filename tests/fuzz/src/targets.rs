//! What any bytes must do as a filter, a text query, a token, a cursor, Arrow rows or a change to a stored file.

use std::fs;
use std::sync::LazyLock;

use arrow_ipc::reader::StreamReader;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lockstep_filter::Filter;
use lockstep_model::{
    ColumnId, Command, IndexId, Key, Op, Operator, Params, Position, ShardId, Target, TextMode, TextQuery, Value,
    codec, ipc, rows,
};
use lockstep_shard::query::{
    FilterText, HighlightSpec, Hit, Nearest, Operand, Ranking, Search, ShardRead, ShardReply, SortKey,
};
use lockstep_shard::{ReadError, Reader, Shard, StorageError};
use xxhash_rust::xxh3::xxh3_64;

use super::forge::forge;
use super::sample::{self, ROWS, SNAPSHOT, Sample};
use super::token::{Cursor, Issuer, Positions, Resume};

static SAMPLE: LazyLock<Sample> = LazyLock::new(Sample::new);

pub const CHECKS: [&Check; 6] = [&FILTER, &QUERY_TEXT, &TOKEN, &CURSOR, &ARROW, &STORED_FILE];

pub struct Check {
    pub name: &'static str,
    /// Inputs to begin from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the input shows a fault. Tells whether it was accepted.
    pub run: fn(&[u8]) -> bool,
}

/// It is refused, or zone maps, indexes and column kernels find the rows that testing each row does.
pub const FILTER: Check = Check {
    name: "filter",
    seeds: || FILTERS.map(Vec::from).into(),
    run: |input| {
        let (sql, reader) = (String::from_utf8_lossy(input), latest());
        let Ok(filter) = Filter::compile(&SAMPLE.table, &sql, &params()) else { return false };
        let columns = filter.columns().iter().map(|column| column.id).collect();
        let fetch = ShardRead::Fetch { keys: keys(), columns, highlight: None, max_bytes: None };
        let Ok(ShardReply::Rows(all)) = reader.read(&fetch) else { panic!("{sql}") };
        let present = keys().into_iter().zip(all.found).filter(|(_, found)| *found).map(|(key, _)| key);
        let obvious = present.enumerate().filter(|(row, _)| filter.matches(all.rows.columns(), *row));
        let found = hits(&reader, filtered(&sql)).unwrap().into_iter().map(|hit| hit.key);
        assert_eq!(Vec::from_iter(found), Vec::from_iter(obvious.map(|(_, key)| key)), "{sql}");
        true
    },
};

/// It can be highlighted, and its pruned top three begin its full ranking. The first byte picks the options.
pub const QUERY_TEXT: Check = Check {
    name: "query-text",
    seeds: || {
        [
            "0dog run",
            "1\"the running dog\" a",
            "2café fi",
            "3\"red do",
            "0日本語 İ 100% \"\"",
            "4runing dogs -red",
            "6+x-ray “red dog” reddog c+",
            "<dog|red café|日本",
            "8dog|run|a",
        ]
        .map(Vec::from)
        .into()
    },
    run: |input| {
        let (Some((options, words)), reader) = (input.split_first(), latest()) else { return false };
        let operator = if options & 1 == 0 { Operator::Or } else { Operator::And };
        let mode = if options & 4 == 0 { TextMode::Bm25 } else { TextMode::Search };
        let (part, words) = (
            |words: &str| TextQuery { operator, mode, prefix: options & 2 != 0, ..text(words) },
            String::from_utf8_lossy(words),
        );
        let query = if options & 8 == 0 {
            part(&words)
        } else {
            let mut parts = words.split('|').map(part);
            let (must, must_not) = (Vec::from_iter(parts.next()), Vec::from_iter(parts.next_back()));
            TextQuery { must, must_not, should: parts.collect(), boost: Some(1.5), ..TextQuery::default() }
        };
        let Ok(all) = hits(&reader, ranked(query.clone())) else { return false };
        let top = hits(&reader, Search { limit: 3, count: false, ..ranked(query.clone()) }).unwrap();
        assert_eq!(top, all[..all.len().min(3)], "{query:?}");
        let Ok(ShardReply::Rows(rows)) = reader.read(&highlighted(query)) else { panic!("no highlights") };
        for highlight in rows.highlights.iter().flat_map(|row| row.values()) {
            let length = highlight.text.chars().count() as u32;
            assert!(highlight.matches.iter().all(|&(start, end)| start < end && end <= length), "{highlight:?}");
        }
        true
    },
};

/// As text it is refused. Under a checksum that fits, it is refused or reads as something that can be given out.
pub const TOKEN: Check = Check {
    name: "token",
    seeds: || {
        let positions = Positions::from([(ShardId(0), Position(7)), (ShardId(300), Position(1 << 50))]);
        let resumes = orders().map(|search| Resume::After(hits(&latest(), search).unwrap().remove(2)));
        let cursor = |resume| {
            codec::encode(&Cursor {
                positions: positions.clone(),
                query: 1,
                resume,
                columns: Vec::new(),
                now: Some(1),
                synonyms: None,
            })
        };
        resumes.chain([Resume::Skip(3)]).map(cursor).chain([codec::encode(&positions)]).collect()
    },
    run: |input| {
        let (issuer, text) = (Issuer::new(SAMPLE.table.id, 0), String::from_utf8_lossy(input));
        assert!(issuer.read_token(&text).is_err() && issuer.read_cursor(&text, 1, &[]).is_err(), "{text}");
        let genuine = URL_SAFE_NO_PAD.decode(&issuer.token(&Positions::new())[3..]).unwrap();
        let content = [&genuine[..8], input].concat();
        let sealed = URL_SAFE_NO_PAD.encode([&content, &xxh3_64(&content).to_le_bytes()[..4]].concat());
        let token = issuer.read_token(&format!("s1.{sealed}")).map(|positions| {
            assert_eq!(issuer.read_token(&issuer.token(&positions)), Ok(positions));
        });
        let cursor = issuer.read_cursor(&format!("c1.{sealed}"), 1, &[]).map(|cursor| {
            assert_eq!(issuer.read_cursor(&issuer.cursor(&cursor), 1, &[]), Ok(cursor));
        });
        token.or(cursor).is_ok()
    },
};

/// It is refused, or has the rows that Arrow's own reader finds. Those that pass the gate survive a log entry.
pub const ARROW: Check = Check {
    name: "arrow",
    seeds: || {
        let stream = |ids| match sample::write(&SAMPLE.table, Op::Upsert { if_version: None }, ids) {
            Command::Write(write) => ipc::encode(&write.rows).unwrap().to_vec(),
            _ => unreachable!(),
        };
        [0..1, 5..8].map(stream).into()
    },
    run: |input| {
        let Ok(decoded) = ipc::decode(input.to_vec().into()) else { return false };
        decoded.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
        if decoded.num_rows() > 0 {
            let mut rest = decoded.clone();
            for batch in StreamReader::try_new(input, None).unwrap().map(Result::unwrap) {
                assert_eq!(rest.slice(0, batch.num_rows()), batch);
                rest = rest.slice(batch.num_rows(), rest.num_rows() - batch.num_rows());
            }
            assert_eq!(rest.num_rows(), 0);
        }
        let Ok(conformed) = rows::conform(&SAMPLE.table, &decoded, |row| row.to_string()) else { return false };
        if conformed.num_rows() > 0 {
            assert_eq!(ipc::decode(ipc::encode(&conformed).unwrap()).unwrap(), conformed);
        }
        true
    },
};

/// A cursor's checksum is no secret, so the hit that it resumes after may be anything.
pub const CURSOR: Check = Check {
    name: "cursor",
    seeds: || orders().map(|search| codec::encode(&hits(&latest(), search).unwrap()[2])).collect(),
    run: |input| {
        let Ok(after) = codec::decode::<Hit>(input) else { return false };
        for search in orders() {
            let page = hits(&latest(), Search { after: Some(after.clone()), limit: 3, count: false, ..search });
            assert!(!matches!(page, Err(ReadError::Corrupt(_))), "{after:?} would set a sound replica aside");
        }
        true
    },
};

/// With checksums that fit, a file is refused or read without a panic. The first byte picks the file, and each
/// three after it are a place and the bits to flip there.
pub const STORED_FILE: Check = Check {
    name: "stored-file",
    seeds: || (0..SAMPLE.files.len() as u8).map(|file| vec![file, 0, 0, 0]).collect(),
    run: |input| {
        let Some((&file, flips)) = input.split_first() else { return false };
        // Names are random, so they cannot give the order.
        let mut names: Vec<_> = SAMPLE.files.iter().collect();
        names.sort_by_key(|(name, bytes)| (name.rsplit('.').next(), bytes.len()));
        let (mut files, dir) = (SAMPLE.files.clone(), tempfile::tempdir().unwrap());
        forge(&mut files, names[usize::from(file) % names.len()].0, &|bytes| {
            for &[low, high, bits] in flips.as_chunks().0 {
                // The order of rows that all have one version is empty.
                if let Some(place) = usize::from(u16::from_le_bytes([low, high])).checked_rem(bytes.len()) {
                    bytes[place] ^= bits;
                }
            }
        });
        files.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
        sample::open(dir.path()).and_then(|shard| use_everything(&shard)).is_ok()
    },
};

const FILTERS: [&str; 15] = [
    "CASE n WHEN 1 THEN upper(s) ELSE substr(s || n, 2, 3) END ILIKE '%o_' OR starts_with(trim(s, 'd'), 'o')",
    "round(coalesce(meta.p[0], x) * 9, -1)::int IS DISTINCT FROM least(n, CAST(s AS BIGINT), power(2, id))",
    "date_trunc('week', at + interval '1 month 2 days' * n) > DATE '1970-02-01' OR extract(doy FROM at) < 9",
    "(id, s) IN ((1, 'dog'), (7, NULL)) OR array_has_all(tags, ['a', 'b']) OR array_contains(meta.p[*], 'a')",
    "geo_distance(x, n, 1, id) < 9e5 AND meta.q.r < 99999999999999999999",
    "n = 1 OR n IN (0, -1, NULL) AND NOT ok",
    "id BETWEEN 7 AND 20.5 AND x <> -0.0",
    "s LIKE 'the r_n%' OR s >= 'dog' OR lower(s) = $word",
    "array_has_any(tags, ['a', 'İ']) AND length(tags) > 1",
    "array_contains(tags, 'b') OR array_contains(meta.p, 1)",
    "meta.q.\"r\" * 2 > id % 7 OR meta.p IS NULL",
    "at < '1970-01-20T00:00:00+02:00' AND raw != x'01'",
    "(n + 9223372036854775807) / -id < 1e308 IS NOT FALSE",
    "id NOT IN $ids AND n <= 9223372036854775808",
    "s NOT LIKE '%!%' ESCAPE '!' /* no */",
];

fn use_everything(shard: &Shard) -> Result<(), StorageError> {
    let view = shard.view();
    for position in view.pinned(SNAPSHOT).into_iter().chain([view.position()]) {
        let reader = view.at(position)?;
        let near = Nearest { index: index(0), near: vec![1.0; 2], exact: false, effort: 0.01, overfetch: 0.01 };
        let order = vec![SortKey { target: None, descending: false }];
        let nearest = Search { ranking: Ranking::Vector(near), order, limit: 1, count: false, ..everything() };
        let filters = ["n = 1", "s > 'b'", "array_contains(tags, 'b')", "x < 0 AND meta.p = 1"].map(filtered);
        for search in orders().chain(filters).chain([nearest]) {
            hits(&reader, search)?;
        }
        reader.read(&highlighted(text("dog")))?;
        reader.read(&ShardRead::Contains { keys: keys(), since: Some(Position(5)) })?;
        reader.read(&ShardRead::Digest)?;
    }
    for ids in [3..6, 2..9] {
        let patch = Op::Patch { columns: vec!["n".into()], create: true, if_version: None };
        sample::apply(shard, &sample::write(&SAMPLE.table, patch, ids))?;
    }
    shard.compact()
}

fn latest() -> Reader {
    SAMPLE.shard.view().latest().unwrap()
}

fn keys() -> Vec<Key> {
    (0..ROWS).map(|id| Key::of_values([&Value::Int(id)]).unwrap()).collect()
}

fn params() -> Params {
    Params::from([("word".into(), "a".into()), ("ids".into(), vec![1.into(), 7.0.into()].into())])
}

fn index(number: usize) -> IndexId {
    SAMPLE.table.indexes[number].id
}

fn columns() -> impl Iterator<Item = ColumnId> {
    SAMPLE.table.columns.iter().map(|column| column.id)
}

fn text(words: &str) -> TextQuery {
    TextQuery { query: words.into(), ..TextQuery::default() }
}

fn everything() -> Search {
    Search { limit: 100, count: true, ..Search::default() }
}

fn filtered(sql: &str) -> Search {
    Search { filter: Some(FilterText { sql: sql.into(), params: params() }), ..everything() }
}

fn ranked(query: TextQuery) -> Search {
    let order = vec![SortKey { target: None, descending: true }];
    Search { ranking: Ranking::Text { query, stats: None }, order, ..everything() }
}

/// By key, by score, and by each column that has an order.
fn orders() -> impl Iterator<Item = Search> {
    let by =
        |column| vec![SortKey { target: Some(Operand::Stored(Target::at_keys(column, Vec::new()))), descending: true }];
    let sorted = columns().take(7).map(move |column| Search { order: by(column), ..everything() });
    [everything(), ranked(TextQuery { prefix: true, ..text("\"running dog\" a r") })].into_iter().chain(sorted)
}

fn highlighted(text: TextQuery) -> ShardRead {
    let highlight = Some(HighlightSpec { text, indexes: vec![index(1), index(2), index(6)] });
    ShardRead::Fetch { keys: keys(), columns: columns().collect(), highlight, max_bytes: None }
}

fn hits(reader: &Reader, search: Search) -> Result<Vec<Hit>, ReadError> {
    let ShardReply::Hits(hits) = reader.read(&ShardRead::Search(Box::new(search)))? else { unreachable!() };
    Ok(hits.hits)
}
