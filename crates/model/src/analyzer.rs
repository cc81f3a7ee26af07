//! How a text index turns text into terms, as users state it. `lockstep-text` has the rules.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, nearest_hint, quoted};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Analyzer {
    #[default]
    Standard,
    English,
    Keyword,
    KeywordLowercase,
    /// Words as a reader sees them, in any script. A language adds their stems.
    Natural {
        language: Option<Language>,
    },
}

impl Analyzer {
    const ALL: [Self; 5] =
        [Self::Standard, Self::English, Self::Keyword, Self::KeywordLowercase, Self::Natural { language: None }];

    /// The name that the API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Standard => "standard",
            Self::English => "english",
            Self::Keyword => "keyword",
            Self::KeywordLowercase => "keyword_lowercase",
            Self::Natural { .. } => "natural",
        }
    }

    pub fn language(self) -> Option<Language> {
        if let Self::Natural { language } = self { language } else { None }
    }
}

/// Joins an index's `analyzer` and `language`, which the API states apart.
pub fn analyzer_in(analyzer: Option<Analyzer>, language: Option<Language>) -> Result<Option<Analyzer>> {
    match (analyzer, language) {
        (_, None) => Ok(analyzer),
        (Some(Analyzer::Natural { .. }), _) => Ok(Some(Analyzer::Natural { language })),
        _ => Err(Error::invalid_argument("a language needs the analyzer \"natural\"")),
    }
}

impl FromStr for Analyzer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        named("analyzer", name, &Self::ALL, Self::name)
    }
}

fn named<T: Copy>(what: &str, name: &str, all: &[T], name_of: fn(T) -> &'static str) -> Result<T> {
    all.iter().copied().find(|&value| name_of(value) == name).ok_or_else(|| {
        let names: Vec<_> = all.iter().copied().map(name_of).collect();
        let (expected, hint) = (names.join(", "), nearest_hint(name, names));
        Error::invalid_argument(format!("unknown {what} {}; expected one of {expected}{hint}", quoted(name)))
    })
}

macro_rules! languages {
    ($($variant:ident $name:literal),*) => {
        /// A language that has a Snowball stemmer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Language {
            $($variant),*
        }

        impl Language {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that the API uses.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }
        }
    };
}

languages!(
    Arabic "arabic", Armenian "armenian", Basque "basque", Catalan "catalan", Czech "czech", Danish "danish",
    Dutch "dutch", English "english", Estonian "estonian", Finnish "finnish", French "french", German "german",
    Greek "greek", Hindi "hindi", Hungarian "hungarian", Indonesian "indonesian", Irish "irish", Italian "italian",
    Lithuanian "lithuanian", Nepali "nepali", Norwegian "norwegian", Persian "persian", Polish "polish",
    Portuguese "portuguese", Romanian "romanian", Russian "russian", Serbian "serbian", Spanish "spanish",
    Swedish "swedish", Tamil "tamil", Turkish "turkish", Ukrainian "ukrainian"
);

impl FromStr for Language {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        named("language", name, Self::ALL, Self::name)
    }
}
