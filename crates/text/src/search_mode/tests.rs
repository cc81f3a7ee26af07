//! What a search finds and in what order, and its ranking held equal to reading every row's text.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use lockstep_model::{Analyzer, Operator, RowMask, Synonyms, TextMode, TextQuery};
use rand::prelude::*;

use super::drafts::{LEAST_SCALE, OTHER_FIELDS};
use super::nearness::{Place, bonus};
use super::weights::WeighedWord;
use super::*;
use crate::analysis::{is_keyword, is_natural};
use crate::search::best_of;
use crate::tests::{ANALYZERS, NATURAL, Tokens, index, length, mask, tokens};
use crate::tree::tests::with_statistics;
use crate::{After, Candidates, Hit, IndexCache, Syntax, TextIndex, TopK, Tree, TreeScorer, TreeSearcher};

fn typed(query: &str) -> TextQuery {
    TextQuery { query: query.into(), mode: TextMode::Search, ..TextQuery::default() }
}

fn synonyms() -> Synonyms {
    let groups =
        [&["tv", "Télévision", "flat screen"][..], &["tv", "tuvalu"], &["aa", "bab", "ab bb"], &["ba bb", "aaa"]];
    let mut synonyms = Synonyms::default();
    synonyms.replace(&groups.map(|group| group.iter().map(|&phrase| phrase.into()).collect())).unwrap();
    synonyms
}

/// The rows that match, best first. A row's fields are separated by `|`.
fn ranked(analyzer: Analyzer, rows: &[&str], text: &TextQuery) -> Vec<u32> {
    let field =
        |number| index(analyzer, &Vec::from_iter(rows.iter().map(|row| row.split('|').nth(number).unwrap_or(""))));
    let (indexes, all) = ([&field(0), &field(1)], RowMask::all(rows.len()));
    let tree = Tree::parse(text, &synonyms(), |_| Ok(vec![Field { analyzer, weight: 1.0 }; 2])).unwrap();
    let mut hits = with_statistics(&tree, &indexes, &all, |statistics| {
        let scorer = TreeScorer::new(&tree, rows.len() as u64, statistics).unwrap();
        TreeSearcher::new(&scorer, &indexes, &all).unwrap().score_all().unwrap()
    });
    hits.sort_by(|a, b| b.score.total_cmp(&a.score));
    hits.iter().map(|hit| hit.row).collect()
}

#[test]
fn the_row_that_was_meant_comes_first() {
    for (rows, query, expected) in [
        (&["git-git|git git git", "git tools|for git", "Git|a version control system"][..], "git", &[2, 0, 1][..]),
        (&["résumé", "resume!", "Resume"], "resume", &[2, 0, 1]),
        (&["rm it", "rm -rf", "!!!"], "rm -rf", &[1, 0]),
        (&["rm it", "!!!"], "!!!", &[1]),
        (&["a text of any editor", "editor text of any a", "a text editor of any"], "text editor", &[2, 1, 0]),
        (&["an x ray film", "an x-ray film", "a ray"], "x-ray", &[1, 0]),
        (&["東京都の寺", "京都の古寺", "都と京"], "京都", &[1, 0]),
        (&["the libreoffice suite", "the libre office suite"], "libre office", &[1, 0]),
        (&["the libre office suite", "the libreoffice suite"], "libreoffice", &[1, 0]),
        (&["wifi router", "wi-fi router"], "wi-fi", &[1, 0]),
        (&["firefox-esr|the firefox browser", "firefox|a browser"], "firefx", &[1, 0]),
        (&["python3-scipy", "python3-numpy"], "python3-nupmy", &[1]),
        (&["a big television", "a big flat screen", "a big tv", "a flat big screen"], "TV", &[2, 0, 1]),
        (&["a big tv", "a big televisions", "a flat screen", "tuvalu"], "flat screen", &[2, 0, 1]),
        (&["a television", "a tv"], "\"tv\"", &[1]),
        (&["a television", "a tv"], "a -tv", &[0]),
        (&["a television", "a tv"], "a \u{200f}-tv", &[0]),
        (&["kettle red y", "red kettle y"], "❝red kettle❞", &[1]),
        (&["user_account_id x", "account_user"], "user_acount", &[0]),
        (&["an mp 3 player", "m p3"], "mp3", &[0]),
        (&["notebooks here"], "note book", &[0]),
    ] {
        assert_eq!(ranked(NATURAL, rows, &typed(query)), expected, "{query}");
    }
}

#[test]
fn the_word_as_typed_outranks_any_rarer_form_in_any_field() {
    for (other, prefix) in [("battle", false), ("bottles", false), ("bottleneck", true)] {
        let (same, across) = (format!("a {other}|an egg"), format!("an egg|a {other}"));
        let rows = [&[same.as_str(), &across][..], &["a bottle|an egg"; 20]].concat();
        let found = ranked(NATURAL, &rows, &TextQuery { prefix, ..typed("bottle") });
        assert_eq!(found[20..], [0, 1], "{other}");
    }
}

#[test]
fn signs_quotes_and_typos_mean_what_the_reference_says() {
    let rows = [
        "emacs editor",
        "vim editor",
        "x-ray editor --verbose",
        "postgresql order 123456",
        "cat food",
        "the libreoffice",
    ];
    let (strict, prefix) = (|text| TextQuery { typos: Some(false), ..text }, |text| TextQuery { prefix: true, ..text });
    let and = |text| TextQuery { operator: Operator::And, ..text };
    for (text, expected) in [
        (typed("editor -emacs"), &[1, 2][..]),
        (typed("editor -emcas"), &[0, 1, 2]),
        (typed("editor +vim food"), &[1]),
        (typed("editor -«vim editor» -x-ray"), &[0]),
        (typed("„vim editor“"), &[1]),
        (typed("\"editor vim\" - \"vim edtior\""), &[]),
        (typed("\"vim --verbose"), &[1, 2]),
        (typed("-emacs"), &[]),
        (typed(""), &[]),
        (typed("emcas"), &[0]),
        (typed("emasx"), &[]),
        (typed("postgersqll"), &[3]),
        (typed("123457 cut fool"), &[]),
        (typed("123 456"), &[]),
        (typed("catfood"), &[4]),
        (strict(typed("emcas catfood libre office")), &[]),
        (and(typed("libre office")), &[5]),
        (and(typed("edtior vim")), &[1]),
        (and(prefix(typed("editor v"))), &[1, 2]),
        (and(prefix(typed("libre of"))), &[5]),
        (prefix(typed("psotg")), &[3]),
        (prefix(typed("editor -v")), &[0, 1, 2]),
    ] {
        for analyzer in [NATURAL, Analyzer::Standard] {
            let mut found = ranked(analyzer, &rows, &text);
            found.sort_unstable();
            assert_eq!(found, expected, "{analyzer:?}: {}", text.query);
        }
    }
}

#[test]
fn no_keystroke_goes_blank() {
    let title = "The organization's X-ray: l'horloge, text-based C++ Notepad++ v1.2 京都の寺 한국어";
    for end in (1..=title.len()).filter(|&end| title.is_char_boundary(end)) {
        let text = TextQuery { prefix: true, operator: Operator::And, typos: Some(false), ..typed(&title[..end]) };
        assert_eq!(ranked(NATURAL, &[title], &text), [0], "{}", text.query);
    }
    let unfinished = |query: &str| TextQuery { prefix: true, ..typed(query) };
    for (row, word) in [("we run", "running"), ("we organize", "organization"), ("a tv", "television")] {
        for end in word.len().min(4)..=word.len() {
            assert_eq!(ranked(NATURAL, &[row], &unfinished(&word[..end])), [0], "{}", &word[..end]);
        }
    }
    assert_eq!(ranked(NATURAL, &["we run", "a runway"], &unfinished("runw")), [1]);
    // What a Korean keyboard shows at each key.
    for shown in ["ㅎ", "하", "학", "학ㄱ", "학고", "학과", "학관", "학과는"] {
        assert_eq!(ranked(NATURAL, &["학과는"], &unfinished(shown)), [0], "{shown}");
    }
}

type Kept = Arc<dyn Any + Send + Sync>;

#[derive(Debug, Default)]
pub(crate) struct Keeper(Mutex<BTreeMap<Vec<u8>, Kept>>);

impl IndexCache for Keeper {
    fn get(&self, kind: &'static str, name: &[u8]) -> Option<Kept> {
        self.0.lock().unwrap().get(&[kind.as_bytes(), name].concat()).cloned()
    }

    fn insert(&self, kind: &'static str, name: &[u8], value: Kept, _: usize) {
        self.0.lock().unwrap().insert([kind.as_bytes(), name].concat(), value);
    }
}

fn word(rng: &mut StdRng) -> String {
    let length = *[2, 2, 3, 5, 5, 6, 9].choose(rng).unwrap();
    let letters = String::from_iter((0..length).map(|_| ['a', 'b'].choose(rng).unwrap()));
    letters + ["", "", "", "", "s", "-ab", "-aba"].choose(rng).unwrap()
}

fn sentence(rng: &mut StdRng, most: usize) -> String {
    Vec::from_iter((0..rng.random_range(1..=most)).map(|_| word(rng))).join(" ")
}

/// `row` has the tokens of each field.
fn read_row(weights: &Weights, row: &[&Tokens]) -> Option<f32> {
    let starts = |form: &Form| {
        let holds = |at: usize, slot: &Slot| {
            let here = row[form.field].get(at + slot.offset as usize);
            here.and_then(|here| here.iter().find(|token| weights.terms[form.field][slot.term].accepts(token)))
        };
        let found = (0..row[form.field].len()).filter(|&at| form.slots.iter().all(|slot| holds(at, slot).is_some()));
        Vec::from_iter(found.map(|at| (at as u32, holds(at, &form.slots[0]).filter(|_| form.slots.len() == 1))))
    };
    let best = |word: &WeighedWord, field: usize| {
        let mut best = None;
        for (form, scorer) in word.forms.iter().filter(|(form, _)| form.field == field) {
            let starts = starts(form);
            for (_, token) in &starts {
                let frequency = starts.iter().filter(|(_, other)| other == token).count();
                let score = scorer.score(frequency as f32, length(row[field]) as f32);
                best = best.filter(|&known| known >= (score, form.shares)).or(Some((score, form.shares)));
            }
        }
        best
    };
    let places = |word: &WeighedWord| {
        let of_form = word.forms.iter().flat_map(|(form, scorer)| {
            let place =
                |(start, _)| (form.field, Place { row: 0, start, end: start + form.width, ceiling: scorer.ceiling });
            starts(form).into_iter().map(place)
        });
        Vec::from_iter(of_form)
    };
    let holds = |word: &WeighedWord| !places(word).is_empty();
    let (excluded, wanted): (Vec<_>, Vec<_>) =
        weights.words.iter().partition(|word| word.presence == Presence::Excluded);

    let [mut score, mut nearness, mut coverage] = [0.0f32; 3];
    let idf = wanted.iter().map(|word| word.idf).sum::<f32>().max(f32::MIN_POSITIVE);
    for (number, word) in wanted.iter().enumerate() {
        let [a, b] = [0, 1].map(|field| best(word, field).map_or(0.0, |(score, _)| score));
        score += a.max(b) + OTHER_FIELDS * a.min(b);
        coverage += if holds(word) { (1.0 - LEAST_SCALE) * word.idf / idf } else { 0.0 };
        let (before, own) = (wanted[..number].last().map_or(Vec::new(), |before| places(before)), places(word));
        let pairs = before.iter().flat_map(|a| own.iter().filter(|b| a.0 == b.0).map(|b| bonus(&a.1, &b.1)));
        nearness += pairs.fold(0.0, f32::max);
    }
    for (field, tokens) in row.iter().enumerate() {
        let parts: Vec<_> = wanted.iter().map(|word| best(word, field)).collect::<Option<_>>().unwrap_or_default();
        if (parts.iter().map(|part| part.1).sum::<u32>() / SHARES) as usize >= length(tokens) {
            score += parts.iter().fold(0.0, |sum, part| sum + part.0);
        }
    }
    score = (score + nearness) * (LEAST_SCALE + coverage);
    let equals = |form: &Form| {
        let analyzer = weights.query.fields[form.field].analyzer;
        !starts(form).is_empty()
            && (is_natural(analyzer) || is_keyword(analyzer) || length(row[form.field]) == form.slots.len())
    };
    assert!(score <= weights.equal_bonus / 1.1, "a row that equals the query must come first");
    if weights.query.equal.iter().any(equals) {
        return Some(score + weights.equal_bonus);
    }
    let is_complete = wanted.iter().all(|word| word.presence == Presence::Optional || holds(word));
    (is_complete && wanted.iter().any(|word| holds(word)) && !excluded.into_iter().any(holds)).then_some(score)
}

#[test]
fn ranking_equals_reading_every_row() {
    let (mut hits, mut passed_over) = (0, 0);
    for seed in 0..12 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let size = *[20, 150, 300].choose(rng).unwrap();
        let fields = [(); 2].map(|()| Field {
            analyzer: if rng.random() { NATURAL } else { *ANALYZERS.choose(rng).unwrap() },
            weight: *[1.0, 1.0, 2.5, 0.0].choose(rng).unwrap(),
        });
        let texts = [2, 9].map(|most| Vec::from_iter((0..size).map(|_| sentence(rng, most))));
        let mut indexes = [0, 1].map(|field| index(fields[field].analyzer, &texts[field]));
        indexes[seed as usize % 2] = indexes[seed as usize % 2].with_cache(Arc::<Keeper>::default());
        let rows =
            [0, 1].map(|field| Vec::from_iter(texts[field].iter().map(|text| tokens(fields[field].analyzer, text))));
        for _ in 0..6 {
            let extra = [
                format!("-{}", word(rng)),
                format!("+{}", word(rng)),
                format!("\"{}\"", sentence(rng, 2)),
                word(rng),
                String::new(),
            ];
            let text = format!("{} {}", extra.choose(rng).unwrap(), texts[0].choose(rng).unwrap());
            let (allowed, syntax) =
                (mask(rng, size), Syntax { require_all: rng.random_bool(0.2), prefix: rng.random() });
            let operator = if syntax.require_all { Operator::And } else { Operator::Or };
            let tree = Tree::parse(&TextQuery { operator, prefix: syntax.prefix, ..typed(&text) }, &synonyms(), |_| {
                Ok(fields.into())
            })
            .unwrap();
            let query = SearchQuery::parse(&text, syntax, &fields, &mut 32, &mut Thesaurus::new(&synonyms())).unwrap();
            let weights = with_statistics(&tree, &indexes.each_ref(), &allowed, |statistics| {
                Weights::new(&query, allowed.count() as u64, statistics)
            });
            let hit =
                |row| Some(Hit { row, score: read_row(&weights, &[&rows[0][row as usize], &rows[1][row as usize]])? });
            let obvious: Vec<_> = allowed.rows().filter_map(hit).collect();
            let ranking = Ranking::new(&weights, indexes.iter().collect(), &allowed);
            assert_eq!(ranking.score_all(None).unwrap(), obvious, "seed {seed}: {text}");
            assert!(ranking.matches().unwrap().rows().eq(obvious.iter().map(|hit| hit.row)), "seed {seed}: {text}");
            for _ in 0..12 {
                let floor = obvious.choose(rng).filter(|_| rng.random_bool(0.3)).map_or(0.0, |hit| hit.score);
                let after = obvious.choose(rng).filter(|_| rng.random());
                let after = after.map(|hit| After { score: hit.score, next_row: hit.row + 1 });
                let wanted = TopK { k: *[0, 1, 3, 20].choose(rng).unwrap(), floor, rivals: &[], after };
                // A fresh one has found no phrase yet.
                let fresh = Ranking::new(&weights, indexes.iter().collect(), &allowed);
                let (best, scored) = if rng.random() { &fresh } else { &ranking }.top_k(wanted).unwrap();
                assert_eq!(best, best_of(&obvious, wanted).0, "seed {seed}: {text}");
                passed_over += obvious.len() - scored as usize;
            }
            hits += obvious.len();
        }
    }
    assert!(hits > 1000 && passed_over > 100, "{hits} {passed_over}");
}

#[test]
fn candidates_add_up_to_those_of_the_visible_rows_however_they_are_spread() {
    for seed in 0..20 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut word = || String::from_iter((0..rng.random_range(9..11)).map(|_| ['a', 'b'].choose(rng).unwrap()));
        let (typos, texts) = (Typos::of(&word(), seed % 2 == 0).unwrap(), Vec::from_iter((0..600).map(|_| word())));
        let candidates = |index: &TextIndex, visible: &RowMask| {
            index.candidates(&typos, |token, _| index.holders(&Term::Exact(token.into()))?.count_in(visible)).unwrap()
        };
        let (mut sum, mut visible) = (Candidates::default(), Vec::new());
        for source in texts.chunks(200) {
            let mask = mask(rng, source.len());
            sum.add(candidates(&index(NATURAL, source), &mask));
            visible.extend(mask.rows().map(|row| &source[row as usize]));
        }
        assert_eq!(sum, candidates(&index(NATURAL, &visible), &RowMask::all(visible.len())), "seed {seed}");
    }
}
