//! A table's groups of equivalent words and phrases, which searches look up and no index holds.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, limits, quoted};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Synonyms {
    groups: Arc<Vec<Vec<String>>>,
    /// How often they have changed. A search's cursor is good for one revision.
    revision: u64,
    /// The groups that have each key. Made on first use, since analysing every phrase costs far more than a search.
    #[serde(skip)]
    by_key: Arc<OnceLock<BTreeMap<String, Vec<usize>>>>,
}

impl PartialEq for Synonyms {
    fn eq(&self, other: &Self) -> bool {
        (self.revision, &self.groups) == (other.revision, &other.groups)
    }
}

impl Synonyms {
    pub fn groups(&self) -> &[Vec<String>] {
        &self.groups
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The phrases of each group in which one has this key or, if it `is_open`, a key that begins so. `key_of` must
    /// always be the same function.
    pub fn equivalents<'a>(
        &'a self,
        key: &str,
        is_open: bool,
        key_of: fn(&str) -> String,
    ) -> impl Iterator<Item = &'a str> {
        let by_key = self.by_key.get_or_init(|| {
            let mut by_key = BTreeMap::<_, Vec<_>>::new();
            for (number, group) in self.groups.iter().enumerate() {
                group.iter().for_each(|phrase| by_key.entry(key_of(phrase)).or_default().push(number));
            }
            by_key.values_mut().for_each(Vec::dedup);
            by_key
        });
        let from_key = by_key.range::<str, _>((Bound::Included(key), Bound::Unbounded));
        let found = from_key.take_while(move |(own, _)| if is_open { own.starts_with(key) } else { *own == key });
        found.flat_map(|(_, groups)| groups).flat_map(|&group| &self.groups[group]).map(String::as_str)
    }

    pub(crate) fn were_never_set(&self) -> bool {
        self.revision == 0
    }

    /// Setting them to what they are changes nothing.
    pub fn replace(&mut self, groups: &[Vec<String>]) -> Result<()> {
        check_synonyms(groups)?;
        if groups != self.groups() {
            *self = Self { groups: Arc::new(groups.to_vec()), revision: self.revision + 1, by_key: Arc::default() };
        }
        Ok(())
    }
}

pub fn check_synonyms(groups: &[Vec<String>]) -> Result<()> {
    let refuse = |message: String| Err(Error::invalid_argument(message));
    let (most, bytes, words) = (limits::SYNONYM_GROUP, limits::SYNONYM_BYTES, limits::SYNONYM_WORDS);
    let total: usize = groups.iter().flatten().map(String::len).sum();
    if total > limits::TABLE_SYNONYM_BYTES {
        return refuse(format!("synonyms come to {total} bytes, and the most is {}", limits::TABLE_SYNONYM_BYTES));
    }
    for (number, group) in groups.iter().enumerate() {
        if !(2..=most).contains(&group.len()) {
            return refuse(format!("synonyms[{number}]: a group has 2 to {most} equivalents, not {}", group.len()));
        }
        let is_bad =
            |phrase: &&String| phrase.len() > bytes || !(1..=words).contains(&phrase.split_whitespace().count());
        if let Some(phrase) = group.iter().find(is_bad) {
            let phrase = quoted(phrase);
            return refuse(format!(
                "synonyms[{number}]: {phrase} must be 1 to {words} words, in at most {bytes} bytes"
            ));
        }
    }
    Ok(())
}
