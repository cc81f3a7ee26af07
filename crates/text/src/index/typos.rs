//! Finds the tokens that are a typo away from a word, passing over each stretch of the dictionary that begins too far off.

use lockstep_model::Corrupt;

use super::TextIndex;
use crate::analysis::natural::FIRST_WORD;
use crate::typos::{Candidates, Comparison, Distances, Typos};

impl TextIndex {
    /// `visible_rows` counts the rows that hold a token.
    pub fn candidates(
        &self,
        typos: &Typos,
        visible_rows: impl FnMut(&str) -> Result<u64, Corrupt>,
    ) -> Result<Candidates, Corrupt> {
        Candidates::count(self.near(typos)?, visible_rows)
    }

    /// Each token with its penalty.
    fn near(&self, typos: &Typos) -> Result<Vec<(u8, String)>, Corrupt> {
        let kind = typos.kind.as_bytes();
        let mut terms = self.dictionary.seek(if kind.is_empty() { FIRST_WORD } else { kind })?;
        let (mut distances, mut found) = (Distances::new(typos), Vec::new());
        while let Some(token) = terms.current().and_then(|(term, _)| term.strip_prefix(kind)) {
            let token = str::from_utf8(token).map_err(|_| self.dictionary.malformed())?;
            match distances.compare(token) {
                Comparison::Near(penalty) => {
                    found.push((penalty, [&typos.kind, token].concat()));
                    terms.advance()?;
                }
                Comparison::Unwanted => terms.advance()?,
                Comparison::NoneBefore(mut next) => {
                    next.splice(..0, kind.iter().copied());
                    terms.skip_to(&next)?;
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use lockstep_model::{Analyzer, Blob};
    use rand::prelude::*;
    use strsim::osa_distance;

    use super::*;
    use crate::IndexBuilder;

    fn penalty(word: &str, token: &str, edits: usize, prefix: bool) -> Option<u8> {
        let starts = token.char_indices().map(|(at, _)| &token[..at]).filter(|_| prefix);
        let whole = osa_distance(word, token);
        let least = starts.map(|start| osa_distance(word, start)).fold(whole, usize::min);
        (1..=edits).contains(&least).then(|| (2 * (least - 1) + usize::from(least < whole)) as u8)
    }

    #[test]
    fn the_walk_equals_measuring_every_token() {
        let mut found = 0;
        for seed in 0..12 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let letters = &['a', 'ж', 'b', 'z', 'c'][..2 + seed as usize % 4];
            let mut word =
                |least| String::from_iter((0..rng.random_range(least..12)).map(|_| letters.choose(rng).unwrap()));
            let tokens: BTreeSet<String> = (0..400).map(|_| word(1)).collect();
            let mut builder = IndexBuilder::new(Analyzer::Natural { language: None });
            builder.push_row(&tokens);
            let index = TextIndex::open(&Blob::in_memory(builder.finish().unwrap())).unwrap();
            for prefix in [false, true].repeat(5) {
                let word = word(5);
                let (typos, edits) = (Typos::of(&word, prefix).unwrap(), if word.chars().count() < 9 { 1 } else { 2 });
                let near = |token: &String| Some((penalty(&word, token, edits, prefix)?, token.clone()));
                let expected: Vec<_> = tokens.iter().filter_map(near).collect();
                assert_eq!(index.near(&typos).unwrap(), expected, "seed {seed}: {word}");
                assert!(tokens.iter().filter(|token| typos.accepts(token)).eq(expected.iter().map(|(_, token)| token)));
                found += expected.len();
            }
        }
        assert!(found > 100);
    }
}
