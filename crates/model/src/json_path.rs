//! A path into JSON that may pass through arrays, such as `items[*].name`, and its text.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, limits, quoted};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PathStep {
    Key(String),
    /// Counts from 0.
    Index(usize),
    /// `[*]`
    Every,
}

/// A key with a dot, a bracket or a quote in it goes in double quotes, within which a quote is doubled. A `$`
/// at the start is the whole document, as in other dialects.
pub(crate) fn parse(text: &str) -> Result<Vec<PathStep>> {
    let rooted = text.strip_prefix("$.").or(text.strip_prefix('$').filter(|rest| rest.starts_with('[')));
    let (mut steps, mut rest) = (Vec::new(), rooted.unwrap_or(text));
    while steps.is_empty() || !rest.is_empty() {
        let next = match rest.strip_prefix('[') {
            Some(inside) => take_position(inside),
            None if steps.is_empty() => take_key(rest),
            None => rest.strip_prefix('.').and_then(take_key),
        };
        let Some((step, after)) = next.filter(|_| steps.len() < limits::JSON_DEPTH) else {
            let position = text[..text.len() - rest.len()].chars().count() + 1;
            return Err(Error::invalid_argument(format!(
                "json_path {}, position {position}: expected a path such as items[0].name or items[*].\"a key\", \
                 of at most {} steps",
                quoted(text),
                limits::JSON_DEPTH
            )));
        };
        steps.push(step);
        rest = after;
    }
    Ok(steps)
}

fn take_position(text: &str) -> Option<(PathStep, &str)> {
    let (inside, after) = text.split_once(']')?;
    Some((if inside == "*" { PathStep::Every } else { PathStep::Index(inside.parse().ok()?) }, after))
}

fn take_key(text: &str) -> Option<(PathStep, &str)> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (key, after) = text.split_at(text.find(NEEDS_QUOTES).unwrap_or(text.len()));
        return (!key.is_empty()).then(|| (PathStep::Key(key.into()), after));
    };
    let mut key = String::new();
    loop {
        let (part, after) = rest.split_once('"')?;
        key.push_str(part);
        let Some(more) = after.strip_prefix('"') else { return Some((PathStep::Key(key), after)) };
        key.push('"');
        rest = more;
    }
}

const NEEDS_QUOTES: [char; 4] = ['.', '[', ']', '"'];

/// As it follows a column's name: each key has a dot before it.
pub(crate) fn spell(steps: impl Iterator<Item = PathStep>) -> String {
    steps.fold(String::new(), |mut text, step| {
        _ = match step {
            PathStep::Key(key) if key.is_empty() || key == "$" || key.contains(NEEDS_QUOTES) => {
                write!(text, ".\"{}\"", key.replace('"', "\"\""))
            }
            PathStep::Key(key) => write!(text, ".{key}"),
            PathStep::Index(index) => write!(text, "[{index}]"),
            PathStep::Every => write!(text, "[*]"),
        };
        text
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_spelled_as_it_was_written() {
        for text in ["a", "items[*].name", "[0][*].é", r#"a."b.c"[12]."""x""".n-1."""#] {
            let spelled = spell(parse(text).unwrap().into_iter());
            assert_eq!(spelled.strip_prefix('.').unwrap_or(&spelled), text);
        }
        assert_eq!([parse("$.a[0]"), parse("$[0]")], [parse("a[0]"), parse("[0]")]);
        let key = |key: &str| PathStep::Key(key.into());
        assert_eq!(parse(r#""a.b"[1][*].c"#).unwrap(), [key("a.b"), PathStep::Index(1), PathStep::Every, key("c")]);
    }

    #[test]
    fn a_mistake_is_refused_with_its_position() {
        for (text, position) in [("", 1), (".a", 1), ("é..b", 2), ("a[", 2), ("a[-1]", 2), ("a[0]b", 5), ("\"a", 1)] {
            assert!(parse(text).unwrap_err().message.contains(&format!("position {position}:")), "{text}");
        }
        assert!(parse(&"[0]".repeat(limits::JSON_DEPTH + 1)).is_err());
    }
}
