//! Flags that list columns or expressions, with commas between them.

use lockstep_model::{FacetQuery, OrderBy};

/// The items of each use of a flag. A comma inside the parentheses or quotes of an expression does not end one.
pub fn items(lists: &[String]) -> impl Iterator<Item = &str> {
    lists.iter().flat_map(|list| {
        let (mut depth, mut quoted, mut ends) = (0, false, Vec::new());
        for (at, next) in list.char_indices() {
            match next {
                '\'' => quoted = !quoted,
                '(' | '[' if !quoted => depth += 1,
                ')' | ']' if !quoted => depth -= 1,
                ',' if !quoted && depth == 0 => ends.push(at),
                _ => {}
            }
        }
        // What does not close is no expression, but names such as `owner's name`.
        let is_closed = depth == 0 && !quoted;
        let mut commas =
            list.match_indices(',').map(|(at, _)| !is_closed || ends.contains(&at)).collect::<Vec<_>>().into_iter();
        list.split(move |next| next == ',' && commas.next() == Some(true))
    })
}

/// `COL`, `COL:desc` or `COL desc`.
pub fn order(lists: &[String]) -> Vec<OrderBy> {
    let parse = |text: &str| match text.trim().rsplit_once([':', ' ']).map(|(column, way)| (column, way.to_lowercase()))
    {
        Some((column, way)) if way == "asc" || way == "desc" => {
            OrderBy { column: column.into(), descending: way == "desc" }
        }
        _ => OrderBy { column: text.trim().into(), descending: false },
    };
    items(lists).map(parse).collect()
}

/// `COL` or `COL:N`.
pub fn with_count(text: &str) -> (String, Option<u64>) {
    let counted = text.rsplit_once(':').and_then(|(column, count)| Some((column, Some(count.parse().ok()?))));
    let (column, count) = counted.unwrap_or((text, None));
    (column.to_owned(), count)
}

pub fn facets(lists: &[String]) -> Vec<FacetQuery> {
    items(lists).map(with_count).map(|(column, limit)| FacetQuery { column, limit, ..FacetQuery::default() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_comma_between_items_splits() {
        let lists = ["a,coalesce(b, ')'):desc,c || ','", "owner's name,d"].map(String::from);
        assert_eq!(Vec::from_iter(items(&lists)), ["a", "coalesce(b, ')'):desc", "c || ','", "owner's name", "d"]);
    }
}
