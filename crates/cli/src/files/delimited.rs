//! Splits delimited text into records and fields.
//!
//! The `csv` crate reads any bytes as some record, so one stray quote silently swallows the lines after it.
//! Here that is a broken record, with its exact line and text.

use std::borrow::Cow;
use std::io::{self, Read};
use std::ops::Range;

use super::Origin;
use super::lines::{Lines, RECORD_BYTES, is_code_fence, text_of};

const NO_QUOTES: &str = "--no-quotes reads quotes as text";

#[derive(Default)]
pub struct Record {
    line: u64,
    text: Vec<u8>,
    spans: Vec<Span>,
    fault: Option<String>,
}

struct Span {
    range: Range<usize>,
    quoted: bool,
}

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether a double quote may enclose a field.
    pub quotes: bool,
}

impl Record {
    /// Reads the next record that holds anything into `self`, and says whether there was one.
    pub fn read(&mut self, lines: &mut Lines<impl Read>, dialect: Dialect) -> io::Result<bool> {
        loop {
            self.text.clear();
            self.spans.clear();
            if !lines.append_to(&mut self.text)? {
                return Ok(false);
            }
            self.line = lines.count;
            self.fault = self.split(lines, dialect)?;
            let blank = self.spans.iter().all(|span| self.text[span.range.clone()].trim_ascii().is_empty());
            if self.fault.is_some() || !(blank || is_code_fence(&self.text)) {
                return Ok(true);
            }
        }
    }

    /// Finds the fields, reading more lines while a quote is open. Gives what is wrong, if anything.
    fn split(&mut self, lines: &mut Lines<impl Read>, dialect: Dialect) -> io::Result<Option<String>> {
        let Dialect { delimiter, quotes } = dialect;
        let padding = |text: &[u8]| text.iter().take_while(|&&byte| byte == b' ' && byte != delimiter).count();
        let mut at = 0;
        loop {
            let opening = at + padding(&self.text[at..]);
            if quotes && self.text.get(opening) == Some(&b'"') {
                let Some(closing) = self.closing_quote(opening + 1, lines)? else {
                    let field = self.spans.len() + 1;
                    return Ok(Some(format!("the quote that opens field {field} is never closed; {NO_QUOTES}")));
                };
                self.spans.push(Span { range: opening + 1..closing, quoted: true });
                at = closing + 1 + padding(&self.text[closing + 1..]);
            } else {
                let rest = &self.text[at..];
                let end = at + memchr::memchr3(delimiter, b'\n', b'\r', rest).unwrap_or(rest.len());
                self.spans.push(Span { range: at..end, quoted: false });
                at = end;
            }
            match self.text.get(at) {
                Some(&byte) if byte == delimiter => at += 1,
                None | Some(b'\n' | b'\r') => return Ok(None),
                Some(_) => {
                    let field = self.spans.len();
                    return Ok(Some(format!(
                        "field {field} goes on after its closing quote; write a quote inside quotes twice; {NO_QUOTES}"
                    )));
                }
            }
        }
    }

    fn closing_quote(&mut self, mut at: usize, lines: &mut Lines<impl Read>) -> io::Result<Option<usize>> {
        loop {
            match memchr::memchr(b'"', &self.text[at..]).map(|offset| at + offset) {
                Some(quote) if self.text.get(quote + 1) == Some(&b'"') => at = quote + 2,
                Some(quote) => return Ok(Some(quote)),
                None => {
                    at = self.text.len();
                    if at >= RECORD_BYTES || !lines.append_to(&mut self.text)? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin { line: self.line, text: Some(&self.text) }
    }

    /// With `trim`, fields outside quotes lose the spaces around them.
    pub fn fields(&self, trim: bool) -> Result<impl ExactSizeIterator<Item = Cow<'_, str>>, String> {
        let text = text_of(&self.text)?;
        self.fault.clone().map_or(Ok(()), Err)?;
        Ok(self.spans.iter().map(move |span| match &text[span.range.clone()] {
            field if span.quoted && field.contains('"') => field.replace("\"\"", "\"").into(),
            field if !span.quoted && trim => field.trim().into(),
            field => field.into(),
        }))
    }
}
