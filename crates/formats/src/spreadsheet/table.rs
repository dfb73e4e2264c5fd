//! Finds the separator and the header, and cuts the rows into cells.

use super::columns;
use crate::{Description, Problem};

/// How many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 30;
const MAX_COLUMNS: usize = 1024;
/// The earliest wins a tie, so that commas stay inside the host ranges of a single column.
const SEPARATORS: [u8; 4] = *b"\t;|,";

pub struct Table {
    pub separator: u8,
    pub header: Vec<String>,
    pub header_line: u32,
    /// The rows that hold something, each with its line.
    pub rows: Vec<(u32, Vec<String>)>,
}

/// Each row's line, its cells without the empty ones at the end, and where it starts.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = (u32, Vec<String>, usize)> {
    let mut reader = csv::ReaderBuilder::new();
    let reader =
        reader.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // A flexible reader of valid UTF-8 in memory has no way to fail.
    reader.into_records().map_while(Result::ok).map(|record| {
        let (line, start) =
            record.position().map_or((0, 0), |at| (at.line() as usize, at.byte() as usize));
        let skipped = text[start..].bytes().take_while(|byte| *byte == b'\n').count();
        let mut cells: Vec<String> = record.iter().map(clean).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        ((line + skipped) as u32, cells, start)
    })
}

fn clean(cell: &str) -> String {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || c == '\u{200b}' || c == '\u{feff}');
    // Quotes survive the CSV reader where a space follows the separator.
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell).trim().into()
}

impl Table {
    pub fn read(text: &str, out: &Description) -> Result<Self, Problem> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let first = rows(&text, separator)
                .filter(|(_, cells, _)| !cells.is_empty())
                .take(MAX_TITLE_ROWS + 1);
            first.filter_map(move |(line, cells, _)| {
                Some((columns::score(&cells)?, line, separator, cells))
            })
        });
        let best = candidates.min_by_key(|(score, line, _, cells)| {
            (std::cmp::Reverse((*score, cells.len())), *line)
        });
        let Some((_, header_line, separator, header)) = best else {
            return Err(Problem::new(
                &out.file,
                1,
                if text.contains("gpu:") {
                    "no header with a `name` column is among its first rows; if this is from `sinfo`, load the output of `scontrol show node`"
                } else {
                    "no header with a `name` column is among its first rows"
                },
            ));
        };
        if header.len() > MAX_COLUMNS {
            return Err(Problem::new(
                &out.file,
                header_line,
                format!("it has more than {MAX_COLUMNS} columns"),
            ));
        }
        let mut table = Self { separator, header, header_line, rows: Vec::new() };
        let mut last = (0, 0);
        for (line, cells, start) in rows(&text, separator).filter(|(line, ..)| *line > header_line)
        {
            last = (line, start);
            if cells.first().is_some_and(|first| !first.starts_with('#')) {
                table.rows.push((line, cells));
            }
        }
        // An open quote makes one cell of the rest of the file.
        let tail = text[last.1..].trim();
        if last.0 > 0 && tail.contains('\n') && tail.matches('"').count() % 2 == 1 {
            return Err(Problem::new(&out.file, last.0, "a quote in this row is never closed"));
        }
        Ok(table)
    }
}
