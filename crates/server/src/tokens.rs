//! Bearer tokens and what each one grants.
//!
//! Invariant: only a token's SHA-256 digest is kept, every digest is compared in constant time, and no
//! message quotes the file or a request's credentials.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use lockstep_model::{Error, Result, check_name};
use ring::digest::{Digest, SHA256, digest};
use subtle::{ConditionallySelectable, ConstantTimeEq};

const MIN_TOKEN_BYTES: usize = 16;

/// Each role includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Read,
    Write,
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub role: Role,
    /// `None` for every table.
    tables: Option<Arc<BTreeSet<String>>>,
}

impl Grant {
    /// What every request has on a node without tokens.
    pub const EVERYTHING: Self = Self { role: Role::Admin, tables: None };

    pub fn is_limited(&self) -> bool {
        self.tables.is_some()
    }

    pub fn covers(&self, name: &str) -> bool {
        self.tables.as_ref().is_none_or(|tables| tables.contains(name))
    }

    pub fn require_unlimited(&self) -> Result<()> {
        if self.is_limited() {
            return Err(Error::permission_denied("this concerns every table, and the token is limited to some"));
        }
        Ok(())
    }
}

pub struct Tokens(Vec<(Digest, Grant)>);

impl Tokens {
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| Error::invalid_argument(error.to_string()));
        text.and_then(|text| Self::parse(&text)).map_err(|error| error.at(format!("--token-file {}", path.display())))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut tokens = Self(Vec::new());
        for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
            if !line.is_empty() && !line.starts_with('#') {
                tokens.add(line).map_err(|cause| Error::invalid_argument(format!("line {number}: {cause}")))?;
            }
        }
        if tokens.0.is_empty() {
            return Err(Error::invalid_argument("it holds no token"));
        }
        Ok(tokens)
    }

    fn add(&mut self, line: &str) -> Result<(), &'static str> {
        let (token, role, tables) = match *line.split_whitespace().collect::<Vec<_>>() {
            [token, role] => (token, role, None),
            [token, role, tables] => (token, role, Some(tables)),
            _ => return Err("expected TOKEN ROLE, or TOKEN ROLE TABLE,TABLE"),
        };
        let role = [Role::Read, Role::Write, Role::Admin].into_iter().find(|known| known.name() == role);
        let role = role.ok_or("the second word must be read, write or admin")?;
        if token.len() < MIN_TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("a token must be at least 16 printable ASCII characters");
        }
        if self.find(token.as_bytes()).is_some() {
            return Err("this token is on an earlier line too");
        }
        let tables: Option<BTreeSet<_>> = tables.map(|list| list.split(',').map(str::to_owned).collect());
        if tables.iter().flatten().any(|name| check_name("table", name).is_err()) {
            return Err("the third word must be table names with commas between them");
        }
        self.0.push((digest(&SHA256, token.as_bytes()), Grant { role, tables: tables.map(Arc::new) }));
        Ok(())
    }

    /// The grant for the value of an `Authorization` header.
    pub fn authenticate(&self, authorization: Option<&[u8]>) -> Result<Grant> {
        let scheme = b"Bearer ";
        let parts = authorization.and_then(|value| value.split_at_checked(scheme.len()));
        let Some((_, token)) = parts.filter(|(given, _)| given.eq_ignore_ascii_case(scheme)) else {
            return Err(Error::unauthenticated("this node needs a token: send \"Authorization: Bearer TOKEN\""));
        };
        self.find(token.trim_ascii())
            .cloned()
            .ok_or_else(|| Error::unauthenticated("this node does not know the token"))
    }

    fn find(&self, token: &[u8]) -> Option<&Grant> {
        let given = digest(&SHA256, token);
        let mut found = u32::MAX;
        for ((known, _), index) in self.0.iter().zip(0..) {
            found.conditional_assign(&index, known.as_ref().ct_eq(given.as_ref()));
        }
        self.0.get(found as usize).map(|(_, grant)| grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "0123456789abcdef";

    #[test]
    fn a_token_matches_only_as_a_whole() {
        let tokens = Tokens::parse(&format!("# ours\n\n{SECRET} write a,b\r\n{SECRET}0 admin\n")).unwrap();
        let grant = |header: String| tokens.authenticate(Some(header.as_bytes())).ok();
        let limited = grant(format!("bearer {SECRET}")).unwrap();
        assert_eq!((limited.role, limited.covers("b"), limited.covers("c")), (Role::Write, true, false));
        assert!(!grant(format!("Bearer {SECRET}0")).unwrap().is_limited());
        for header in [SECRET.to_owned(), format!("Basic {SECRET}"), format!("Bearer {}", &SECRET[1..]), String::new()]
        {
            assert!(grant(header).is_none());
        }
    }

    #[test]
    fn a_bad_line_is_named_and_not_quoted() {
        let twice = format!("{SECRET} read\n{SECRET} admin");
        for text in [SECRET, &format!("read {SECRET}"), &format!("{SECRET} read a,{SECRET}/"), "short read", &twice] {
            let message = Tokens::parse(text).err().unwrap().message;
            assert!(message.starts_with("line ") && !message.contains(SECRET), "{message}");
        }
        assert!(Tokens::parse("# none").is_err());
    }
}
