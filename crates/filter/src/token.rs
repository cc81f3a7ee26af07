//! SQL text as a stream of tokens, each with its place in the text.

use lockstep_model::{Error, Result, quoted};
use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

/// Standard SQL's lexical rules, with names in any script.
#[derive(Debug)]
struct FilterDialect;

impl Dialect for FilterDialect {
    fn is_identifier_start(&self, next: char) -> bool {
        next.is_alphabetic() || next == '_'
    }

    fn is_identifier_part(&self, next: char) -> bool {
        next.is_alphanumeric() || next == '_'
    }

    fn supports_dollar_placeholder(&self) -> bool {
        true
    }
}

/// A line and a character in it, both from 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    line: u32,
    position: u32,
}

impl Place {
    pub fn error(self, cause: impl Into<String>) -> Error {
        self.locate(Error::invalid_argument(cause))
    }

    pub fn locate(self, error: Error) -> Error {
        match self.line {
            1 => error.at(format_args!("position {}", self.position)),
            line => error.at(format_args!("line {line}, position {}", self.position)),
        }
    }
}

impl From<Location> for Place {
    fn from(location: Location) -> Self {
        Self { line: location.line as u32, position: location.column as u32 }
    }
}

pub(crate) struct Tokens {
    /// Last first.
    left: Vec<TokenWithSpan>,
    end: Place,
}

impl Tokens {
    pub fn new(sql: &str) -> Result<Self> {
        let tokens = Tokenizer::new(&FilterDialect, sql).tokenize_with_location();
        let mut left = tokens.map_err(|error| {
            let cause: String = error.message.chars().take(200).collect();
            Place::from(error.location).error(cause)
        })?;
        let end = left.last().map_or(Location::new(1, 1), |last| last.span.end).into();
        left.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        left.reverse();
        Ok(Self { left, end })
    }

    pub fn place(&self) -> Place {
        self.left.last().map_or(self.end, |next| next.span.start.into())
    }

    pub fn peek(&self) -> &Token {
        self.left.last().map_or(&Token::EOF, |next| &next.token)
    }

    /// The token after the next.
    pub fn peek_second(&self) -> &Token {
        self.left.iter().nth_back(1).map_or(&Token::EOF, |second| &second.token)
    }

    /// Takes the next token if `meaning` has one for it.
    pub fn take_as<T>(&mut self, meaning: impl FnOnce(&Token) -> Option<T>) -> Option<T> {
        meaning(self.peek()).inspect(|_| drop(self.left.pop()))
    }

    pub fn eat(&mut self, token: &Token) -> bool {
        self.take_as(|next| (next == token).then_some(())).is_some()
    }

    pub fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.take_as(|next| is_keyword(next, keyword).then_some(())).is_some()
    }

    pub fn expect(&mut self, token: &Token) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&quoted(&token.to_string()))) }
    }

    pub fn expect_keyword(&mut self, keyword: &str) -> Result<()> {
        if self.eat_keyword(keyword) { Ok(()) } else { Err(self.expected(&keyword.to_uppercase())) }
    }

    pub fn expected(&self, what: &str) -> Error {
        self.expected_with(what, nearest_form(self.peek()))
    }

    pub fn expected_with(&self, what: &str, advice: &str) -> Error {
        let found = match self.peek() {
            Token::EOF => "the end".to_owned(),
            token => quoted(&token.to_string()),
        };
        let separator = if advice.is_empty() { "" } else { "; " };
        self.place().error(format!("expected {what}, found {found}{separator}{advice}"))
    }
}

/// What to write in place of another dialect's operator.
fn nearest_form(token: &Token) -> &'static str {
    let is_any = |words: &[&str]| words.iter().any(|word| is_keyword(token, word));
    match token {
        Token::Arrow | Token::LongArrow | Token::HashArrow | Token::HashLongArrow => "write a JSON path as meta.a[0].b",
        Token::Tilde | Token::TildeAsterisk => "use LIKE or ILIKE",
        Token::Overlap => "use AND, or array_has_any",
        Token::AtArrow => "use array_has_all",
        Token::Caret => "use power(x, y)",
        Token::ExclamationMark => "use NOT",
        _ if is_any(&["regexp", "rlike", "similar", "glob"]) => "use LIKE or ILIKE",
        _ if is_any(&["year", "month", "week", "day", "hour", "minute", "second"]) => "write as in interval '7 days'",
        _ if is_any(&["from", "for"]) => "put commas between arguments, as in substr(s, 2, 3)",
        _ if is_any(&["with", "without", "at"]) => {
            "times are in UTC; write as in TIMESTAMP '2024-05-31T12:00:00+02:00'"
        }
        _ => "",
    }
}

pub(crate) fn is_keyword(token: &Token, keyword: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword))
}
