//! Binds what is true or false: comparisons, `IN`, `LIKE`, and the logic that joins them.

use std::collections::BTreeMap;

use lockstep_model::{Result, Value};

use super::Binder;
use super::types::{Operand, Type};
use crate::expr::{Comparison, Expr, Field, Junction, Set};
use crate::function::{Function, fold_case};
use crate::like::Pattern;
use crate::row;
use crate::syntax::{Node, Syntax};

impl Binder<'_> {
    pub fn predicate(&mut self, node: &Node) -> Result<Expr> {
        let operand = self.operand(node)?;
        match operand.ty {
            Type::Null => Ok(operand.expr),
            Type::Bool if !matches!(operand.expr, Expr::Field(_)) => Ok(operand.expr),
            Type::Bool | Type::Json => Ok(Expr::Compare(
                operand.expr.into(),
                Junction::And,
                vec![(Comparison::Eq, Expr::Literal(true.into()))],
            )),
            other => Err(node.place.error(format!("expected a condition, found {}", other.name()))),
        }
    }

    pub(super) fn test(&mut self, node: &Node) -> Result<Expr> {
        match &node.syntax {
            Syntax::Not(inner) => self.predicate(inner).map(|inner| Expr::Not(inner.into())),
            Syntax::Join(junction, parts) => self.join(*junction, parts),
            Syntax::Is(inner, Some(truth)) => self.predicate(inner).map(|inner| Expr::Is(inner.into(), *truth)),
            Syntax::Is(inner, None) => self.operand(inner).map(|inner| Expr::IsNull(inner.expr.into())),
            Syntax::Compare(subject, operands) => self.compare(subject, operands),
            Syntax::In(subject, members) if let Syntax::List(subjects) = &subject.syntax => self
                .needs_second_level("a row of values", subject.place)
                .and_then(|()| self.row_membership(subjects, members)),
            Syntax::In(subject, members) => self.membership(subject, members),
            Syntax::Like { subject, pattern, escape, ignores_case } => {
                self.like(subject, pattern, *escape, *ignores_case)
            }
            _ => self.predicate(node),
        }
    }

    fn join(&mut self, junction: Junction, nodes: &[Node]) -> Result<Expr> {
        let parts = nodes.iter().map(|node| self.predicate(node)).collect::<Result<_>>()?;
        Ok(Expr::Join(junction, if junction == Junction::Or { gather_equalities(parts) } else { parts }))
    }

    fn compare(&mut self, subject: &Node, nodes: &[(Comparison, Node)]) -> Result<Expr> {
        let (mut subject, level) = (self.operand(subject)?, self.table.level);
        let mut operands = Vec::new();
        for (comparison, node) in nodes {
            let operand = self.operand(node)?;
            subject.adapt_to(operand.ty, level)?;
            operands.push((*comparison, operand));
        }
        let checked = operands.into_iter().map(|(by, operand)| Ok((by, operand.comparable_with(subject.ty, level)?)));
        let mut operands: Vec<_> = checked.collect::<Result<_>>()?;
        if let (Expr::Literal(_), [(comparison, operand)]) = (&subject.expr, &mut operands[..]) {
            *comparison = comparison.mirrored();
            std::mem::swap(&mut subject.expr, operand);
        }
        Ok(Expr::Compare(subject.expr.into(), Junction::And, operands))
    }

    fn membership(&mut self, subject: &Node, members: &[Node]) -> Result<Expr> {
        let subject = self.operand(subject)?;
        let (constants, others) = self.members(members, subject.ty)?;
        Ok(if !others.is_empty() {
            let members = constants.into_iter().map(Expr::Literal).chain(others);
            Expr::Compare(subject.expr.into(), Junction::Or, members.map(|member| (Comparison::Eq, member)).collect())
        } else if constants.is_empty() {
            Expr::Literal(false.into())
        } else {
            Expr::In(subject.expr.into(), Set::new(constants))
        })
    }

    /// The constants among `nodes`, lists spread out, and the other expressions.
    pub(super) fn members(&mut self, nodes: &[Node], ty: Type) -> Result<(Vec<Value>, Vec<Expr>)> {
        let (mut constants, mut others) = (Vec::new(), Vec::new());
        let level = self.table.level;
        let mut add = |operand: Operand| {
            operand.comparable_with(ty, level).map(|member| match member {
                Expr::Literal(value) => constants.push(value),
                other => others.push(other),
            })
        };
        for node in nodes {
            match &node.syntax {
                Syntax::List(members) => members.iter().try_for_each(|member| add(self.operand(member)?))?,
                Syntax::Parameter(name) => {
                    let values = match self.parameter(name, node.place)? {
                        Value::List(values) => values,
                        value => vec![value],
                    };
                    values.into_iter().try_for_each(|value| add(self.literal(value, node.place)?))?;
                }
                _ => add(self.operand(node)?)?,
            }
        }
        Ok((constants, others))
    }

    fn row_membership(&mut self, subjects: &[Node], members: &[Node]) -> Result<Expr> {
        let (subjects, mut rows) = (self.operands(subjects)?, Vec::new());
        for member in members {
            let refuse = || member.place.error(format!("expected {} constants in parentheses", subjects.len()));
            let values = match &member.syntax {
                Syntax::List(values) if values.len() == subjects.len() => self.operands(values)?,
                _ => return Err(refuse()),
            };
            let constant =
                |(value, subject): (Operand, &Operand)| match value.comparable_with(subject.ty, self.table.level)? {
                    Expr::Literal(value) => Ok(value),
                    _ => Err(refuse()),
                };
            rows.push(values.into_iter().zip(&subjects).map(constant).collect::<Result<Vec<_>>>()?);
        }
        rows.sort_unstable();
        Ok(Expr::RowIn(subjects.into_iter().map(|subject| subject.expr).collect(), rows))
    }

    fn like(&mut self, subject: &Node, pattern: &Node, escape: Option<char>, ignores_case: bool) -> Result<Expr> {
        if ignores_case {
            self.needs_second_level("ILIKE", subject.place)?;
        }
        let escape = if ignores_case { escape.map(fold_case) } else { escape };
        let mut text = |node| {
            let text = self.operand(node)?.expect(&[Type::String])?.expr;
            Result::<Expr>::Ok(if ignores_case { row::fold(Expr::Call(Function::FoldCase, vec![text])) } else { text })
        };
        let subject = text(subject)?.into();
        match text(pattern)? {
            Expr::Literal(Value::String(text)) => Pattern::new(&text, escape)
                .map(|compiled| Expr::Like(subject, compiled))
                .ok_or_else(|| pattern.place.error("the pattern ends in its escape character")),
            other => Ok(Expr::LikeEach(subject, other.into(), escape)),
        }
    }
}

/// Turns `a = 1 OR a = 2 OR …` into `a IN (1, 2, …)`, which costs a search for each row instead of a pass for each part.
fn gather_equalities(parts: Vec<Expr>) -> Vec<Expr> {
    let (mut sets, mut others) = (BTreeMap::<Field, Vec<Value>>::new(), Vec::new());
    for part in parts {
        if let Expr::Compare(subject, _, operands) = &part
            && let (Expr::Field(field), [(Comparison::Eq, Expr::Literal(value))]) = (&**subject, &operands[..])
        {
            sets.entry(field.clone()).or_default().push(value.clone());
        } else {
            others.push(part);
        }
    }
    sets.into_iter()
        .map(|(field, values)| Expr::In(Expr::Field(field).into(), Set::new(values)))
        .chain(others)
        .collect()
}
