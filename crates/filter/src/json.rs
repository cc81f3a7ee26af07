//! Finds the value at a path in JSON text, without building a tree.
//!
//! Stored JSON is valid, so values are skipped by their brackets and quotes alone. Of duplicate keys the
//! last wins. Invariant: nothing recurses, and text that is not JSON gives some answer, never a panic.

use std::borrow::Cow;

use lockstep_model::FeatureLevel;
pub(crate) use lockstep_model::PathStep as Step;
use memchr::{memchr, memchr2};

use crate::Scalar;

/// What becomes of an integer that 64 bits cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integers {
    Exact,
    /// To the nearest float, as the first release has it. A log entry of that level must always apply as it did.
    Rounded,
}

impl Integers {
    pub fn at(level: FeatureLevel) -> Self {
        if level < FeatureLevel::SECOND { Self::Rounded } else { Self::Exact }
    }
}

/// The value at `path`, a list of object keys. A missing path and JSON `null` are [`Scalar::Null`]; an array
/// or an object is [`Scalar::Json`]. A number is an integer if it is written as one.
pub fn extract<'a>(document: &'a str, path: &[String], integers: Integers) -> Scalar<'a> {
    find(document, path).map_or(Scalar::Null, |value| scalar(value, integers))
}

/// What `steps` lead to from `value`. From a `[*]` on it is a list, which leaves out what is missing or `null`.
pub(crate) fn descend<'a>(value: &'a str, steps: &[Step], integers: Integers) -> Scalar<'a> {
    let (single, spread) = steps.split_at(steps.iter().position(|step| *step == Step::Every).unwrap_or(steps.len()));
    let take = |value: &'a str, step: &Step| match step {
        Step::Key(key) => member(value, key),
        Step::Index(index) => element_texts(value)?.nth(*index),
        Step::Every => None,
    };
    match single.iter().try_fold(value, take) {
        Some(value) if spread.is_empty() => scalar(value, integers),
        Some(array) if array.starts_with('[') => {
            let mut found = spread.iter().fold(vec![array], |found, step| match step {
                Step::Every => found.into_iter().filter_map(element_texts).flatten().collect(),
                _ => found.into_iter().filter_map(|value| take(value, step)).collect(),
            });
            found.retain(|&value| value != "null");
            Scalar::Found(found.into(), integers)
        }
        _ => Scalar::Null,
    }
}

/// The text of the value at `path`.
pub fn find<'a>(document: &'a str, path: &[String]) -> Option<&'a str> {
    path.iter().try_fold(document.trim_ascii(), |object, key| member(object, key))
}

/// The elements of `value` if it is an array.
pub fn elements(value: &str, integers: Integers) -> Option<impl Iterator<Item = Scalar<'_>>> {
    Some(element_texts(value)?.map(move |element| scalar(element, integers)))
}

fn element_texts(value: &str) -> Option<impl Iterator<Item = &str>> {
    let mut rest = value.strip_prefix('[')?.trim_ascii_start();
    Some(std::iter::from_fn(move || {
        let (element, after) = split_value(rest)?;
        rest = after.strip_prefix(',').map_or("", str::trim_ascii_start);
        Some(element)
    }))
}

fn member<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    let mut rest = object.strip_prefix('{')?.trim_ascii_start();
    let mut found = None;
    while let Some((name, after)) = split_value(rest) {
        let (value, after) = split_value(after.strip_prefix(':')?.trim_ascii_start())?;
        if is_key(name, key) {
            found = Some(value);
        }
        rest = after.strip_prefix(',').map_or("", str::trim_ascii_start);
    }
    found
}

fn is_key(literal: &str, key: &str) -> bool {
    // An escape is always longer than what it stands for.
    literal.len() >= key.len() + 2 && unquote(literal) == key
}

/// The value that `text` starts with, and what follows it, less leading whitespace.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let bytes = text.as_bytes();
    let end = match bytes.first()? {
        b'"' => string_end(bytes, 0)?,
        b'{' | b'[' => container_end(bytes)?,
        b'}' | b']' => return None,
        _ => bytes.iter().position(|&byte| matches!(byte, b',' | b'}' | b']' | ..=b' ')).unwrap_or(bytes.len()),
    };
    let (value, rest) = text.split_at_checked(end)?;
    Some((value, rest.trim_ascii_start()))
}

/// The position after the string that opens at `start`.
fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        at += memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

fn container_end(bytes: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (1, 1_usize);
    while depth > 0 {
        match bytes.get(at)? {
            b'"' => at = string_end(bytes, at)? - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    Some(at)
}

pub(crate) fn scalar(value: &str, integers: Integers) -> Scalar<'_> {
    match value.as_bytes().first() {
        None | Some(b'n') => Scalar::Null,
        Some(b't') => Scalar::Bool(true),
        Some(b'f') => Scalar::Bool(false),
        Some(b'"') => Scalar::String(unquote(value)),
        Some(b'{' | b'[') => Scalar::Json(value, integers),
        Some(_) => match value.parse() {
            Ok(number) => Scalar::Int(number),
            Err(_) if integers == Integers::Exact && !value.contains(['.', 'e', 'E']) => Scalar::BigInt(value.into()),
            Err(_) => Scalar::parse_float(value).unwrap_or(Scalar::Json(value, integers)),
        },
    }
}

/// A string with half of a surrogate pair has no UTF-8 form, and stands for its text as written.
fn unquote(literal: &str) -> Cow<'_, str> {
    let inner = literal.get(1..literal.len().saturating_sub(1)).unwrap_or_default();
    match memchr(b'\\', inner.as_bytes()) {
        None => Cow::Borrowed(inner),
        Some(_) => serde_json::from_str(literal).map_or(Cow::Borrowed(inner), Cow::Owned),
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::Value;
    use rand::prelude::*;

    use super::*;

    fn document(rng: &mut StdRng, depth: u32) -> String {
        const KEYS: [&str; 6] = [r#""a""#, r#""b""#, r#""\u0061""#, r#""a\"""#, r#""é""#, r#""""#];
        const LEAVES: [&str; 10] =
            ["null", "true", "false", "-12", "1.5e3", "9007199254740993", r#""}]\\""#, r#""\n\"é""#, "[]", "{ }"];
        let space = *["", "", " ", "\r\n\t"].choose(rng).unwrap();
        let count = rng.random_range(1..5);
        let text = match rng.random_range(0..if depth == 0 { 1 } else { 5 }) {
            0 => LEAVES.choose(rng).unwrap().to_string(),
            1 => format!("[{}]", (0..count).map(|_| document(rng, depth - 1)).collect::<Vec<_>>().join(",")),
            _ => {
                let member = |_| format!("{space}{}{space}:{}", KEYS.choose(rng).unwrap(), document(rng, depth - 1));
                format!("{{{}}}", (0..count).map(member).collect::<Vec<_>>().join(","))
            }
        };
        format!("{space}{text}{space}")
    }

    fn assert_same(found: Scalar<'_>, expected: &serde_json::Value, text: &str) {
        let parsed: serde_json::Value = match found.into_value() {
            Value::Null => serde_json::Value::Null,
            Value::Bool(flag) => flag.into(),
            Value::Int(number) => number.into(),
            Value::Float(number) => number.into(),
            Value::String(string) => string.into(),
            Value::Json(json) => serde_json::from_str(&json).unwrap(),
            other => panic!("{other:?} is not JSON"),
        };
        assert_eq!(&parsed, expected, "{text}");
    }

    #[test]
    fn extraction_equals_parsing_the_whole_document() {
        for seed in 0..3000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let text = document(rng, 3);
            let path: Vec<String> =
                (0..rng.random_range(0..3)).map(|_| ["a", "b", "a\"", "é"].choose(rng).unwrap().to_string()).collect();
            let tree: serde_json::Value = serde_json::from_str(&text).unwrap();
            let expected = path.iter().fold(&tree, |value, key| &value[key]);
            assert_same(extract(&text, &path, Integers::Exact), expected, &text);
            if let Some(array) = expected.as_array() {
                let found: Vec<_> = elements(find(&text, &path).unwrap(), Integers::Exact).unwrap().collect();
                assert_eq!(found.len(), array.len(), "{text}");
                found.into_iter().zip(array).for_each(|(found, expected)| assert_same(found, expected, &text));
            }
        }
    }

    /// Every value that `steps` lead to in a parsed document.
    fn walk<'a>(value: &'a serde_json::Value, steps: &[Step]) -> Vec<&'a serde_json::Value> {
        match steps {
            [] => Vec::from_iter(Some(value).filter(|value| !value.is_null())),
            [Step::Key(key), rest @ ..] => walk(&value[key], rest),
            [Step::Index(index), rest @ ..] => walk(&value[index], rest),
            [Step::Every, rest @ ..] => {
                value.as_array().into_iter().flatten().flat_map(|one| walk(one, rest)).collect()
            }
        }
    }

    #[test]
    fn descending_equals_walking_the_parsed_document() {
        let choices = [Step::Key("a".into()), Step::Index(0), Step::Index(1), Step::Every, Step::Every];
        let mut found_in_lists = 0;
        for seed in 0..6000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let text = format!("[{},{}]", document(rng, 3), document(rng, 3));
            let steps: Vec<Step> = (0..rng.random_range(1..4)).map(|_| choices.choose(rng).unwrap().clone()).collect();
            let found = match descend(&text, &steps, Integers::Exact) {
                Scalar::Null => Vec::new(),
                list @ Scalar::Found(..) => list.elements().unwrap(),
                single => vec![single],
            };
            let tree: serde_json::Value = serde_json::from_str(&text).unwrap();
            let expected = walk(&tree, &steps);
            assert_eq!(found.len(), expected.len(), "{text} {steps:?}");
            found_in_lists += usize::from(found.len() > 1);
            found.into_iter().zip(expected).for_each(|(found, expected)| assert_same(found, expected, &text));
        }
        assert!(found_in_lists > 500, "{found_in_lists}");
    }

    #[test]
    fn a_document_that_is_cut_short_yields_at_most_a_part_of_itself() {
        for seed in 0..200 {
            let text = document(&mut StdRng::seed_from_u64(seed), 3);
            for cut in (0..text.len()).filter_map(|end| text.get(..end)) {
                assert!(find(cut, &["a".into()]).is_none_or(|value| cut.contains(value)));
                assert!(
                    elements(cut.trim_ascii(), Integers::Exact).is_none_or(|elements| elements.count() <= cut.len())
                );
            }
        }
    }
}
