//! Answers a question by looking at every row, from the formulas in `docs/querying.md`. It shares no code with
//! the server.

use std::collections::BTreeMap;

use lockstep_client::Value;

use super::document::Document;
use super::question::{Filter, Matching, Text};

/// A matching row, and the number that it is ranked by.
pub type Ranked<'a> = (&'a Document, f64);

fn passing(rows: &[Document], filter: Filter) -> impl Iterator<Item = &Document> {
    rows.iter().filter(move |row| match filter {
        Filter::None => true,
        Filter::CheaperThan(price) => row.price < price,
        Filter::Tagged(tag) => row.tag.as_deref() == Some(tag),
    })
}

fn by_ascending<'a>(rows: impl Iterator<Item = Ranked<'a>>, rank: fn(f64) -> f64) -> Vec<Ranked<'a>> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|a, b| rank(a.1).total_cmp(&rank(b.1)).then(a.0.id.cmp(&b.0.id)));
    rows
}

pub fn best_matches<'a>(rows: &'a [Document], filter: Filter, text: &Text) -> Vec<Ranked<'a>> {
    let tokens = |row: &'a Document| -> Vec<&str> {
        let cell = if text.column == "title" { &row.title } else { &row.body };
        cell.iter().flat_map(|cell| cell.split_whitespace()).collect()
    };
    let (count, all) = (rows.len() as f64, rows.iter().map(tokens).collect::<Vec<_>>());
    let mean_length = all.iter().map(Vec::len).sum::<usize>() as f64 / count;
    let rarity = |word: &&str| {
        let holders = all.iter().filter(|tokens| tokens.contains(word)).count() as f64;
        (1.0 + (count - holders + 0.5) / (holders + 0.5)).ln()
    };
    let rarities: Vec<f64> = text.words.iter().map(rarity).collect();
    let score = |row| {
        let tokens = tokens(row);
        let matches = match text.matching {
            Matching::Any => text.words.iter().any(|word| tokens.contains(word)),
            Matching::All => text.words.iter().all(|word| tokens.contains(word)),
            Matching::Phrase => tokens.windows(text.words.len()).any(|window| window == text.words),
        };
        let part = |(word, rarity): (&&str, &f64)| {
            let frequency = tokens.iter().filter(|&token| token == word).count() as f64;
            rarity * 2.2 * frequency / (frequency + 1.2 * (0.25 + 0.75 * tokens.len() as f64 / mean_length))
        };
        matches.then(|| (row, text.words.iter().zip(&rarities).map(part).sum()))
    };
    by_ascending(passing(rows, filter).filter_map(score), |score| -score)
}

pub fn nearest<'a>(rows: &'a [Document], filter: Filter, near: &[f32]) -> Vec<Ranked<'a>> {
    let distance = |row: &Document| row.embedding.iter().zip(near).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt();
    by_ascending(passing(rows, filter).map(|row| (row, distance(row).into())), |distance| distance)
}

pub fn dearest(rows: &[Document], filter: Filter) -> Vec<Ranked<'_>> {
    by_ascending(passing(rows, filter).map(|row| (row, row.price)), |price| -price)
}

pub fn best_of_each_tag(rows: &[Document], filter: Filter, most: u64) -> Vec<Ranked<'_>> {
    let score = |row: &Document| if row.id % 2 == 0 { row.price * 2.0 } else { (row.price - 25.0).abs() };
    let mut ranking = by_ascending(passing(rows, filter).map(|row| (row, score(row))), |score| -score);
    let mut seen = BTreeMap::new();
    ranking.retain(|(row, _)| *seen.entry(&row.tag).and_modify(|count| *count += 1).or_insert(1) <= most);
    ranking
}

pub fn totals(rows: &[Document], filter: Filter) -> Vec<Vec<Value>> {
    let mut groups = BTreeMap::<_, Vec<f64>>::new();
    for row in passing(rows, filter) {
        groups.entry((row.tag.is_none(), row.tag.clone())).or_default().push(row.price);
    }
    let group = |((_, tag), prices): ((bool, Option<String>), Vec<f64>)| {
        let fold = |start, step: fn(f64, f64) -> f64| Value::Float(prices.iter().copied().fold(start, step));
        let (tag, count) = (tag.map_or(Value::Null, Value::String), Value::Int(prices.len() as i64));
        vec![tag, count, fold(0.0, |a, b| a + b), fold(f64::MAX, f64::min), fold(f64::MIN, f64::max)]
    };
    groups.into_iter().map(group).collect()
}
