//! Remembers what each field name stands for, so that a record costs one comparison for each field.

use std::collections::HashMap;

pub struct NameCache<T> {
    known: HashMap<String, T>,
    /// The previous record's fields. Most records have the same ones, in the same order.
    previous: Vec<(String, T)>,
}

impl<T> Default for NameCache<T> {
    fn default() -> Self {
        Self { known: HashMap::new(), previous: Vec::new() }
    }
}

/// Names that stand for no column are not bounded by the table, so the cache is.
const MOST_NAMES: usize = 4096;

impl<T: Copy> NameCache<T> {
    /// What `name`, the field at `position` of its record, stands for. `resolve` is asked about a new name.
    pub fn get<E>(&mut self, position: usize, name: &str, resolve: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        if let Some((_, meaning)) = self.previous.get(position).filter(|(previous, _)| previous == name) {
            return Ok(*meaning);
        }
        let meaning = self.known.get(name).copied().map_or_else(resolve, Ok)?;
        if self.known.len() < MOST_NAMES {
            self.known.insert(name.to_owned(), meaning);
        }
        self.previous.resize_with(self.previous.len().max(position + 1), || (name.to_owned(), meaning));
        self.previous[position] = (name.to_owned(), meaning);
        Ok(meaning)
    }
}
