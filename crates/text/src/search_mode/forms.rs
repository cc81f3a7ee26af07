//! Makes the words of a query, and the forms of each in each field.
//!
//! The text is cut into words once, by the rules of `natural`, so that all fields agree on what the words are. Each
//! field's own analyzer then spells them.

use lockstep_model::{Analyzer, Result, limits};

use super::syntax::items;
use super::{Form, Kind, Presence, SHARES, SearchQuery, Thesaurus, Word};
use crate::analysis::natural::{is_number, query_words, stem_term, value_of, whole_of};
use crate::analysis::{is_keyword, is_natural};
use crate::query::spelling::{NATURAL, Terms, as_stems, as_written, is_plain_word, spend, tokens};
use crate::query::{Slot, check_weight};
use crate::{Field, Syntax, Term, Typos};

/// In characters, the words that may have been run together.
const SPLIT_LENGTHS: std::ops::RangeInclusive<usize> = 4..=32;
const MOST_JOINED: usize = 3;
/// How many of a compound's first words may have a typo of their own.
const MOST_MISTYPED_PARTS: usize = 4;
/// In characters, the most that an unfinished word may have beyond a stem, and the shortest such stem.
const LONGEST_ENDING: usize = 5;
const SHORTEST_STEM: usize = 3;

/// A word as it stands in the query.
struct Typed<'a> {
    text: &'a str,
    /// The compound that it is, or is a part of.
    whole: Option<&'a str>,
    sign: Option<Presence>,
    quoted: bool,
    unfinished: bool,
    /// It is a part of a compound whose last part is unfinished.
    whole_is_unfinished: bool,
    /// It may have a typo, or belong with its neighbours.
    lenient: bool,
}

impl SearchQuery {
    /// All that [`SearchQuery::parse`] can refuse.
    pub fn check(text: &str, fields: &[Field]) -> Result<()> {
        spend(&mut { limits::QUERY_TERMS }, NATURAL, text)?;
        fields.iter().try_for_each(|field| check_weight(field.weight))
    }

    /// `lenient_words` is how many more words may have typos, and is lowered by those that do.
    pub fn parse(
        text: &str,
        syntax: Syntax,
        fields: &[Field],
        lenient_words: &mut usize,
        thesaurus: &mut Thesaurus,
    ) -> Result<Self> {
        Self::check(text, fields)?;
        let typed = cut(text, syntax.prefix, lenient_words);
        let takes_synonyms = |word: &Typed| !word.quoted && word.sign != Some(Presence::Excluded);
        let takers = Vec::from_iter(typed.iter().map(|word| takes_synonyms(word).then_some(word.text)));
        let synonyms = thesaurus.look_up(&takers, typed.last().is_some_and(|word| word.unfinished));
        let presence = |word: &Typed| {
            word.sign.unwrap_or(if syntax.require_all { Presence::Required } else { Presence::Optional })
        };
        let words = typed.iter().map(|word| Word { presence: presence(word), forms: Vec::new(), mistyped: Vec::new() });
        let mut query = Self {
            fields: fields.to_vec(),
            terms: Vec::new(),
            typos: Vec::new(),
            words: words.collect(),
            equal: Vec::new(),
        };
        for (field, &Field { analyzer, .. }) in fields.iter().enumerate() {
            if let Some(alike) = fields[..field].iter().position(|other| other.analyzer == analyzer) {
                query.copy_field(alike, field);
                continue;
            }
            let terms = Terms::with_capacity(2 * text.len().min(limits::QUERY_TERMS));
            let mut speller = Speller { field, analyzer, terms, typos: Vec::new() };
            for (word, typed) in query.words.iter_mut().zip(&typed) {
                speller.add_own_forms(word, typed);
            }
            speller.add_joined_forms(&mut query.words, &typed);
            for (run, phrase) in &synonyms {
                speller.add_synonym(&mut query.words[run.clone()], phrase);
            }
            query.equal.extend(speller.equal_form(text, typed.iter().any(|word| word.sign.is_some())));
            query.terms.push(speller.terms.into_list().into());
            query.typos.push(speller.typos.into());
        }
        query.words.retain(|word| !word.forms.is_empty());
        Ok(query)
    }

    /// Gives the next field the spelling of an earlier one.
    fn copy_field(&mut self, from: usize, field: usize) {
        let copy = |form: &Form| (form.field == from).then(|| Form { field, ..form.clone() });
        for Word { forms, mistyped, .. } in &mut self.words {
            forms.extend(Vec::from_iter(forms.iter().filter_map(copy)));
            mistyped.extend(Vec::from_iter(mistyped.iter().filter_map(|(form, varied)| Some((copy(form)?, *varied)))));
        }
        self.equal.extend(self.equal.iter().find_map(copy));
        self.terms.push(self.terms[from].clone());
        self.typos.push(self.typos[from].clone());
    }
}

fn cut<'a>(text: &'a str, prefix: bool, lenient_words: &mut usize) -> Vec<Typed<'a>> {
    let (mut words, mut is_open) = (Vec::new(), false);
    for item in items(text) {
        let (before, sign, quoted) = (words.len(), item.sign, item.quoted);
        let typed = |text, whole, lenient| Typed {
            text,
            whole,
            sign,
            quoted,
            unfinished: false,
            whole_is_unfinished: false,
            lenient,
        };
        query_words(item.text, |word| {
            if !quoted && sign.is_none() {
                words.push(typed(&item.text[word.span], word.whole.map(|whole| &item.text[whole]), *lenient_words > 0));
                *lenient_words = lenient_words.saturating_sub(1);
                is_open = word.is_last;
            } else if words.len() == before {
                words.push(typed(item.text, None, false));
                is_open = sign != Some(Presence::Excluded);
            }
        });
    }
    if let Some(last) = words.last_mut() {
        last.unfinished = prefix && is_open;
        if let Some(whole) = last.whole.filter(|_| last.unfinished) {
            let is_part = |word: &&mut Typed| word.whole.is_some_and(|own| std::ptr::eq(own, whole));
            words.iter_mut().filter(is_part).for_each(|word| word.whole_is_unfinished = true);
        }
    }
    words
}

/// Spells words for one field.
struct Speller {
    field: usize,
    analyzer: Analyzer,
    terms: Terms,
    typos: Vec<Typos>,
}

impl Speller {
    fn form(
        &mut self,
        kind: Kind,
        terms: impl AsRef<[(Term, u32)]> + IntoIterator<Item = (Term, u32)>,
    ) -> Option<Form> {
        let listed = terms.as_ref();
        let (first, last, shares) = (listed.first()?.1, listed.last()?.1, SHARES * listed.len() as u32);
        let slots = terms.into_iter().map(|(term, at)| Slot { term: self.terms.number(term), offset: at - first });
        Some(Form { field: self.field, kind, slots: slots.collect(), width: last - first + 1, shares })
    }

    fn spell(&self, text: &str, unfinished: bool) -> Vec<(Term, u32)> {
        as_written(self.analyzer, &tokens(self.analyzer, text), unfinished)
    }

    fn add_own_forms(&mut self, word: &mut Word, typed: &Typed) {
        let (analyzer, tokens) = (self.analyzer, tokens(self.analyzer, typed.text));
        let written = as_written(analyzer, &tokens, false);
        // A field that drops a stop word may hold it, and cannot tell.
        if written.is_empty() && !tokens.is_empty() && typed.sign.is_none() {
            word.presence = Presence::Optional;
        }
        word.forms.extend(self.form(Kind::Typed, written.clone()));
        if !typed.quoted {
            word.forms.extend(self.form(Kind::Stem, as_stems(analyzer, &tokens)));
        }
        if typed.unfinished {
            word.forms.extend(self.form(Kind::Prefix, as_written(analyzer, &tokens, true)));
            self.add_beginnings(word, &written);
        }
        let shares = SHARES * written.len() as u32;
        if let Some(text) = typed.whole {
            let words = self.spell(text, false);
            let width = words.last().map_or(1, |&(_, at)| at + 1);
            let whole = if is_natural(analyzer) { vec![(Term::Exact(whole_of(text)), 0)] } else { words };
            if whole != written {
                if typed.lenient && whole.len() == 1 {
                    let form = self.mistyped(&whole, 0, typed.whole_is_unfinished);
                    word.mistyped.extend(form.map(|form| (Form { width, shares, ..form }, 0)));
                }
                word.forms.extend(self.form(Kind::Whole, whole).map(|form| Form { width, shares, ..form }));
            }
        }
        if typed.lenient {
            let spelled =
                if written.len() > 1 { as_written(analyzer, &tokens, typed.unfinished) } else { written.clone() };
            for varied in (0..written.len()).take(MOST_MISTYPED_PARTS) {
                let mut terms = spelled.clone();
                terms[varied] = written[varied].clone();
                let form = self.mistyped(&terms, varied, typed.unfinished && varied + 1 == written.len());
                word.mistyped.extend(form.map(|form| (form, varied)));
            }
            self.add_split_forms(word, typed);
        }
    }

    /// `terms` side by side, with a typo in the one at `varied`.
    fn mistyped(&mut self, terms: &[(Term, u32)], varied: usize, unfinished: bool) -> Option<Form> {
        let (Term::Exact(term), _) = &terms[varied] else { return None };
        let typos = Typos::of(term, unfinished)?;
        let mut form = self.form(Kind::Typo { penalty: 0 }, terms.to_vec())?;
        form.slots[varied].term = self.typos.iter().position(|known| *known == typos).unwrap_or_else(|| {
            self.typos.push(typos);
            self.typos.len() - 1
        });
        Some(form)
    }

    fn add_beginnings(&mut self, word: &mut Word, written: &[(Term, u32)]) {
        let ([(Term::Exact(term), _)], Some(_)) = (written, self.analyzer.language()) else { return };
        let ends = Vec::from_iter(term.char_indices().map(|(at, _)| at));
        let shortest = SHORTEST_STEM.max(ends.len().div_ceil(2));
        for &end in ends.iter().skip(shortest).rev().take(LONGEST_ENDING) {
            word.forms.extend(self.form(Kind::Beginning, [(Term::Exact(stem_term(&term[..end])), 0)]));
        }
    }

    /// `libreoffice` finds `libre office`.
    fn add_split_forms(&mut self, word: &mut Word, typed: &Typed) {
        let [token] = &tokens(NATURAL, typed.text)[..] else { return };
        let length = token.chars().count();
        word.forms.reserve(length.min(*SPLIT_LENGTHS.end()));
        for (left, right) in token.char_indices().skip(1).map(|(at, _)| token.split_at(at)) {
            // `mp3` is short, but plainly has two parts.
            let is_plain = length < *SPLIT_LENGTHS.start() && left.ends_with(is_number) != right.starts_with(is_number);
            if !SPLIT_LENGTHS.contains(&length) && !is_plain || is_within_number(left, right) {
                continue;
            }
            if is_plain_word(self.analyzer, token) {
                let start = right.to_owned();
                let right = if typed.unfinished { Term::Prefix { start, stem: None } } else { Term::Exact(start) };
                word.forms.extend(self.form(Kind::Apart, [(Term::Exact(left.to_owned()), 0), (right, 1)]));
            } else if let Ok(halves) = <[_; 2]>::try_from(self.spell(&format!("{left} {right}"), typed.unfinished)) {
                word.forms.extend(self.form(Kind::Apart, halves));
            }
        }
    }

    /// `libre office` finds `libreoffice`, and `wi-fi` finds `wifi`.
    fn add_joined_forms(&mut self, words: &mut [Word], typed: &[Typed]) {
        let split = Vec::from_iter(typed.iter().map(|word| word.lenient.then(|| tokens(NATURAL, word.text))));
        for count in 1..=MOST_JOINED {
            for (first, run) in split.windows(count).enumerate().filter(|(_, run)| run.iter().all(Option::is_some)) {
                let pieces = Vec::from_iter(run.iter().flatten().flatten().map(String::as_str));
                let joined = pieces.concat();
                if pieces.len() < 2
                    || pieces.windows(2).any(|pair| is_within_number(pair[0], pair[1]))
                    || tokens(NATURAL, &joined) != [joined.as_str()]
                {
                    continue;
                }
                let terms = self.spell(&joined, typed[first + count - 1].unfinished);
                self.add_shared_form(&mut words[first..first + count], Kind::Together, terms);
                let stems = as_stems(self.analyzer, &tokens(self.analyzer, &joined));
                self.add_shared_form(&mut words[first..first + count], Kind::Together, stems);
            }
        }
    }

    fn add_synonym(&mut self, words: &mut [Word], phrase: &str) {
        let tokens = tokens(self.analyzer, phrase);
        self.add_shared_form(words, Kind::Synonym, as_written(self.analyzer, &tokens, false));
        self.add_shared_form(words, Kind::Synonym, as_stems(self.analyzer, &tokens));
    }

    /// A row that has this form has each of `words`.
    fn add_shared_form(&mut self, words: &mut [Word], kind: Kind, terms: Vec<(Term, u32)>) {
        if let Some(form) = self.form(kind, terms) {
            let form = Form { shares: form.shares / words.len() as u32, ..form };
            words.iter_mut().for_each(|word| word.forms.push(form.clone()));
        }
    }

    /// `natural` and the keyword analyzers have a token for a whole value. In the others, it is a phrase that fills
    /// the field, which cannot tell `a -b` from `a b`.
    fn equal_form(&mut self, text: &str, has_signs: bool) -> Option<Form> {
        let terms = match text.trim() {
            "" => return None,
            text if is_natural(self.analyzer) => vec![(Term::Exact(value_of(text)), 0)],
            text if is_keyword(self.analyzer) || !has_signs => self.spell(text, false),
            _ => return None,
        };
        self.form(Kind::Typed, terms)
    }
}

fn is_within_number(left: &str, right: &str) -> bool {
    left.ends_with(is_number) && right.starts_with(is_number)
}
