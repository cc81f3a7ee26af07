//! Finds the table in a CSV or TSV file: its delimiter, its header, and where its rows end.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{Cursor, Read};

use anyhow::{Result, bail, ensure};
use lockstep_model::quoted;

use super::delimited::{Dialect, Record};
use super::lines::Lines;
use super::{Cell, Event, Field, Sink};
use crate::spelling::{column_name, same_name};

const SAMPLE_BYTES: u64 = 1 << 20;
const SAMPLE_RECORDS: usize = 200;
/// In rising order of preference, when two fit equally.
const DELIMITERS: [u8; 4] = *b"|,;\t";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Reading CSV")]
pub struct CsvOptions {
    /// One character, or "tab" [default: detected among , ; | and tab]
    #[arg(long, value_name = "CHAR", value_parser = delimiter)]
    pub delimiter: Option<u8>,
    /// The number of lines above the header [default: detected]
    #[arg(long, value_name = "N")]
    pub skip: Option<u64>,
    /// The number of rows to leave out at the end, such as totals
    #[arg(long, value_name = "N")]
    pub footer: Option<u8>,
    /// Column names, for a file without a header
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Text that means NULL in every column, besides an empty field
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub null: Vec<String>,
    /// Read the fields that a short row lacks as NULL
    #[arg(long)]
    pub short_rows: bool,
    /// Read double quotes as text, as in TSV files that never quote a field
    #[arg(long)]
    pub no_quotes: bool,
    /// Keep the spaces around fields that have no quotes
    #[arg(long)]
    pub keep_spaces: bool,
    /// Keep headings as they are, where "Unit Price" would become unit_price
    #[arg(long)]
    pub keep_names: bool,
    /// Names that the header is expected to hold. They tell it from the lines above it.
    #[arg(skip)]
    pub expected: Vec<String>,
}

impl CsvOptions {
    fn dialect(&self, delimiter: u8) -> Dialect {
        Dialect { delimiter, quotes: !self.no_quotes }
    }
}

fn delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !matches!(byte, b'"' | b'\n' | b'\r') => Ok(byte),
        _ => Err("expected one ASCII character, or \"tab\"".into()),
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub delimiter: u8,
    /// The lines above the header.
    pub skipped: u64,
}

pub fn read(mut text: impl Read, options: &CsvOptions, sink: Sink) -> Result<Layout> {
    let mut sample = Vec::new();
    text.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    let layout = find_layout(&sample, options)?;
    let mut lines = after(Cursor::new(sample).chain(text), layout.skipped)?;
    let (mut record, dialect) = (Record::default(), options.dialect(layout.delimiter));
    let mut headings = options.columns.clone();
    if headings.is_empty() && record.read(&mut lines, dialect)? {
        match record.fields(true) {
            Ok(fields) => headings.extend(fields.map(|field| field.trim().to_owned())),
            Err(why) => bail!("the header on line {} is broken: {why}", record.origin().line),
        }
    }
    let rows = Rows { names: names(&headings, options)?, headings, options };
    let stated = rows.names.iter().zip(&rows.headings).filter(|(_, heading)| !heading.is_empty());
    let columns: Vec<_> = stated.map(|(name, _)| (name.clone(), None)).collect();
    sink(Event::Columns { columns: &columns, text: record.origin().text })?;

    // The last records are held back until it is known that they are the last.
    let mut held = VecDeque::new();
    while record.read(&mut lines, dialect)? {
        held.push_back(std::mem::take(&mut record));
        if held.len() > options.footer.map_or(1, usize::from) {
            record = held.pop_front().unwrap_or_default();
            rows.emit(&record, false, sink)?;
        }
    }
    if let (None, Some(last)) = (options.footer, held.front()) {
        rows.emit(last, true, sink)?;
    }
    Ok(layout)
}

fn after<R: Read>(text: R, skipped: u64) -> Result<Lines<R>> {
    let mut lines = Lines::new(text);
    while lines.count < skipped && lines.append_to(&mut Vec::new())? {}
    Ok(lines)
}

fn names(headings: &[String], options: &CsvOptions) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    for (index, heading) in headings.iter().enumerate() {
        let name = match heading.as_str() {
            "" => format!("column_{}", index + 1),
            _ if options.keep_names || !options.columns.is_empty() => heading.clone(),
            _ => column_name(heading),
        };
        let advice = "name the columns with --columns, and pass over the header with --skip";
        ensure!(!names.contains(&name), "the header has two columns named {}; {advice}", quoted(&name));
        names.push(name);
    }
    Ok(names)
}

struct Rows<'a> {
    headings: Vec<String>,
    names: Vec<String>,
    options: &'a CsvOptions,
}

impl Rows<'_> {
    fn emit(&self, record: &Record, is_last: bool, sink: Sink) -> Result<()> {
        match self.fields(record) {
            Ok(fields) if self.repeats_header(&fields) => Ok(()),
            Ok(fields) if is_last && is_totals(&fields) => {
                let why = "this looks like a row of totals; leave it out with --footer 1, or load it with --footer 0";
                sink(Event::Broken(record.origin(), why.into()))
            }
            Ok(fields) => sink(Event::Record(record.origin(), &fields)),
            Err(why) => sink(Event::Broken(record.origin(), why)),
        }
    }

    fn fields<'r>(&'r self, record: &'r Record) -> Result<Vec<Field<'r>>, String> {
        let mut texts = record.fields(!self.options.keep_spaces)?;
        let (found, expected) = (texts.len(), self.names.len());
        let mut fields = Vec::with_capacity(expected);
        for (name, heading) in self.names.iter().zip(&self.headings) {
            let cell = match texts.next() {
                Some(text) if text.is_empty() || self.options.null.iter().any(|null| *null == text) => Cell::Null,
                Some(text) => Cell::Text(without_formula(text)),
                None if self.options.short_rows || heading.is_empty() => Cell::Null,
                None => {
                    return Err(format!(
                        "expected {expected} fields, found {found}; --short-rows reads the rest as NULL"
                    ));
                }
            };
            if cell != Cell::Null || !heading.is_empty() {
                fields.push((Cow::Borrowed(name.as_str()), cell));
            }
        }
        if texts.any(|text| !text.is_empty()) {
            return Err(format!(
                "expected {expected} fields, found {found}; a field that holds the delimiter needs quotes"
            ));
        }
        Ok(fields)
    }

    /// As in files that were joined end to end.
    fn repeats_header(&self, fields: &[Field]) -> bool {
        let repeats =
            |((_, cell), heading): (&Field, &String)| cell.to_text().trim_start_matches('\u{feff}') == heading;
        fields.len() > 1 && fields.iter().zip(&self.headings).all(repeats)
    }
}

/// `="01234"` is how a leading zero is kept from a spreadsheet.
fn without_formula(text: Cow<'_, str>) -> Cow<'_, str> {
    match text.strip_prefix("=\"").and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if !inner.contains('"') => inner.to_owned().into(),
        _ => text,
    }
}

fn is_totals(fields: &[Field]) -> bool {
    let first = fields.iter().find(|(_, cell)| *cell != Cell::Null).map(|(_, cell)| cell.to_text().to_lowercase());
    let words = ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"];
    first.is_some_and(|word| words.contains(&word.trim_end_matches(':')))
}

fn find_layout(sample: &[u8], options: &CsvOptions) -> Result<Layout> {
    let hint = match sample.strip_prefix(b"sep=") {
        Some(&[delimiter, b'\r' | b'\n', ..]) => Some(delimiter),
        _ => None,
    };
    let skipped = options.skip.unwrap_or(hint.is_some().into());
    let stated = options.delimiter.or(hint);
    let mut best = None;
    for &delimiter in stated.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref) {
        let (mut lines, mut record, mut rows) = (after(sample, skipped)?, Record::default(), Vec::new());
        while rows.len() < SAMPLE_RECORDS && record.read(&mut lines, options.dialect(delimiter))? {
            let fields = record.fields(true).map(|fields| fields.map(Cow::into_owned).collect());
            rows.push((record.origin().line, fields.unwrap_or_default()));
        }
        let search = options.skip.is_none() && options.columns.is_empty();
        let (header, named) = find_header(if search { &rows } else { &rows[..rows.len().min(1)] }, &options.expected);
        let Some((line, headings)) = rows.get(header) else { continue };
        let agreeing = rows[header..].iter().filter(|(_, fields)| fields.len() == headings.len()).count();
        let fit = (named, headings.len() > 1, 100 * agreeing / (rows.len() - header), headings.len());
        if best.is_none_or(|(best_fit, _)| fit >= best_fit) {
            best = Some((fit, Layout { delimiter, skipped: line - 1 }));
        }
    }
    Ok(best.map_or(Layout { delimiter: b',', skipped }, |(_, layout)| layout))
}

/// The header's place among `rows`, and whether it holds an expected name.
fn find_header(rows: &[(u64, Vec<String>)], expected: &[String]) -> (usize, bool) {
    let filled = |fields: &[String]| fields.iter().filter(|field| !field.is_empty()).count();
    let mut widths: Vec<_> = rows.iter().map(|(_, fields)| fields.len()).collect();
    widths.sort_unstable();
    let usual_width = widths.get(widths.len() / 2).copied().unwrap_or(0);
    let mut fills: Vec<_> = rows.iter().map(|(_, fields)| filled(fields)).collect();
    fills.sort_unstable();
    let usual_fill = fills.get(fills.len() / 2).copied().unwrap_or(0);
    // A title is narrower than the table, or, from a spreadsheet, as wide and mostly empty.
    let is_wide = |fields: &[String]| fields.len() + 1 >= usual_width && filled(fields) + 1 >= usual_fill;
    let is_full = |fields: &[String]| fields.len() >= usual_width && filled(fields) >= usual_fill;
    let is_named =
        |fields: &[String]| fields.iter().any(|field| expected.iter().any(|name| same_name(field.trim(), name)));
    let first = |wanted: &dyn Fn(&[String]) -> bool| rows.iter().position(|(_, fields)| wanted(fields));
    match first(&|fields| is_named(fields) && is_wide(fields)).or_else(|| first(&is_named)) {
        Some(header) => (header, true),
        None => (first(&is_full).unwrap_or(0), false),
    }
}

#[cfg(test)]
mod tests {
    use super::super::ReadOptions;
    use super::super::testing::events;
    use super::*;

    fn read_with(text: &str, csv: CsvOptions) -> Vec<String> {
        events("file.csv", text, &ReadOptions { csv, ..Default::default() }).unwrap()
    }

    fn read(text: &str) -> Vec<String> {
        read_with(text, CsvOptions { expected: vec!["id".into()], ..Default::default() })
    }

    #[test]
    fn each_layout_gives_the_same_record() {
        let layouts = [
            (2, "id,unit_price\n1,\"2,5\""),
            (2, "ID;Unit Price\r1;2,5\r;\r"),
            (2, "id\tunit_price\t\r\n1\t2,5\t\r\n"),
            (2, "id , unit_price\n 1, \"2,5\" \n"),
            (3, "sep=|\nid|unit_price\n1|2,5\n"),
            (5, "Prices, by month;\nFrom:;Accounts\n\nid;unit_price\n1;2,5\nid;unit_price\n"),
            (3, "```csv\nid;unit_price\n=\"1\";2,5\n```\n"),
        ];
        for (line, text) in layouts {
            assert_eq!(read(text), [format!(r#"{line}: id="1" unit_price="2,5""#)], "{text:?}");
        }
    }

    #[test]
    fn a_title_is_found_without_an_expected_name() {
        let read = read_with("Report,,\na,b,c\n1,2,3\n4,5,6\n", CsvOptions::default());
        assert_eq!(read[0], r#"3: a="1" b="2" c="3""#);
    }

    #[test]
    fn quotes_keep_line_breaks_and_lines_are_still_counted() {
        let read = read("id,note\r\n1,\"a\r\n\"\"b\"\" \"\r\n\r\n2,5\" nail\r\n");
        assert_eq!(read, [r#"2: id="1" note="a\r\n\"b\" ""#, r#"5: id="2" note="5\" nail""#]);
    }

    #[test]
    fn broken_records_are_named_and_the_rest_is_read() {
        let read = read("id,a\n1\n2,x,y\n3,\"x\"y\n4,ok\n5,ok\n6,ok\n7,\"open\n8,lost\n");
        let starts = [
            "2! expected 2 fields, found 1",
            "3! expected 2 fields, found 3",
            "4! field 2 goes on",
            "5: ",
            "6: ",
            "7: ",
            "8! the quote",
        ];
        assert_eq!(read.len(), starts.len());
        read.iter().zip(starts).for_each(|(event, start)| assert!(event.starts_with(start), "{event}"));
    }

    #[test]
    fn a_row_of_totals_needs_a_decision() {
        let text = "id,n\n1,2\nTotal,2\n";
        assert!(read(text)[1].contains("--footer"));
        for (footer, rows) in [(0, 2), (1, 1)] {
            let read = read_with(text, CsvOptions { footer: Some(footer), ..Default::default() });
            assert_eq!(read.iter().filter(|event| event.contains("id=")).count(), rows);
        }
    }
}
