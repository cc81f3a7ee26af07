//! The Snowball stemmer of each language.

use std::borrow::Cow;

use frostem::{Algorithm, Stemmer};
use lockstep_model::Language;

use super::folding::without_accents;

/// Anything longer is not a word of any language, and a stemmer's cost can grow with the square of the length.
const LONGEST_STEMMED: usize = 128;

pub(super) fn stem(language: Language, word: &str) -> Cow<'_, str> {
    match Algorithm::from_name(language.name()) {
        _ if word.len() > LONGEST_STEMMED => word.into(),
        // This stemmer alone knows no accents, and would take the `é` of `résumés` for a consonant.
        Ok(Algorithm::English) if !word.is_ascii() => {
            Stemmer::new(Algorithm::English).stem(&without_accents(word)).into_owned().into()
        }
        Ok(algorithm) => Stemmer::new(algorithm).stem(word),
        Err(_) => word.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_language_has_its_stemmer() {
        for language in Language::ALL {
            assert_eq!(Algorithm::from_name(language.name()).map(Algorithm::name).ok(), Some(language.name()));
        }
    }
}
