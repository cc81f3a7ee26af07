//! The text query that a reader parsed last. A request counts, searches and highlights in separate steps, all by one tree.

use std::sync::Arc;

use lockstep_model::{Error, IndexId, TextQuery};
use lockstep_text::Tree;
use parking_lot::Mutex;

pub(crate) struct ParsedText {
    pub tree: Tree,
    /// One for each of the tree's fields.
    pub indexes: Vec<IndexId>,
}

/// Shared by the clones of one reader, which have one schema.
#[derive(Clone, Default)]
pub(crate) struct LastParsed(Arc<Mutex<Option<Parsed>>>);

type Parsed = (TextQuery, Arc<ParsedText>);

impl LastParsed {
    pub fn get_or_parse(
        &self,
        text: &TextQuery,
        parse: impl FnOnce() -> Result<ParsedText, Error>,
    ) -> Result<Arc<ParsedText>, Error> {
        if let Some((_, parsed)) = self.0.lock().as_ref().filter(|(known, _)| known == text) {
            return Ok(parsed.clone());
        }
        let parsed = Arc::new(parse()?);
        *self.0.lock() = Some((text.clone(), parsed.clone()));
        Ok(parsed)
    }
}
