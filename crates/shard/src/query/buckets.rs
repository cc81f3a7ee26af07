//! Sorts rows into buckets by several values each, for an aggregate's groups.

use foldhash::HashMap;
use lockstep_filter::Scalar;
use lockstep_model::Result;

use super::field;

pub struct Buckets<T> {
    /// From the identity of a bucket's values to its place.
    numbers: HashMap<Vec<u8>, usize>,
    buckets: Vec<T>,
    identity: Vec<u8>,
}

impl<T> Default for Buckets<T> {
    fn default() -> Self {
        Self { numbers: HashMap::default(), buckets: Vec::new(), identity: Vec::new() }
    }
}

impl<T> Buckets<T> {
    /// The bucket of these values, which must each be in their one form. Values that were seen before are not copied.
    /// `open` makes a new bucket, or refuses to; it is told how many there will then be.
    #[inline]
    pub fn of<'v>(
        &mut self,
        values: impl IntoIterator<Item = &'v Scalar<'v>>,
        open: impl FnOnce(usize) -> Result<T>,
    ) -> Result<&mut T> {
        self.identity.clear();
        values.into_iter().for_each(|value| field::push_identity(value, &mut self.identity));
        let number = match self.numbers.get(&self.identity) {
            Some(&number) => number,
            None => {
                self.buckets.push(open(self.buckets.len() + 1)?);
                self.numbers.insert(self.identity.clone(), self.buckets.len() - 1);
                self.buckets.len() - 1
            }
        };
        Ok(&mut self.buckets[number])
    }

    /// As a share that merges with those of other shards.
    pub fn finish<Share: FromIterator<T>>(self) -> Share {
        self.buckets.into_iter().collect()
    }
}
