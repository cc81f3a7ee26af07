//! Snippets for the rows of a page. They come from the stored text, so they need no index.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use lockstep_model::{Error, Highlight};
use lockstep_text::Highlighter;

use super::{Postings, parse};
use crate::query::HighlightSpec;
use crate::{ReadError, Reader, RowAddress};

const QUICKLY_READ_BYTES: usize = 512;

pub(crate) struct Highlights<'a> {
    fields: Vec<(String, Postings<'a>, Rc<Highlighter>)>,
}

impl<'a> Highlights<'a> {
    pub fn new(reader: &'a Reader, spec: &HighlightSpec) -> Result<Self, Error> {
        let (table, parsed) = (reader.table(), parse(reader, &spec.text)?);
        // Columns with the same analyzer and the same parts share one.
        let mut made = Vec::<(_, Rc<Highlighter>)>::new();
        let field = |&id| {
            let postings = table.index_by_id(id).and_then(Postings::of);
            let postings = postings.ok_or_else(|| Error::invalid_argument("a highlighted column has no text index"))?;
            let own = Vec::from_iter(parsed.tree.scoring_fields().filter(|&field| parsed.indexes[field] == id));
            let kind = (postings.analyzer, Vec::from_iter(own.iter().map(|&field| parsed.tree.part_of(field))));
            let highlighter = match made.iter().find(|(other, _)| *other == kind) {
                Some((_, highlighter)) => highlighter.clone(),
                None => {
                    // A column that no part searches shows the words of them all.
                    let new = Rc::new(match own.is_empty() {
                        true => Highlighter::of_every_part(&spec.text, &table.synonyms, postings.analyzer)?,
                        false => Highlighter::new(&parsed.tree, &own, postings.analyzer),
                    });
                    made.push((kind, new.clone()));
                    new
                }
            };
            Ok((table.target_name(&postings.index.target), postings, highlighter))
        };
        Ok(Self { fields: spec.indexes.iter().map(field).collect::<Result<_, Error>>()? })
    }

    /// A snippet for each column in which the row has text. A list gives its first element with the most matches.
    pub fn of_row(&self, reader: &Reader, address: RowAddress) -> Result<BTreeMap<String, Highlight>, ReadError> {
        let source = reader.source(address);
        let (block, cell) = source.locate(address.row);
        let (mut highlights, mut texts) = (BTreeMap::new(), Vec::new());
        for (name, postings, highlighter) in &self.fields {
            if let Some(cells) = source.stored_column(block, postings.index.target.column)? {
                postings.texts(cells.as_ref(), cell, &mut texts);
            }
            if texts.iter().map(|text| text.len() + 1).sum::<usize>() > QUICKLY_READ_BYTES {
                reader.check_unhurried()?;
            }
            let snippets = texts.drain(..).map(|text| highlighter.snippet(&text));
            if let Some(best) = snippets.min_by_key(|snippet| Reverse(snippet.matches.len())) {
                let matches = best.matches.iter().map(|span| (span.start as u32, span.end as u32)).collect();
                highlights.insert(name.clone(), Highlight { text: best.text, matches });
            }
        }
        Ok(highlights)
    }
}
