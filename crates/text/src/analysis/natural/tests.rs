//! What `natural` makes of each kind of text.

use lockstep_model::Analyzer;
use rand::prelude::*;

use super::compounds::{class, class_by_properties};
use super::*;
use crate::analysis::Splitter;

/// A stem is shown after `~`, and a compound after `=`.
fn terms(language: Option<Language>, text: &str) -> String {
    let mut terms = Vec::new();
    Splitter::new(Analyzer::Natural { language })
        .split(text, |token, _| terms.push(term_of(language, token).into_owned()));
    terms[1..].join(" ").replace(STEM, "~").replace(WHOLE, "=")
}

/// A failure here means that stored indexes no longer agree with queries: raise `VERSION`.
#[test]
fn each_kind_of_text_gives_its_recorded_terms() {
    for (text, expected) in [
        ("İzmir IŞIK ışık Straße ΟΔΌΣ οδός Ｒａｆｔ ﬁle", "izmir isik isik strasse οδοσ οδοσ raft file"),
        ("crème cre\u{300}me Łódź Việt Ørsted ёлка мой", "creme creme lodz viet orsted елка мой"),
        ("كِتَاب كـتـاب أحمد שָׁלוֹם", "كتاب كتاب احمد שלום"),
        ("co\u{ad}op zero\u{200b}width \u{feff}mark\u{200f}", "coop zerowidth mark"),
        ("काम कम हिंदी 서울 \u{1109}\u{1165}", "काम कम हिंदी ㅅㅓㅇㅜㄹ ㅅㅓ"),
        ("ᾠδή λόγῳ Երևան ԵՐԵՎԱՆ 닭 ㄷ", "ωδη λογω երեվան երեվան ㄷㅏㄹㄱ ㄷ"),
        ("don't don’t donʼt", "=don't don t =don't don t =don't don t"),
        ("a.b@c.example, well--no. Then", "=a.b@c.example a b c example well no then"),
        ("https://x.org std::io 1,000.5 a,b", "=https://x.org https x org =std::io std io =1,000.5 1 000 5 a b"),
        ("C C++ C# F♯ Ｃ＋＋ c++11 a+b 18+", "c c++ c# f# c++ =c++11 c++ 11 =a+b a b 18"),
        ("Notepad++ .NET #rust end.", "=notepad++ notepad =.net net =#rust rust end"),
        ("go🚀🚀 👍🏽 ❤\u{fe0f} 👩\u{200d}💻 🇫🇷🇩🇪 Acme™", "go 🚀 🚀 👍 ❤ 👩💻 🇫🇷 🇩🇪 acme"),
        ("#\u{fe0f}\u{20e3} a*\u{20e3}b C#\u{fe0f}\u{20e3} 1\u{fe0f}\u{20e3}", "# a * b c # 1"),
        ("京都の寺 iPhone用", "=京都 京 都 の 寺 iphone 用"),
        ("ガス ｶﾞｽ カス", "=ガス ガ ス =ガス ガ ス =カス カ ス"),
        ("แมวกิน", "=แมว แ ม ว =กิน กิ น"),
    ] {
        assert_eq!(terms(None, text), expected);
    }
    for (language, text, expected) in [
        (Language::English, "The running résumés", "~the the ~run running ~resum resumes"),
        (Language::German, "Häuser", "~haus hauser"),
        (Language::French, "chantées", "~chant ~chante chantees"),
        (Language::Russian, "Книги", "~книг книги"),
    ] {
        assert_eq!(terms(Some(language), text), expected);
    }
}

#[test]
fn a_query_keeps_a_compound_together_unless_it_is_prose() {
    let text = "text-based l'horloge x-ray node.js inv-2024 it's .NET 京都の";
    let mut words = Vec::new();
    query_words(text, |word| words.push(&text[word.span]));
    assert_eq!(words, ["text", "based", "horloge", "x-ray", "node.js", "inv-2024", "it's", "NET", "京都", "の"]);
}

#[test]
fn the_ascii_paths_equal_the_unicode_rules() {
    for c in (0..128u8).map(char::from) {
        let (text, mut fast) = (format!("a{c}Z"), String::new());
        folding::push_lower_case(&text, &mut fast);
        assert_eq!((class(c), fast), (class_by_properties(c), folding::lower_case(&text)));
    }
}

#[test]
fn any_text_gives_tokens_in_order_and_a_query_of_it_finds_them() {
    let tricky: Vec<char> =
        "aZ19_.,:/'’+#@- \u{1}éİßᾳ東京のカﾞกิำ\u{301}\u{200d}\u{640}\u{fe70}אب🇫👍🏽🏴Ａ＋".chars().collect();
    for seed in 0..1500 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let pick = |rng: &mut StdRng| if rng.random_bool(0.1) { rng.random() } else { *tricky.choose(rng).unwrap() };
        let text: String = (0..rng.random_range(1..16)).map(|_| pick(rng)).collect();
        let language = Language::ALL.choose(rng).copied();
        let (mut stored, mut position, mut start) = (Vec::new(), 0, 0);
        split(&text, language, &mut String::new(), |token, span| {
            let term = term_of(language, token).into_owned();
            assert!(start <= span.start && text.get(span.clone()).is_some(), "seed {seed}: {text:?}");
            assert!(!term.is_empty() && is_stacked(term.as_bytes()) == is_stacked(token.as_bytes()), "seed {seed}");
            stored.push((term, position));
            (position, start) = (position + usize::from(!is_stacked(token.as_bytes())), span.start);
        });
        let mut asked = Vec::new();
        split_query(&text, &mut String::new(), |token, _| asked.push(term_of(language, token).into_owned()));
        assert_eq!(asked.len(), position, "seed {seed}: {text:?}");
        assert!(asked.into_iter().zip(0..).all(|token| stored.contains(&token)), "seed {seed}: {text:?}");
    }
}

/// Signs in full width mean the same, and take no shortcut.
#[test]
fn the_shortcut_for_common_compounds_equals_the_rules() {
    let rng = &mut StdRng::seed_from_u64(0);
    let tokens = |text: &str| {
        let mut tokens = Vec::new();
        split_spans(text, None, &mut String::new(), |token, _| tokens.push(token.to_owned()));
        tokens
    };
    for _ in 0..3000 {
        let pieces = ["a", "Bc", "7", "é", "-", "-", ".", "_", "+", "#", " "];
        let text = String::from_iter((0..rng.random_range(1..10)).map(|_| *pieces.choose(rng).unwrap()));
        let widened = text.replace('-', "－").replace('.', "．").replace('_', "＿");
        assert_eq!(tokens(&text), tokens(&widened), "{text:?}");
    }
}

#[test]
fn an_invisible_character_changes_no_term_wherever_it_stands() {
    let rng = &mut StdRng::seed_from_u64(0);
    let read = |text: &str| {
        let mut words = Vec::new();
        query_words(text, |word| words.push(folding::lower_case(&text[word.span])));
        (terms(Some(Language::English), text), words)
    };
    for _ in 0..5000 {
        let pieces = ["a", "C", "net", "7", "é", "я", "-", ".", "://", "'", ",", "+", "++", "#", "@", "(", " "];
        let text = String::from_iter((0..rng.random_range(1..9)).map(|_| *pieces.choose(rng).unwrap()));
        let mut marked = text.clone();
        for _ in 0..2 {
            let at = marked.floor_char_boundary(rng.random_range(0..=marked.len()));
            marked.insert(at, *['\u{200b}', '\u{200e}', '\u{ad}', '\u{feff}', '\u{2060}'].choose(rng).unwrap());
        }
        assert_eq!(read(&marked), read(&text), "{marked:?}");
    }
}
