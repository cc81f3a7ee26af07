//! The side index that holds one text index's postings for one source, and the text that it is built from.

use std::borrow::Cow;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use lockstep_filter::Scalar;
use lockstep_filter::json::{self, Integers};
use lockstep_model::{Analyzer, Blob, Corrupt, Index, IndexKind, Target};
use lockstep_text::{IndexBuilder, TextIndex};

use crate::{AnySideIndex, DROPPED, MergeInput, ReadError, SideIndex, SideKey, SideKind, Source, View};

const _: () = assert!(DROPPED == lockstep_text::DROPPED, "a mapping is handed on as it is");

pub(crate) fn side_indexes(view: &View) -> Vec<Box<dyn AnySideIndex>> {
    let indexes = view.table().into_iter().flat_map(|table| &table.indexes);
    indexes.filter_map(Postings::of).map(|postings| Box::new(postings.into_owned()) as _).collect()
}

pub(super) struct Postings<'a> {
    pub index: Cow<'a, Index>,
    pub analyzer: Analyzer,
}

impl<'a> Postings<'a> {
    /// `None` unless it is a text index.
    pub fn of(index: &'a Index) -> Option<Self> {
        let IndexKind::Text { analyzer } = index.kind else { return None };
        Some(Self { index: Cow::Borrowed(index), analyzer })
    }

    fn into_owned(self) -> Postings<'static> {
        Postings { index: Cow::Owned(self.index.into_owned()), analyzer: self.analyzer }
    }

    /// Appends the indexed text of one cell: a string, or each string of a list. Other JSON values have none.
    pub fn texts<'b>(&self, cells: &'b dyn Array, cell: usize, out: &mut Vec<Cow<'b, str>>) {
        if cells.is_null(cell) {
            return;
        }
        if let Some(strings) = cells.as_string_opt::<i32>() {
            match &self.index.target {
                target if target.is_column() => out.push(strings.value(cell).into()),
                target => json_strings(strings.value(cell), target, out),
            }
        } else if let Some(lists) = cells.as_list_opt::<i32>()
            && let Some(strings) = lists.values().as_string_opt::<i32>()
        {
            let offsets = lists.value_offsets();
            out.extend((offsets[cell]..offsets[cell + 1]).map(|at| strings.value(at as usize).into()));
        }
    }
}

fn json_strings<'a>(document: &'a str, target: &Target, out: &mut Vec<Cow<'a, str>>) {
    let string = |scalar| if let Scalar::String(text) = scalar { Some(text) } else { None };
    let mut add = |value| match value {
        array @ Scalar::Json(..) => _ = array.for_each_element(|element| out.extend(string(element))),
        scalar => out.extend(string(scalar)),
    };
    match json::extract(document, &target.path, Integers::Exact).descend(&target.steps) {
        found @ Scalar::Found(..) => _ = found.for_each_element(add),
        value => add(value),
    }
}

impl SideIndex for Postings<'_> {
    type Open = TextIndex;

    fn key(&self) -> SideKey {
        SideKey { kind: SideKind::Text, index: self.index.id, variant: TextIndex::version(self.analyzer) }
    }

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError> {
        let (mut builder, mut texts) = (IndexBuilder::new(self.analyzer), Vec::new());
        for block in 0..source.blocks() {
            let cells = source.stored_column(block, self.index.target.column)?;
            for cell in 0..source.block_rows(block).len() {
                if let Some(cells) = cells {
                    self.texts(cells.as_ref(), cell, &mut texts);
                }
                builder.push_row(texts.drain(..));
            }
        }
        Ok(builder.finish()?)
    }

    fn merge(&self, inputs: &[MergeInput<'_, TextIndex>], output: &Source) -> Result<Vec<u8>, ReadError> {
        let inputs =
            inputs.iter().map(|input| lockstep_text::MergeInput { index: &input.index, new_rows: input.mapping });
        Ok(lockstep_text::merge(&inputs.collect::<Vec<_>>(), output.rows() as u32)?)
    }

    fn open(&self, blob: Blob) -> Result<TextIndex, Corrupt> {
        TextIndex::open(&blob)
    }
}
