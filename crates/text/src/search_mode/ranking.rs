//! Scores the rows of one source, a word at a time. A row's score is:
//!
//! 1. for each word, the BM25 of its best form in its best field, and a little of that in each other field;
//! 2. for each field that holds every word and nothing else, its words' scores once more;
//! 3. for each two neighbours in the query, a bonus that falls with their distance in the row;
//! 4. all of that scaled from a half to the whole, by the share of the query's idf that the row holds;
//! 5. and, if a field equals the query, a bonus above any such score.
//!
//! The third needs positions, which are costly to read. A top-k reads them only in the rows that could win by it.
//!
//! Invariant: each row's sums are taken in the order of the words and then of the fields, whatever its source holds.
//! A bound is summed as the score is, and rounding keeps order, so it needs no margin.

use lockstep_model::{Corrupt, RowMask};

use super::finder::Finder;
use super::nearness::Neighbours;
use super::weights::WeighedWord;
use super::{Presence, SHARES, Weights};
use crate::analysis::{is_keyword, is_natural};
use crate::search::best_of;
use crate::{Hit, TextIndex, TopK};

pub(super) const OTHER_FIELDS: f32 = 0.2;

/// A search bound to one source.
pub(crate) struct Ranking<'a> {
    weights: &'a Weights<'a>,
    finder: Finder<'a>,
}

/// What the best form of a word gives in one field of a row, or the sum of that over words.
#[derive(Clone, Copy, Default)]
struct Found {
    score: f32,
    shares: u32,
}

/// The sums of one row.
#[derive(Clone, Copy, Default)]
struct Sums {
    score: f32,
    idf: f32,
    nearness: f32,
    /// These are zero between uses: the word and field being read, the greatest of the parts that are being
    /// compared, and the sum of the others.
    found: Found,
    best: f32,
    others: f32,
}

/// The sums of the rows that hold some word, so that the rest cost next to nothing.
struct SumsByRow {
    /// Zero for a row that has none yet.
    numbers: Vec<u32>,
    sums: Vec<Sums>,
}

impl SumsByRow {
    fn new(rows: usize) -> Self {
        Self { numbers: vec![0; rows], sums: vec![Sums::default()] }
    }

    #[inline]
    fn of(&mut self, row: u32) -> &mut Sums {
        let number = &mut self.numbers[row as usize];
        if *number == 0 {
            *number = self.sums.len() as u32;
            self.sums.push(Sums::default());
        }
        &mut self.sums[*number as usize]
    }
}

/// All but the nearness of the matches.
struct Draft<'a> {
    matches: RowMask,
    sums: SumsByRow,
    neighbours: Vec<Neighbours<'a>>,
    equal: RowMask,
    equal_bonus: f32,
    /// Of the whole query.
    idf: f32,
}

impl Draft<'_> {
    /// By the nearness that has been added so far.
    fn hits<'a>(&'a self, rows: &'a RowMask) -> impl Iterator<Item = Hit> + 'a {
        rows.rows().map(|row| {
            let sums = &self.sums.sums[self.sums.numbers[row as usize] as usize];
            let score = (sums.score + sums.nearness) * (0.5 + 0.5 * sums.idf / self.idf.max(f32::MIN_POSITIVE));
            Hit { row, score: if self.equal.contains(row) { score + self.equal_bonus } else { score } }
        })
    }

    /// Sets the nearness of `rows` to the sum, over neighbours, of the most that `offer` puts into their `best`.
    fn set_nearness(
        &mut self,
        rows: &RowMask,
        offer: impl Fn(&Neighbours, &mut SumsByRow) -> Result<(), Corrupt>,
    ) -> Result<(), Corrupt> {
        rows.rows().for_each(|row| self.sums.of(row).nearness = 0.0);
        for neighbours in &self.neighbours {
            offer(neighbours, &mut self.sums)?;
            for row in neighbours.together.iter().flat_map(RowMask::rows) {
                let sums = self.sums.of(row);
                sums.nearness += std::mem::take(&mut sums.best);
            }
        }
        Ok(())
    }
}

impl<'a> Ranking<'a> {
    /// `indexes` has one index for each field.
    pub fn new(weights: &'a Weights<'a>, indexes: Vec<&'a TextIndex>) -> Self {
        Self { weights, finder: Finder::new(indexes, &weights.terms) }
    }

    pub fn matches(&self, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let holders = self.wanted().map(|word| self.holders(word, allowed)).collect::<Result<Vec<_>, _>>()?;
        self.combine(&holders, &self.equal_rows(allowed)?, allowed)
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self, allowed: &RowMask) -> Result<Vec<Hit>, Corrupt> {
        let mut draft = self.draft(allowed)?;
        let matches = draft.matches.clone();
        self.finish(&mut draft, &matches)
    }

    /// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
    pub fn top_k(&self, allowed: &RowMask, wanted: TopK) -> Result<(Vec<Hit>, u64), Corrupt> {
        let mut draft = self.draft(allowed)?;
        let (matches, mut least) = (draft.matches.clone(), Vec::from_iter(draft.hits(&draft.matches)));
        if draft.neighbours.is_empty() {
            return Ok(best_of(&least, wanted));
        }
        draft.set_nearness(&RowMask::none(matches.universe()), |neighbours, sums| {
            for (field, together) in neighbours.together.iter().enumerate() {
                let bound = neighbours.bound(field);
                together.rows().for_each(|row| sums.of(row).offer(bound));
            }
            Ok(())
        })?;
        let most = Vec::from_iter(draft.hits(&matches));
        if let Some(after) = wanted.after {
            // A row that may belong to an earlier page proves nothing.
            let mut bounds = most.iter();
            least.retain(|_| bounds.next().is_some_and(|bound| bound.score < after.score));
        }
        let (leaders, _) = best_of(&least, wanted);
        let floor = leaders.last().filter(|_| leaders.len() == wanted.k).map_or(wanted.floor, |last| last.score);
        let contenders = most.iter().filter(|bound| bound.score >= floor).map(|bound| bound.row);
        let hits = self.finish(&mut draft, &RowMask::from_rows(matches.universe(), contenders))?;
        Ok((best_of(&hits, wanted).0, most.len() as u64))
    }

    fn finish(&self, draft: &mut Draft, rows: &RowMask) -> Result<Vec<Hit>, Corrupt> {
        draft.set_nearness(rows, |neighbours, sums| {
            neighbours.for_each_bonus(&self.finder, rows, |row, bonus| sums.of(row).offer(bonus))
        })?;
        Ok(draft.hits(rows).collect())
    }

    fn draft(&self, allowed: &RowMask) -> Result<Draft<'_>, Corrupt> {
        let (rows, indexes) = (allowed.universe(), &self.finder.indexes);
        let mut sums = SumsByRow::new(rows);
        // By field, the rows that are short enough for the query to fill, and hold every word so far.
        let mut filling: Vec<Vec<(u32, Found)>> = vec![Vec::new(); indexes.len()];
        let shares = |word: &WeighedWord| word.forms.iter().map(|(form, _)| form.shares).max().unwrap_or(0);
        let longest = self.wanted().map(shares).sum::<u32>() / SHARES;
        let (mut holders, mut neighbours) = (Vec::new(), Vec::new());
        let mut previous = None::<(&WeighedWord, Vec<RowMask>)>;
        for word in self.wanted() {
            let (mut anywhere, mut by_field) = (RowMask::none(rows), Vec::new());
            for (field, filling) in filling.iter_mut().enumerate() {
                let (here, lengths) = (self.best_forms(word, field, allowed, &mut sums)?, indexes[field].lengths()?);
                if previous.is_none() {
                    let short = here.rows().filter(|&row| lengths.get(row) <= longest);
                    filling.extend(short.map(|row| (row, Found::default())));
                }
                filling.retain(|&(row, _)| here.contains(row));
                for (row, sum) in filling {
                    let part = sums.of(*row).found;
                    *sum = Found { score: sum.score + part.score, shares: sum.shares + part.shares };
                }
                here.rows().for_each(|row| sums.of(row).end_field());
                anywhere.union(&here);
                by_field.push(here);
            }
            anywhere.rows().for_each(|row| sums.of(row).end_word(word.idf));
            if let Some((before, mut together)) = previous {
                together.iter_mut().zip(&by_field).for_each(|(theirs, ours)| theirs.intersect(ours));
                if together.iter().any(RowMask::any) {
                    neighbours.push(Neighbours { words: [before, word], together });
                }
            }
            holders.push(anywhere);
            previous = Some((word, by_field));
        }
        for (index, filling) in indexes.iter().zip(filling) {
            let lengths = index.lengths()?;
            for (row, sum) in filling.into_iter().filter(|(row, sum)| sum.shares / SHARES >= lengths.get(*row)) {
                sums.of(row).score += sum.score;
            }
        }
        let (equal, idf) = (self.equal_rows(allowed)?, self.wanted().fold(0.0, |sum, word| sum + word.idf));
        let matches = self.combine(&holders, &equal, allowed)?;
        Ok(Draft { matches, sums, neighbours, equal, equal_bonus: self.weights.equal_bonus, idf })
    }

    fn wanted(&self) -> impl Iterator<Item = &WeighedWord> {
        self.weights.words.iter().filter(|word| word.presence != Presence::Excluded)
    }

    /// The rows that match, given those that hold each wanted word. A row that equals the query always does, so that
    /// `rm -rf` finds the title `rm -rf`.
    fn combine(&self, holders: &[RowMask], equal: &RowMask, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let mut matches = RowMask::none(allowed.universe());
        holders.iter().for_each(|holders| matches.union(holders));
        for (_, holders) in self.wanted().zip(holders).filter(|(word, _)| word.presence == Presence::Required) {
            matches.intersect(holders);
        }
        for word in self.weights.words.iter().filter(|word| word.presence == Presence::Excluded) {
            matches.subtract(&self.holders(word, allowed)?);
        }
        matches.union(equal);
        Ok(matches)
    }

    fn holders(&self, word: &WeighedWord, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let mut rows = RowMask::none(allowed.universe());
        word.forms
            .iter()
            .try_for_each(|(form, _)| self.finder.for_each_row(form, allowed, |row, _| rows.insert(row)))?;
        Ok(rows)
    }

    fn equal_rows(&self, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let mut rows = RowMask::none(allowed.universe());
        for form in &self.weights.query.equal {
            let analyzer = self.weights.query.fields[form.field].analyzer;
            let lengths = self.finder.indexes[form.field].lengths()?;
            self.finder.for_each_row(form, allowed, |row, _| {
                if is_natural(analyzer) || is_keyword(analyzer) || lengths.get(row) as usize == form.slots.len() {
                    rows.insert(row);
                }
            })?;
        }
        Ok(rows)
    }

    /// The rows that hold `word` in `field`. Writes what its best form gives each of them into their `found`.
    fn best_forms(
        &self,
        word: &WeighedWord,
        field: usize,
        allowed: &RowMask,
        sums: &mut SumsByRow,
    ) -> Result<RowMask, Corrupt> {
        let (mut rows, lengths) = (RowMask::none(allowed.universe()), self.finder.indexes[field].lengths()?);
        for (form, scorer) in word.forms_in(field) {
            self.finder.for_each_row(form, allowed, |row, frequency| {
                let (score, found) = (scorer.score(frequency as f32, lengths.get(row) as f32), &mut sums.of(row).found);
                if score > found.score {
                    *found = Found { score, shares: form.shares };
                }
                rows.insert(row);
            })?;
        }
        Ok(rows)
    }
}

impl Sums {
    fn offer(&mut self, part: f32) {
        self.best = part.max(self.best);
    }

    fn end_field(&mut self) {
        let part = std::mem::take(&mut self.found).score;
        self.others += part.min(self.best);
        self.offer(part);
    }

    fn end_word(&mut self, idf: f32) {
        self.score += self.best + OTHER_FIELDS * self.others;
        (self.idf, self.best, self.others) = (self.idf + idf, 0.0, 0.0);
    }
}
