//! Numbers with decimal commas and separators of thousands.

use super::table::Table;

/// How one file writes its numbers.
pub struct Numbers {
    /// The decimal mark, if the file's other numbers or its separator show it.
    decimal: Option<char>,
    /// Whether `1.024` could be a thousand here.
    points_may_group: bool,
}

/// The number at the start of a cell, without the spaces or apostrophes in it, and what follows.
fn split(cell: &str) -> (String, &str) {
    let groups = |c: char| c.is_whitespace() || c == '\'' || c == '’';
    let end = cell.find(|c: char| !(c.is_ascii_digit() || c == '.' || c == ',' || groups(c)));
    let (number, rest) = cell.split_at(end.unwrap_or(cell.len()));
    let in_threes = number.split(groups).skip(1).all(|group| {
        group.is_empty() || group.split(['.', ',']).next().is_some_and(|digits| digits.len() == 3)
    });
    if in_threes { (number.replace(groups, ""), rest) } else { (String::new(), cell) }
}

/// Whether `mark` stands where it would between thousands.
fn is_grouped(digits: &str, mark: char) -> bool {
    let mut groups = digits.split(mark);
    let first = groups.next().unwrap_or_default();
    (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3)
}

/// The decimal mark that a number shows by itself.
fn shown_decimal(digits: &str) -> Option<char> {
    let last = digits.chars().rfind(|c| matches!(c, '.' | ','))?;
    let other = if last == '.' { ',' } else { '.' };
    match digits.matches(last).count() {
        1 if digits.contains(other) || !is_grouped(digits, last) => Some(last),
        2.. if is_grouped(digits, last) => Some(other),
        _ => None,
    }
}

impl Numbers {
    pub fn of(table: &Table) -> Self {
        // Only amounts are evidence: `8.0` may be a version, and `1,2` a list.
        let cells = table.rows.iter().flat_map(|(_, cells)| cells.iter().zip(&table.header));
        let mut shown =
            cells.filter(|(cell, _)| cell.contains(['.', ','])).filter_map(|(cell, title)| {
                let (digits, unit) = split(cell);
                let has_unit = gridlore_model::units::Unit::parse(unit.trim()).is_some()
                    || (unit.is_empty() && title.contains(['(', '[']));
                shown_decimal(&digits).filter(|_| has_unit)
            });
        let first = shown.next().filter(|first| shown.all(|mark| mark == *first));
        Self {
            decimal: first.or((table.separator == b',').then_some('.')),
            points_may_group: table.separator == b';',
        }
    }

    /// The cell with its number as Rust reads it.
    pub fn plain(&self, cell: &str) -> Result<String, String> {
        let (digits, rest) = split(cell.strip_prefix('-').unwrap_or(cell));
        let sign = if cell.starts_with('-') { "-" } else { "" };
        let Some(last) = digits.chars().rfind(|c| matches!(c, '.' | ',')) else {
            return Ok(format!("{sign}{digits}{rest}"));
        };
        let decimal = match shown_decimal(&digits).or(self.decimal) {
            Some(mark) => mark,
            None if !is_grouped(&digits, last) => return Ok(cell.into()),
            None if last == '.' && !self.points_may_group => '.',
            None => {
                let (whole, fraction) = (digits.replace(last, ""), digits.replace(last, "."));
                return Err(format!(
                    "`{digits}` can be read two ways; write {whole} or {fraction}0"
                ));
            }
        };
        let group = if decimal == '.' { ',' } else { '.' };
        let (whole, fraction) = digits.split_once(decimal).unwrap_or((&digits, "0"));
        if whole.contains(group) && !is_grouped(whole, group) {
            return Ok(cell.into());
        }
        Ok(format!("{sign}{}.{fraction}{rest}", whole.replace(group, "")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_shows_its_own_marks_needs_no_help() {
        let unknown = Numbers { decimal: None, points_may_group: true };
        for (cell, plain) in [
            ("1,5 TiB", "1.5TiB"),
            ("0,125", "0.125"),
            ("1.024,5", "1024.5"),
            ("1,024.5", "1024.5"),
            ("1\u{a0}024 GiB", "1024GiB"),
            ("1'048'576", "1048576"),
            ("1.048.576", "1048576.0"),
            ("-2,5", "-2.5"),
            ("10.0.0.1", "10.0.0.1"),
            ("2 32", "2 32"),
        ] {
            assert_eq!(unknown.plain(cell).as_deref(), Ok(plain));
        }
    }

    #[test]
    fn three_digits_after_a_mark_follow_the_file_or_are_refused() {
        let plain = |decimal| Numbers { decimal, points_may_group: true }.plain("1,024");
        assert_eq!(plain(Some('.')).unwrap(), "1024.0");
        assert_eq!(plain(Some(',')).unwrap(), "1.024");
        assert!(plain(None).unwrap_err().contains("write 1024 or 1.0240"));
    }
}
