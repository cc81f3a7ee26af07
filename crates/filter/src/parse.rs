//! The grammar of a filter, by recursive descent over `sqlparser`'s tokens.
//!
//! `sqlparser`'s own parser knows all of SQL: it backtracks, builds a chain of operators as a tree as deep as
//! the chain is long, and gives a meaning to words such as `user` and `interval` that are fine column names.
//!
//! Invariant: each token is read once, chains are lists, and only nesting recurses, which is limited.

use lockstep_model::{Result, Value, limits, quoted};
use sqlparser::tokenizer::Token;

use crate::Scalar;
use crate::expr::{Arithmetic, Comparison, Junction};
use crate::token::{Place, Tokens, is_keyword};

/// Words that name a column only in double quotes.
const RESERVED: [&str; 7] = ["and", "or", "not", "in", "is", "like", "between"];

pub(crate) struct Node {
    pub place: Place,
    pub syntax: Syntax,
}

pub(crate) enum Syntax {
    Literal(Value),
    Parameter(String),
    /// A column, then the keys of a path.
    Name(Vec<String>),
    List(Vec<Node>),
    Call(String, Vec<Node>),
    Arithmetic(Box<Node>, Vec<(Arithmetic, Node)>),
    Not(Box<Node>),
    Join(Junction, Vec<Node>),
    /// `IS TRUE`, `IS FALSE` or, for `None`, `IS NULL`.
    Is(Box<Node>, Option<bool>),
    /// All of the comparisons.
    Compare(Box<Node>, Vec<(Comparison, Node)>),
    In(Box<Node>, Vec<Node>),
    Like(Box<Node>, Box<Node>, Option<char>),
}

pub(crate) fn parse(sql: &str) -> Result<Node> {
    let mut parser = Parser { tokens: Tokens::new(sql)?, depth: 0 };
    let node = parser.or()?;
    match parser.tokens.peek() {
        Token::EOF => Ok(node),
        _ => Err(parser.tokens.expected("an operator or the end")),
    }
}

struct Parser {
    tokens: Tokens,
    depth: usize,
}

type Rule = fn(&mut Parser) -> Result<Node>;

impl Parser {
    fn or(&mut self) -> Result<Node> {
        self.join(Junction::Or, "or", |parser| parser.join(Junction::And, "and", Self::not))
    }

    fn join(&mut self, junction: Junction, keyword: &str, part: Rule) -> Result<Node> {
        let first = part(self)?;
        if !is_keyword(self.tokens.peek(), keyword) {
            return Ok(first);
        }
        let (place, mut parts) = (first.place, vec![first]);
        while self.tokens.eat_keyword(keyword) {
            parts.push(part(self)?);
        }
        Ok(Node { place, syntax: Syntax::Join(junction, parts) })
    }

    fn not(&mut self) -> Result<Node> {
        let place = self.tokens.place();
        if !self.tokens.eat_keyword("not") {
            return self.is();
        }
        Ok(Node { place, syntax: Syntax::Not(self.operand_of_prefix(Self::not)?.into()) })
    }

    fn is(&mut self) -> Result<Node> {
        let subject = self.comparison()?;
        if !self.tokens.eat_keyword("is") {
            return Ok(subject);
        }
        let negated = self.tokens.eat_keyword("not");
        let Some(value) = self.tokens.take_as(constant) else {
            return Err(self.tokens.expected("NULL, TRUE or FALSE"));
        };
        Ok(negate_if(negated, subject.place, Syntax::Is(subject.into(), Scalar::from(&value).truth())))
    }

    fn comparison(&mut self) -> Result<Node> {
        let subject = self.sum()?;
        let place = subject.place;
        if let Some(comparison) = self.tokens.take_as(comparison) {
            return Ok(Node { place, syntax: Syntax::Compare(subject.into(), vec![(comparison, self.sum()?)]) });
        }
        let negated = self.tokens.eat_keyword("not");
        let syntax = if self.tokens.eat_keyword("between") {
            Syntax::Compare(subject.into(), self.bounds()?)
        } else if self.tokens.eat_keyword("in") {
            Syntax::In(subject.into(), self.members()?)
        } else if self.tokens.eat_keyword("like") {
            Syntax::Like(subject.into(), self.sum()?.into(), self.escape()?)
        } else if negated {
            return Err(self.tokens.expected("IN, LIKE or BETWEEN"));
        } else {
            return Ok(subject);
        };
        Ok(negate_if(negated, place, syntax))
    }

    fn bounds(&mut self) -> Result<Vec<(Comparison, Node)>> {
        let low = self.sum()?;
        if !self.tokens.eat_keyword("and") {
            return Err(self.tokens.expected("AND"));
        }
        Ok(vec![(Comparison::Ge, low), (Comparison::Le, self.sum()?)])
    }

    fn members(&mut self) -> Result<Vec<Node>> {
        match self.tokens.peek() {
            Token::Placeholder(_) | Token::LBracket => Ok(vec![self.primary()?]),
            _ => self.tokens.expect(&Token::LParen).and_then(|()| self.list(&Token::RParen)),
        }
    }

    fn escape(&mut self) -> Result<Option<char>> {
        if !self.tokens.eat_keyword("escape") {
            return Ok(Some('\\'));
        }
        let escape = self.tokens.take_as(|token| match token {
            Token::SingleQuotedString(text) if text.chars().nth(1).is_none() => Some(text.chars().next()),
            _ => None,
        });
        escape.ok_or_else(|| self.tokens.expected("one character in quotes"))
    }

    fn sum(&mut self) -> Result<Node> {
        self.chain(additive, |parser| parser.chain(multiplicative, Self::signed))
    }

    fn chain(&mut self, operator: fn(&Token) -> Option<Arithmetic>, operand: Rule) -> Result<Node> {
        let (first, mut rest) = (operand(self)?, Vec::new());
        while let Some(operator) = self.tokens.take_as(operator) {
            rest.push((operator, operand(self)?));
        }
        let place = first.place;
        Ok(if rest.is_empty() { first } else { Node { place, syntax: Syntax::Arithmetic(first.into(), rest) } })
    }

    fn signed(&mut self) -> Result<Node> {
        let place = self.tokens.place();
        let Some(sign) = self.tokens.take_as(additive) else { return self.primary() };
        let syntax = match self.tokens.take_as(digits) {
            // Read with its sign, since the least integer has no positive counterpart.
            Some(digits) if sign == Arithmetic::Subtract => number(&format!("-{digits}"), place)?,
            Some(digits) => number(&digits, place)?,
            None => {
                let zero = Node { place, syntax: Syntax::Literal(Value::Int(0)) };
                Syntax::Arithmetic(zero.into(), vec![(sign, self.operand_of_prefix(Self::signed)?)])
            }
        };
        Ok(Node { place, syntax })
    }

    fn primary(&mut self) -> Result<Node> {
        let place = self.tokens.place();
        let syntax = if self.tokens.eat(&Token::LParen) {
            match <[Node; 1]>::try_from(self.list(&Token::RParen)?) {
                Ok([inner]) => return Ok(inner),
                Err(members) => Syntax::List(members),
            }
        } else if self.tokens.eat(&Token::LBracket) {
            Syntax::List(self.list(&Token::RBracket)?)
        } else if let Some(leaf) = self.tokens.take_as(|token| leaf(token, place)) {
            leaf?
        } else {
            self.named()?
        };
        Ok(Node { place, syntax })
    }

    /// A column, a path, a call or `ARRAY[…]`.
    fn named(&mut self) -> Result<Syntax> {
        let reserved = RESERVED.iter().any(|keyword| is_keyword(self.tokens.peek(), keyword));
        let Some(name) = self.tokens.take_as(|token| word(token).filter(|_| !reserved)) else {
            return Err(self.tokens.expected("a column or a value"));
        };
        if self.tokens.eat(&Token::LParen) {
            return Ok(Syntax::Call(name, self.list(&Token::RParen)?));
        }
        if name.eq_ignore_ascii_case("array") && self.tokens.eat(&Token::LBracket) {
            return Ok(Syntax::List(self.list(&Token::RBracket)?));
        }
        let mut names = vec![name];
        while self.tokens.eat(&Token::Period) {
            names.push(self.tokens.take_as(word).ok_or_else(|| self.tokens.expected("a key"))?);
        }
        Ok(Syntax::Name(names))
    }

    /// Expressions with commas between them, up to and including `close`.
    fn list(&mut self, close: &Token) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        if self.tokens.eat(close) {
            return Ok(nodes);
        }
        loop {
            nodes.push(self.nested(Self::or)?);
            if !self.tokens.eat(&Token::Comma) {
                return self.tokens.expect(close).map(|()| nodes);
            }
        }
    }

    /// `NOT (…)` and `-(…)` are one level, not two.
    fn operand_of_prefix(&mut self, rule: Rule) -> Result<Node> {
        if self.tokens.peek() == &Token::LParen { rule(self) } else { self.nested(rule) }
    }

    fn nested(&mut self, rule: Rule) -> Result<Node> {
        if self.depth == limits::FILTER_DEPTH {
            return Err(self.tokens.place().error(format!("nested more than {} levels deep", limits::FILTER_DEPTH)));
        }
        self.depth += 1;
        let node = rule(self);
        self.depth -= 1;
        node
    }
}

fn negate_if(negated: bool, place: Place, syntax: Syntax) -> Node {
    let node = Node { place, syntax };
    if negated { Node { place, syntax: Syntax::Not(node.into()) } } else { node }
}

fn leaf(token: &Token, place: Place) -> Option<Result<Syntax>> {
    Some(match token {
        Token::Number(..) => number(&digits(token)?, place),
        Token::SingleQuotedString(text) => Ok(Syntax::Literal(text.as_str().into())),
        Token::HexStringLiteral(digits) => {
            let bytes = hex(digits).ok_or_else(|| place.error("expected pairs of hexadecimal digits"));
            bytes.map(|bytes| Syntax::Literal(Value::Binary(bytes)))
        }
        Token::Placeholder(name) => Ok(Syntax::Parameter(name.strip_prefix('$')?.to_owned())),
        _ => Ok(Syntax::Literal(constant(token)?)),
    })
}

fn number(text: &str, place: Place) -> Result<Syntax> {
    let number = Scalar::parse_number(text).map(|number| Syntax::Literal(number.into_value()));
    number.ok_or_else(|| place.error(format!("{} is not a finite number", quoted(text))))
}

fn hex(digits: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    digits.as_bytes().chunks(2).map(|pair| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8)).collect()
}

fn digits(token: &Token) -> Option<String> {
    if let Token::Number(digits, false) = token { Some(digits.clone()) } else { None }
}

fn word(token: &Token) -> Option<String> {
    if let Token::Word(word) = token { Some(word.value.clone()) } else { None }
}

fn constant(token: &Token) -> Option<Value> {
    let constants = [("null", Value::Null), ("true", Value::Bool(true)), ("false", Value::Bool(false))];
    constants.into_iter().find(|(keyword, _)| is_keyword(token, keyword)).map(|(_, value)| value)
}

fn comparison(token: &Token) -> Option<Comparison> {
    Some(match token {
        Token::Eq | Token::DoubleEq => Comparison::Eq,
        Token::Neq => Comparison::Ne,
        Token::Lt => Comparison::Lt,
        Token::LtEq => Comparison::Le,
        Token::Gt => Comparison::Gt,
        Token::GtEq => Comparison::Ge,
        _ => return None,
    })
}

fn additive(token: &Token) -> Option<Arithmetic> {
    match token {
        Token::Plus => Some(Arithmetic::Add),
        Token::Minus => Some(Arithmetic::Subtract),
        _ => None,
    }
}

fn multiplicative(token: &Token) -> Option<Arithmetic> {
    match token {
        Token::Mul => Some(Arithmetic::Multiply),
        Token::Div => Some(Arithmetic::Divide),
        Token::Mod => Some(Arithmetic::Remainder),
        _ => None,
    }
}
