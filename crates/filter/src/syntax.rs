//! The syntax tree: what the text says, before its names are looked up.

use lockstep_model::Value;

use crate::expr::{Arithmetic, Comparison, Junction};
use crate::json::Step;
use crate::token::Place;

pub(crate) struct Node {
    pub place: Place,
    pub syntax: Syntax,
}

pub(crate) enum Syntax {
    Literal(Value),
    Parameter(String),
    /// A column, then a path in it.
    Name(String, Vec<Step>),
    List(Vec<Node>),
    /// Also `||`, `extract` and `IS DISTINCT FROM`.
    Call(String, Vec<Node>),
    /// To the type of this name. `DATE '…'` and the like are casts too.
    Cast(Box<Node>, String),
    /// What is compared with each `WHEN`, if they are not conditions; the `WHEN`s with their `THEN`s; the `ELSE`.
    Case(Option<Box<Node>>, Vec<(Node, Node)>, Option<Box<Node>>),
    Arithmetic(Box<Node>, Vec<(Arithmetic, Node)>),
    Not(Box<Node>),
    Join(Junction, Vec<Node>),
    /// `IS TRUE`, `IS FALSE` or, for `None`, `IS NULL`.
    Is(Box<Node>, Option<bool>),
    /// All of the comparisons.
    Compare(Box<Node>, Vec<(Comparison, Node)>),
    In(Box<Node>, Vec<Node>),
    Like {
        subject: Box<Node>,
        pattern: Box<Node>,
        escape: Option<char>,
        ignores_case: bool,
    },
}

/// The names of the calls that are written as operators.
pub(crate) const CONCAT: &str = "||";
pub(crate) const DISTINCT: &str = "is distinct from";
