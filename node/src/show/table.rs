//! Columns of text.

use gridlore_model::text::printable;
use unicode_width::UnicodeWidthStr;

pub struct Table {
    /// The header first.
    rows: Vec<Vec<String>>,
    right_aligned: Vec<bool>,
    keeps_empty_columns: bool,
}

impl Table {
    /// A heading that starts with `>` makes its column right-aligned.
    pub fn new(headings: &[&str]) -> Self {
        let header =
            headings.iter().map(|heading| heading.trim_start_matches('>').into()).collect();
        Self {
            rows: vec![header],
            right_aligned: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            keeps_empty_columns: false,
        }
    }

    pub fn of((headings, rows): (impl AsRef<[&'static str]>, Vec<Vec<String>>)) -> Self {
        let mut this = Self::new(headings.as_ref());
        rows.into_iter().for_each(|row| this.row(row));
        this
    }

    pub fn with_empty_columns(self) -> Self {
        Self { keeps_empty_columns: true, ..self }
    }

    pub fn row(&mut self, cells: Vec<String>) {
        self.rows.push(cells.iter().map(|cell| printable(cell).into()).collect());
    }

    /// Nothing, if there is no row.
    pub fn render(&self) -> String {
        if self.rows.len() == 1 {
            return String::new();
        }
        let is_shown = |column: &usize| {
            self.keeps_empty_columns || self.rows[1..].iter().any(|row| !row[*column].is_empty())
        };
        let columns = (0..self.rows[0].len()).filter(is_shown).map(|column| {
            (column, self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0))
        });
        let columns: Vec<_> = columns.collect();
        let line = |row: &Vec<String>| {
            let cells = columns.iter().map(|&(column, width)| {
                // One huge cell must not pad every other row to its width.
                let (cell, padding) =
                    (&row[column], " ".repeat(width.min(120).saturating_sub(row[column].width())));
                if self.right_aligned[column] { padding + cell } else { cell.clone() + &padding }
            });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
        };
        self.rows.iter().map(line).collect()
    }
}

/// Labels and their values, leaving out those that have none.
pub fn pairs(rows: &[(&str, String)]) -> String {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    rows.iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("  {label:width$}  {}\n", printable(value)))
        .collect()
}
