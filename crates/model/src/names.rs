//! Finds many names in one list, where a search from the start for each would be quadratic in a wide table.

/// The places of names that all differ.
pub struct NameIndex<'a>(Vec<(&'a str, usize)>);

impl<'a> NameIndex<'a> {
    pub fn new(names: impl IntoIterator<Item = &'a String>) -> Self {
        let mut sorted = Vec::from_iter(names.into_iter().map(String::as_str).zip(0..));
        sorted.sort_unstable();
        Self(sorted)
    }

    pub fn place(&self, name: &str) -> Option<usize> {
        self.0.binary_search_by_key(&name, |&(name, _)| name).ok().map(|found| self.0[found].1)
    }
}
