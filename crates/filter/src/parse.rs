//! The grammar, by recursive descent over `sqlparser`'s tokens.
//!
//! `sqlparser`'s own parser knows all of SQL: it backtracks, builds a chain of operators as a tree as deep as
//! the chain is long, and gives a meaning to words such as `user` and `interval` that are fine column names.
//!
//! Invariant: each token is read once, chains are lists, and only nesting recurses, which is limited.

use lockstep_model::{Result, Value, limits, quoted};
use sqlparser::tokenizer::Token;

use crate::Scalar;
use crate::expr::{Arithmetic, Comparison, Junction};
use crate::json::Step;
use crate::syntax::{CONCAT, DISTINCT, Node, Syntax};
use crate::token::{Place, Tokens, is_keyword};

/// Words that name a column only in double quotes.
const RESERVED: [&str; 7] = ["and", "or", "not", "in", "is", "like", "between"];
/// Words that can follow a column, and are taken for keywords only there.
const FOLLOWERS: [&str; 7] = ["ilike", "escape", "then", "else", "end", "as", "from"];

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
        if self.tokens.eat_keyword("distinct") {
            return self.distinct_from(subject, negated);
        }
        let Some(value) = self.tokens.take_as(constant) else {
            return Err(self.tokens.expected("NULL, TRUE, FALSE or DISTINCT FROM"));
        };
        Ok(negate_if(negated, subject.place, Syntax::Is(subject.into(), Scalar::from(&value).truth())))
    }

    fn distinct_from(&mut self, subject: Node, negated: bool) -> Result<Node> {
        self.tokens.expect_keyword("from")?;
        Ok(negate_if(negated, subject.place, Syntax::Call(DISTINCT.into(), vec![subject, self.comparison()?])))
    }

    fn comparison(&mut self) -> Result<Node> {
        self.concatenation().and_then(|subject| self.test_of(subject))
    }

    fn test_of(&mut self, subject: Node) -> Result<Node> {
        let place = subject.place;
        if let Some(comparison) = self.tokens.take_as(comparison) {
            let syntax = Syntax::Compare(subject.into(), vec![(comparison, self.concatenation()?)]);
            return Ok(Node { place, syntax });
        }
        let negated = self.tokens.eat_keyword("not");
        let ignores_case = self.tokens.eat_keyword("ilike");
        let syntax = if ignores_case || self.tokens.eat_keyword("like") {
            let (subject, pattern) = (subject.into(), self.concatenation()?.into());
            Syntax::Like { subject, pattern, escape: self.escape()?, ignores_case }
        } else if self.tokens.eat_keyword("between") {
            Syntax::Compare(subject.into(), self.bounds()?)
        } else if self.tokens.eat_keyword("in") {
            Syntax::In(subject.into(), self.members()?)
        } else if negated {
            return Err(self.tokens.expected("IN, LIKE, ILIKE or BETWEEN"));
        } else {
            return Ok(subject);
        };
        Ok(negate_if(negated, place, syntax))
    }

    fn bounds(&mut self) -> Result<Vec<(Comparison, Node)>> {
        let low = self.concatenation()?;
        self.tokens.expect_keyword("and")?;
        Ok(vec![(Comparison::Ge, low), (Comparison::Le, self.concatenation()?)])
    }

    fn members(&mut self) -> Result<Vec<Node>> {
        match self.tokens.peek() {
            Token::Placeholder(_) | Token::LBracket => Ok(vec![self.primary()?]),
            Token::Word(_) => Err(self.tokens.expected_with("\"(\"", "for a list column, use array_contains(list, x)")),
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

    fn concatenation(&mut self) -> Result<Node> {
        let first = self.sum()?;
        if self.tokens.peek() != &Token::StringConcat {
            return Ok(first);
        }
        let (place, mut parts) = (first.place, vec![first]);
        while self.tokens.eat(&Token::StringConcat) {
            parts.push(self.sum()?);
        }
        Ok(Node { place, syntax: Syntax::Call(CONCAT.into(), parts) })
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
        let Some(sign) = self.tokens.take_as(additive) else { return self.primary().and_then(|node| self.cast(node)) };
        let syntax = match self.tokens.take_as(digits) {
            // Read with its sign, since the least integer has no positive counterpart.
            Some(digits) if sign == Arithmetic::Subtract => number(&format!("-{digits}"), place)?,
            Some(digits) => number(&digits, place)?,
            None => {
                let zero = Node { place, syntax: Syntax::Literal(Value::Int(0)) };
                Syntax::Arithmetic(zero.into(), vec![(sign, self.operand_of_prefix(Self::signed)?)])
            }
        };
        self.cast(Node { place, syntax })
    }

    /// `node`, with the `::type` that may follow it. A second one needs parentheses, since it makes the tree deeper.
    fn cast(&mut self, node: Node) -> Result<Node> {
        if !self.tokens.eat(&Token::DoubleColon) {
            return Ok(node);
        }
        Ok(Node { place: node.place, syntax: Syntax::Cast(node.into(), self.type_name()?) })
    }

    fn type_name(&mut self) -> Result<String> {
        let name = self.tokens.take_as(word).ok_or_else(|| self.tokens.expected("a type"))?;
        if name.eq_ignore_ascii_case("double") {
            self.tokens.eat_keyword("precision");
        }
        if self.tokens.peek() == &Token::LParen {
            return Err(self.tokens.place().error("a type has no size; use text, bigint or double"));
        }
        Ok(name)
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

    /// All that starts with a word. `date`, `case` and the like are keywords only where a column could not stand.
    fn named(&mut self) -> Result<Syntax> {
        let next_is = |keywords: &[&str]| keywords.iter().any(|keyword| is_keyword(self.tokens.peek(), keyword));
        let (reserved, second) = (next_is(&RESERVED), self.tokens.peek_second());
        let is_case = next_is(&["case"]) && starts_operand(second);
        let is_typed_constant = next_is(&["date", "timestamp", "timestamptz", "interval"])
            && matches!(second, Token::SingleQuotedString(_) | Token::Placeholder(_));
        if next_is(&["interval"]) && matches!(second, Token::Number(..)) {
            return Err(self.tokens.place().error("an interval goes in quotes, as in interval '7 days'"));
        }
        let Some(name) = self.tokens.take_as(|token| word(token).filter(|_| !reserved)) else {
            return Err(self.tokens.expected("a column or a value"));
        };
        if is_case {
            self.case()
        } else if is_typed_constant {
            self.primary().map(|text| Syntax::Cast(text.into(), name))
        } else if self.tokens.eat(&Token::LParen) {
            self.call(name)
        } else if name.eq_ignore_ascii_case("array") && self.tokens.eat(&Token::LBracket) {
            self.list(&Token::RBracket).map(Syntax::List)
        } else {
            self.path().map(|path| Syntax::Name(name, path))
        }
    }

    fn path(&mut self) -> Result<Vec<Step>> {
        let mut path = Vec::new();
        loop {
            if self.tokens.eat(&Token::Period) {
                path.push(Step::Key(self.tokens.take_as(word).ok_or_else(|| self.tokens.expected("a key"))?));
            } else if self.tokens.eat(&Token::LBracket) {
                let step = self.tokens.take_as(|token| match token {
                    Token::Mul => Some(Step::Every),
                    _ => digits(token)?.parse().ok().map(Step::Index),
                });
                path.push(step.ok_or_else(|| self.tokens.expected("a position from 0, or *"))?);
                self.tokens.expect(&Token::RBracket)?;
            } else {
                return Ok(path);
            }
        }
    }

    /// What follows a name and its opening parenthesis.
    fn call(&mut self, name: String) -> Result<Syntax> {
        if name.eq_ignore_ascii_case("cast") || name.eq_ignore_ascii_case("try_cast") {
            let subject = self.nested(Self::or)?;
            self.tokens.expect_keyword("as")?;
            let cast = Syntax::Cast(subject.into(), self.type_name()?);
            return self.tokens.expect(&Token::RParen).map(|()| cast);
        }
        let has_side = ["both", "leading", "trailing"].iter().any(|side| is_keyword(self.tokens.peek(), side));
        if has_side && matches!(self.tokens.peek_second(), Token::SingleQuotedString(_)) {
            return Err(self.tokens.place().error("write trim(s, 'x'), ltrim(s, 'x') or rtrim(s, 'x')"));
        }
        let mut arguments = Vec::new();
        if name.eq_ignore_ascii_case("extract") {
            let place = self.tokens.place();
            let unit = self.tokens.take_as(word).ok_or_else(|| self.tokens.expected("a unit such as year"))?;
            arguments.push(Node { place, syntax: Syntax::Literal(unit.into()) });
            self.tokens.expect_keyword("from")?;
        }
        arguments.append(&mut self.list(&Token::RParen)?);
        Ok(Syntax::Call(name, arguments))
    }

    fn case(&mut self) -> Result<Syntax> {
        let has_subject = !is_keyword(self.tokens.peek(), "when");
        let subject = has_subject.then(|| self.nested(Self::or)).transpose()?;
        let mut branches = Vec::new();
        while branches.is_empty() || is_keyword(self.tokens.peek(), "when") {
            self.tokens.expect_keyword("when")?;
            let when = self.nested(Self::or)?;
            self.tokens.expect_keyword("then")?;
            branches.push((when, self.nested(Self::or)?));
        }
        let otherwise = self.tokens.eat_keyword("else").then(|| self.nested(Self::or)).transpose()?;
        self.tokens.expect_keyword("end")?;
        Ok(Syntax::Case(subject.map(Box::new), branches, otherwise.map(Box::new)))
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

fn starts_operand(token: &Token) -> bool {
    match token {
        Token::Word(_) => !RESERVED.iter().chain(&FOLLOWERS).any(|keyword| is_keyword(token, keyword)),
        _ => matches!(token, Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::LParen),
    }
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
    let number = Value::parse_integer(text).or_else(|| Some(Scalar::parse_float(text)?.into_value()));
    number.map(Syntax::Literal).ok_or_else(|| place.error(format!("{} is not a finite number", quoted(text))))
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
