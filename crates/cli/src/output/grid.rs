//! Aligned columns. On a terminal the widest are cut to fit it; in a pipe nothing is cut.

use std::io;

use anyhow::Result;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::printable;
use crate::files::{Cell, json};

const GAP: &str = "  ";
/// No column is cut below this, so that keys and numbers stay whole.
const NARROWEST: usize = 20;

#[derive(Default)]
pub struct Grid {
    columns: Vec<Column>,
    rows: usize,
}

struct Column {
    heading: String,
    /// May be shorter than the grid.
    cells: Vec<String>,
    is_numeric: bool,
}

impl Grid {
    /// Adds a JSON object as a row, with a column for each name that is new.
    pub fn add_object(&mut self, object: &str) -> Result<()> {
        self.add_row();
        for (name, cell) in json::fields(object)? {
            let is_numeric = matches!(cell.to_json().as_bytes(), [b'-' | b'0'..=b'9' | b'n', ..]);
            let text = if cell == Cell::Null { "NULL".into() } else { cell.to_text() };
            self.set(&name, &text).is_numeric &= is_numeric;
        }
        Ok(())
    }

    pub fn add_row(&mut self) {
        self.rows += 1;
    }

    /// Sets a cell of the last row.
    pub fn set_text(&mut self, heading: &str, text: &str) {
        self.set(heading, text).is_numeric = false;
    }

    fn set(&mut self, heading: &str, text: &str) -> &mut Column {
        let heading = printable(heading);
        let index = self.columns.iter().position(|column| column.heading == heading).unwrap_or_else(|| {
            self.columns.push(Column { heading: heading.into_owned(), cells: Vec::new(), is_numeric: true });
            self.columns.len() - 1
        });
        let column = &mut self.columns[index];
        column.cells.resize(self.rows.saturating_sub(1), String::new());
        column.cells.push(printable(text).into_owned());
        column
    }

    pub fn render(&self) -> String {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
        self.render_within(size.map(|size| usize::from(size.ws_col)).filter(|&width| width > 0))
    }

    fn render_within(&self, screen: Option<usize>) -> String {
        if self.rows == 0 {
            return "(none)\n".into();
        }
        let natural = |column: &Column| column.cells.iter().chain([&column.heading]).map(|text| text.width()).max();
        let mut widths: Vec<_> = self.columns.iter().map(|column| natural(column).unwrap_or(0)).collect();
        if let Some(screen) = screen {
            let fits = |most: usize| {
                widths.iter().map(|&width| width.min(most) + GAP.len()).sum::<usize>() <= screen + GAP.len()
            };
            let most = (NARROWEST..=screen).rev().find(|&most| fits(most)).unwrap_or(NARROWEST);
            widths
                .iter_mut()
                .zip(&self.columns)
                .filter(|(_, column)| !column.is_numeric)
                .for_each(|(width, _)| *width = most.min(*width));
        }
        let line = |text: &dyn Fn(&Column, usize) -> String| {
            let cells = self
                .columns
                .iter()
                .zip(&widths)
                .map(|(column, &width)| fit(&text(column, width), width, column.is_numeric));
            cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned() + "\n"
        };
        let head = [line(&|column, _| column.heading.clone()), line(&|_, width| "-".repeat(width))];
        let body = (0..self.rows).map(|row| line(&|column, _| column.cells.get(row).cloned().unwrap_or_default()));
        head.into_iter().chain(body).collect()
    }
}

fn fit(text: &str, width: usize, to_the_right: bool) -> String {
    let mut text = text.to_owned();
    if text.width() > width {
        let mut used = 0;
        text.retain(|c| {
            used += c.width().unwrap_or(0);
            used < width
        });
        text.push('…');
    }
    let padding = " ".repeat(width.saturating_sub(text.width()));
    if to_the_right { padding + &text } else { text + &padding }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_display_width_and_the_widest_is_cut() {
        let objects = [r#"{"name":"日本","id":1}"#, r#"{"name":"a\tlong name that does not fit","id":null}"#];
        let lines = [
            "name                    id",
            "--------------------  ----",
            "日本                     1",
            r"a\tlong name that d…  NULL",
        ];
        let mut grid = Grid::default();
        objects.iter().for_each(|object| grid.add_object(object).unwrap());
        assert_eq!(grid.render_within(Some(26)), lines.join("\n") + "\n");
    }
}
