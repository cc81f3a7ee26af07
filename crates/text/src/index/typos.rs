//! Finds the tokens that are a typo away from a word, in a trie that is made from the dictionary and then cached.
//!
//! A word with two typos leads to thousands of places in the dictionary, and the trie reaches each in one step. While a
//! word is being typed, its walk goes only where that of an earlier keystroke found something.

use std::ops::Range;

use lockstep_model::Corrupt;

use super::TextIndex;
use crate::analysis::natural::FIRST_WORD;
use crate::typos::{Candidates, Distances, LONGEST_TOKEN, Typos, letter_bit};

const TRIE: &str = "token trie";
const WALK: &str = "typo walk";
/// The last keystroke may still be under way, or have gone to another replica, or a search box may not have sent it.
const EARLIER_KEYSTROKES: usize = 3;

impl TextIndex {
    /// Whether [`TextIndex::candidates`] need not read the whole dictionary first.
    pub fn is_ready_for(&self, typos: &Typos) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.get(TRIE, typos.kind.as_bytes()).is_some())
    }

    /// `visible_rows` counts the rows that hold a token, given how many stored rows do.
    pub fn candidates(
        &self,
        typos: &Typos,
        mut visible_rows: impl FnMut(&str, u64) -> Result<u64, Corrupt>,
    ) -> Result<Candidates, Corrupt> {
        let mut candidates = Candidates::default();
        self.for_each_near(typos, |penalty, token, stored| {
            Ok(candidates.push(penalty, token, visible_rows(token, stored)?))
        })?;
        Ok(candidates)
    }

    /// Calls `visit` with each token's penalty, the token and its stored rows, in that order, while it returns true.
    fn for_each_near(
        &self,
        typos: &Typos,
        mut visit: impl FnMut(u8, &str, u64) -> Result<bool, Corrupt>,
    ) -> Result<(), Corrupt> {
        let trie = self.cached(TRIE, typos.kind.as_bytes(), || self.trie(&typos.kind), Trie::bytes)?;
        let name = |prefix: bool, word: &[char]| {
            String::from_iter(
                [char::from(typos.edits), char::from(u8::from(prefix))]
                    .into_iter()
                    .chain(typos.kind.chars())
                    .chain(word.iter().copied()),
            )
        };
        let walk = || {
            let walked_to = |end| {
                self.cache.as_ref()?.get(WALK, name(true, &typos.word[..end]).as_bytes())?.downcast::<Walked>().ok()
            };
            let lengths = typos.least_letters()..=typos.word.len() - usize::from(typos.prefix);
            let earlier = lengths.rev().take(EARLIER_KEYSTROKES).find_map(walked_to);
            Ok(trie.near(typos, earlier.as_ref().map(|earlier| &earlier.roots[..])))
        };
        let walked = self.cached(WALK, name(typos.prefix, &typos.word).as_bytes(), walk, Walked::bytes)?;
        let mut spelled = String::new();
        for &Near { penalty, ref token, node, with_longer } in &walked.near {
            spelled.clone_from(token);
            if !trie.for_each_token(node, with_longer, &mut spelled, &mut |token, rows| visit(penalty, token, rows))? {
                break;
            }
        }
        Ok(())
    }

    /// Of the tokens that begin with `kind`, less that mark.
    fn trie(&self, kind: &str) -> Result<Trie, Corrupt> {
        let kind = kind.as_bytes();
        let mut terms = self.dictionary.seek(if kind.is_empty() { FIRST_WORD } else { kind })?;
        // A node's `children` count from the start of the next level until the levels are joined.
        let mut levels = vec![Vec::new(); LONGEST_TOKEN + 2];
        levels[0].push(Node::default());
        let mut previous = Vec::new();
        while let Some((token, entry)) =
            terms.current().and_then(|(term, entry)| Some((term.strip_prefix(kind)?, entry)))
        {
            let token = str::from_utf8(token).map_err(|_| self.dictionary.malformed())?;
            if token.chars().nth(LONGEST_TOKEN).is_none() {
                previous.truncate(token.chars().zip(&previous).take_while(|(own, other)| own == *other).count());
                for label in token.chars().skip(previous.len()) {
                    levels[previous.len()].last_mut().into_iter().for_each(|parent| parent.labels |= letter_bit(label));
                    previous.push(label);
                    let children = levels[previous.len() + 1].len() as u32;
                    levels[previous.len()].push(Node { label, children, ..Node::default() });
                }
                levels[previous.len()].last_mut().into_iter().for_each(|node| node.rows = entry.rows);
            }
            terms.advance()?;
        }
        let mut nodes = Vec::with_capacity(levels.iter().map(Vec::len).sum::<usize>() + 1);
        for level in levels {
            let next_level = (nodes.len() + level.len()) as u32;
            nodes.extend(level.into_iter().map(|node| Node { children: next_level + node.children, ..node }));
        }
        nodes.push(Node { children: nodes.len() as u32, ..Node::default() });
        Ok(Trie(nodes))
    }
}

/// The root, then each level in the order of the tokens, then a node that only marks the end.
struct Trie(Vec<Node>);

#[derive(Clone, Copy, Default)]
struct Node {
    label: char,
    /// The first of them. They end where those of the next node begin.
    children: u32,
    /// Has the [`letter_bit`] of each child's label. Most children lead nowhere, and this spares fetching them from memory.
    labels: u32,
    /// Those that hold the token which ends here; zero if none does.
    rows: u32,
}

impl Trie {
    fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    /// Looks only below `roots`, if they are given.
    fn near(&self, typos: &Typos, roots: Option<&[(String, usize)]>) -> Walked {
        let mut ascii_places = [0; 128];
        typos.word.iter().filter(|c| c.is_ascii()).for_each(|&c| ascii_places[c as usize] = typos.places_of(c));
        let mut walk = Walk { trie: self, typos, ascii_places, path: String::new(), found: Walked::default() };
        if roots.is_none() {
            walk.descend(0, Distances::START);
        }
        for (path, node) in roots.into_iter().flatten() {
            walk.path.clone_from(path);
            walk.path.pop();
            let distances = walk
                .path
                .chars()
                .fold(Distances::START, |distances, label| distances.after(typos, walk.places_of(label)));
            walk.enter(*node, distances);
        }
        walk.found.near.sort_by_key(|near| near.penalty);
        walk.found
    }

    fn children(&self, node: usize) -> Range<usize> {
        self.0[node].children as usize..self.0[node + 1].children as usize
    }

    /// Visits the token that ends at `node`, and perhaps those that go on from it. False once `visit` has had enough.
    fn for_each_token(
        &self,
        node: usize,
        with_longer: bool,
        token: &mut String,
        visit: &mut impl FnMut(&str, u64) -> Result<bool, Corrupt>,
    ) -> Result<bool, Corrupt> {
        if self.0[node].rows > 0 && !visit(token, self.0[node].rows.into())? {
            return Ok(false);
        }
        for child in self.children(node).take_while(|_| with_longer) {
            token.push(self.0[child].label);
            if !self.for_each_token(child, true, token, visit)? {
                return Ok(false);
            }
            token.pop();
        }
        Ok(true)
    }
}

struct Walk<'a> {
    trie: &'a Trie,
    typos: &'a Typos,
    ascii_places: [u64; 128],
    path: String,
    found: Walked,
}

#[derive(Default)]
struct Walked {
    /// By penalty, then by token.
    near: Vec<Near>,
    /// For an unfinished word, the shortest paths that are near it, each with its node, in order. Whatever is near the
    /// word once it is longer, or finished, begins with one of them.
    roots: Vec<(String, usize)>,
}

impl Walked {
    fn bytes(&self) -> usize {
        let near = self.near.iter().map(|near| size_of_val(near) + near.token.capacity());
        near.chain(self.roots.iter().map(|root| size_of_val(root) + root.0.capacity())).sum()
    }
}

struct Near {
    penalty: u8,
    token: String,
    node: usize,
    /// Every token that begins so has this penalty. They may be thousands, so they are listed only on demand.
    with_longer: bool,
}

impl Walk<'_> {
    /// The [`letter_bit`] of each character that the word has at `places`.
    fn labels_at(&self, mut places: u64) -> u32 {
        let mut labels = 0;
        while places != 0 {
            let at = (places.trailing_zeros() as usize).wrapping_sub(1);
            labels |= self.typos.word.get(at).map_or(0, |&label| letter_bit(label));
            places &= places - 1;
        }
        labels
    }

    #[inline]
    fn places_of(&self, label: char) -> u64 {
        self.ascii_places.get(label as usize).copied().unwrap_or_else(|| self.typos.places_of(label))
    }

    fn descend(&mut self, parent: usize, distances: Distances) {
        let needed = distances.needed_places(self.typos);
        for node in self.trie.children(parent) {
            if needed.is_none_or(|needed| needed & self.places_of(self.trie.0[node].label) != 0) {
                self.enter(node, distances);
            }
        }
    }

    /// `distances` are those of its parent, which `path` spells.
    #[inline(always)]
    fn enter(&mut self, node: usize, distances: Distances) {
        let (Node { label, labels, rows, .. }, typos) = (self.trie.0[node], self.typos);
        let next = distances.after(typos, self.places_of(label));
        if next.begins_nearly(typos) && !distances.begins_nearly(typos) {
            self.found.roots.push((format!("{}{label}", self.path), node));
        }
        if !next.may_lead_to_a_typo(typos) {
            return;
        }
        self.path.push(label);
        let with_longer = next.is_settled(typos);
        if (with_longer || rows > 0)
            && let Some(penalty) = next.penalty(typos)
        {
            self.found.near.push(Near { penalty, token: [&typos.kind[..], &self.path].concat(), node, with_longer });
        }
        if !with_longer && next.needed_places(typos).is_none_or(|needed| labels & self.labels_at(needed) != 0) {
            self.descend(node, next);
        }
        self.path.pop();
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
                let (mut expected, mut walked) = (Vec::from_iter(tokens.iter().filter_map(near)), Vec::new());
                assert!(tokens.iter().filter(|token| typos.accepts(token)).eq(expected.iter().map(|(_, token)| token)));
                let note = |penalty, token: &str, rows| {
                    walked.push((penalty, token.to_owned()));
                    Ok(rows == 1)
                };
                index.for_each_near(&typos, note).unwrap();
                expected.sort();
                assert_eq!(walked, expected, "seed {seed}: {word}");
                found += expected.len();
            }
        }
        assert!(found > 100);
    }

    #[test]
    fn a_walk_below_the_roots_of_the_keystroke_before_equals_a_whole_one() {
        let mut found = 0;
        for seed in 0..12 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let letters = &['a', 'ж', 'b', 'z'][..2 + seed as usize % 3];
            let mut word =
                |least| String::from_iter((0..rng.random_range(least..15)).map(|_| letters.choose(rng).unwrap()));
            let mut builder = IndexBuilder::new(Analyzer::Natural { language: None });
            builder.push_row((0..2000).map(|_| word(1)));
            let trie = TextIndex::open(&Blob::in_memory(builder.finish().unwrap())).unwrap().trie("").unwrap();
            let listed = |walked: &Walked| {
                Vec::from_iter(walked.near.iter().map(|it| (it.penalty, it.token.clone(), it.with_longer)))
            };
            for typed in (0..10).map(|_| Vec::from_iter(word(12).chars())) {
                for end in (5..typed.len()).filter(|&end| end != 8) {
                    let typos = |end, prefix| Typos::of(&String::from_iter(&typed[..end]), prefix).unwrap();
                    let roots = trie.near(&typos(end, true), None).roots;
                    let later = typed.len().min(end + 3).min(if end < 8 { 8 } else { usize::MAX });
                    for next in [typos(end + 1, true), typos(end, false), typos(later, true), typos(later, false)] {
                        let (whole, below) = (trie.near(&next, None), trie.near(&next, Some(&roots)));
                        assert_eq!(
                            (listed(&below), &below.roots),
                            (listed(&whole), &whole.roots),
                            "seed {seed}: {next:?}"
                        );
                        found += whole.near.len();
                    }
                }
            }
        }
        assert!(found > 1000);
    }

    #[test]
    fn the_longest_word_and_the_longest_token_have_typos() {
        let word = "ab".repeat(31) + "c";
        let tokens = ["ab".repeat(31) + "d", format!("x{word:z<127}"), format!("y{word:z<128}")];
        let mut builder = IndexBuilder::new(Analyzer::Keyword);
        builder.push_row(&tokens);
        let index = TextIndex::open(&Blob::in_memory(builder.finish().unwrap())).unwrap();
        let typos = Typos::of(&word, true).unwrap();
        let candidates = index.candidates(&typos, |_, stored| Ok(stored)).unwrap();
        assert!(candidates.chosen().iter().map(|candidate| &candidate.token).eq(&tokens[..2]));
        assert_eq!(tokens.map(|token| typos.accepts(&token)), [true, true, false]);
        assert_eq!(Typos::of(&(word + "c"), true), None);
    }
}
