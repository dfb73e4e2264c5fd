//! Inventory spreadsheets: a row for each machine or host range.

mod columns;
mod numbers;
mod parts;
mod table;

use crate::{
    Description, Problem,
    description::iri,
    machine::{Facts, Machine, Writer},
    site_term,
};
use columns::{Column, Field};
use gridlore_model::{
    PartKind, Term, Value, hostlist,
    term::gl,
    text::fold,
    units::{Quantity, Unit, split_number},
};
use numbers::Numbers;
use oxigraph::model::{
    Literal,
    vocab::{rdf, rdfs},
};
use parts::counted;
use table::Table;

pub fn read(text: &str, out: &mut Description) -> Result<(), Problem> {
    let table = Table::read(text, out)?;
    out.line = table.header_line;
    let columns = columns::read(&table.header, out)?;
    let numbers = Numbers::of(&table);
    let own = own_properties(&table, &columns, &numbers, out);
    let mut writer = Writer::default();
    for (line, cells) in &table.rows {
        out.line = *line;
        let row = Row { cells, columns: &columns, numbers: &numbers };
        if let Some(kind) = row.aside(&table.header) {
            out.warn(format!("skipped: this row looks like {kind}"));
        } else {
            let machine = row.machine(&own, out).map_err(|cause| out.problem(cause))?;
            if let Some(range) = parts::unbracketed_range(&machine.hosts) {
                out.warn(format!(
                    "`{}` is taken as one machine; a range is written `{range}`",
                    machine.hosts
                ));
            }
            writer.write(machine, out);
        }
    }
    if table.rows.is_empty() {
        out.warn("no machine is listed under the header");
    }
    Ok(())
}

/// What people write in a cell that has no value.
fn is_blank(cell: &str) -> bool {
    let marks = [
        "", "-", "--", "–", "—", "?", "n/a", "na", "#n/a", "none", "null", "(null)", "nan",
        "unknown",
    ];
    marks.iter().any(|mark| cell.eq_ignore_ascii_case(mark))
}

/// A column that is a property of the site's ontology.
struct OwnProperty {
    column: usize,
    term: Term,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Number,
    Amount(Quantity),
}

/// A column is of numbers, or of amounts, if all its cells are.
fn own_properties(
    table: &Table,
    columns: &[Column],
    numbers: &Numbers,
    out: &mut Description,
) -> Vec<OwnProperty> {
    let kind_of = |cell: &str, header_unit: Option<Unit>| {
        let is_code = cell.starts_with('0') && cell[1..].starts_with(|c: char| c.is_ascii_digit());
        // An ambiguous number is still a number, and is reported when its row is read.
        let Ok(plain) = numbers.plain(cell.trim_start_matches('-')) else { return Kind::Number };
        match split_number(&plain) {
            Ok((_, _, "")) if !is_code => {
                header_unit.map_or(Kind::Number, |unit| Kind::Amount(unit.quantity))
            }
            Ok((_, _, unit)) if !is_code => {
                Unit::parse(unit).map_or(Kind::Text, |unit| Kind::Amount(unit.quantity))
            }
            _ => Kind::Text,
        }
    };
    let mut properties = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let Field::Own(name) = &column.field else { continue };
        let cells = table
            .rows
            .iter()
            .filter(|(_, cells)| *cells != table.header)
            .filter_map(|(_, cells)| cells.get(index));
        let mut kinds = cells.filter(|cell| !is_blank(cell)).map(|cell| kind_of(cell, column.unit));
        let kind =
            kinds.next().filter(|first| kinds.all(|kind| kind == *first)).unwrap_or(Kind::Text);
        let term = site_term(&out.site, name);
        out.add(iri(&term), rdf::TYPE, rdf::PROPERTY);
        out.add(iri(&term), rdfs::LABEL, Literal::from(column.title.as_str()));
        if let Kind::Amount(quantity) = kind {
            out.add(iri(&term), iri(&gl::UNIT), Literal::from(quantity.base_unit()));
        }
        properties.push(OwnProperty { column: index, term, kind });
    }
    properties
}

struct Row<'a> {
    cells: &'a [String],
    columns: &'a [Column],
    numbers: &'a Numbers,
}

impl Row<'_> {
    fn cell(&self, field: &Field) -> Option<(&Column, &str)> {
        let index = self.columns.iter().position(|column| column.field == *field)?;
        let cell = self.cells.get(index).filter(|cell| !cell.is_empty())?;
        (*field == Field::Name || !is_blank(cell)).then_some((&self.columns[index], cell))
    }

    fn text(&self, field: &Field) -> Option<&str> {
        self.cell(field).map(|(_, cell)| cell)
    }

    /// What the row is, if it is not a machine.
    fn aside(&self, header: &[String]) -> Option<&'static str> {
        let filled: Vec<&String> = self.cells.iter().filter(|cell| !cell.is_empty()).collect();
        let first = fold(filled.first()?);
        if self.cells == header {
            Some("the header again")
        } else if ["total", "totals", "sum", "subtotal", "grandtotal"].contains(&first.as_str()) {
            Some("a total")
        } else if filled.len() == 1
            && (first.is_empty()
                || (header.len() > 1 && filled[0].replace(", ", ",").contains(' ')))
        {
            Some("a note")
        } else {
            None
        }
    }

    fn number(
        &self,
        column: &Column,
        text: &str,
        quantity: Option<Quantity>,
    ) -> Result<f64, String> {
        let parse = |plain: String| match quantity {
            Some(quantity) => quantity.parse(&plain, column.unit).map_err(|error| match error {
                gridlore_model::units::UnitError::Missing(..) => {
                    format!("{error}, or put the unit in the header")
                }
                _ => error.to_string(),
            }),
            None => plain
                .parse()
                .ok()
                .filter(|n: &f64| n.is_finite())
                .ok_or(format!("`{text}` is not a number")),
        };
        self.numbers
            .plain(text)
            .and_then(parse)
            .map_err(|cause| format!("column `{}`: {cause}", column.title))
    }

    /// A cell's amounts: one for each of `parts` parts, or one for all of them.
    fn amounts(
        &self,
        field: &Field,
        quantity: Option<Quantity>,
        parts: usize,
    ) -> Result<Vec<Option<f64>>, String> {
        let Some((column, cell)) = self.cell(field) else { return Ok(vec![None; parts]) };
        let pieces: Vec<&str> =
            if parts > 1 { cell.split('+').map(str::trim).collect() } else { vec![cell] };
        if pieces.len() != 1 && pieces.len() != parts {
            return Err(format!(
                "column `{}` has {} values for {parts} kinds of part",
                column.title,
                pieces.len()
            ));
        }
        let amount = |piece: &&str| {
            (!is_blank(piece)).then(|| self.number(column, piece, quantity)).transpose()
        };
        pieces.iter().cycle().take(parts).map(amount).collect()
    }

    fn amount(&self, field: &Field, quantity: Option<Quantity>) -> Result<Option<f64>, String> {
        Ok(self.amounts(field, quantity, 1)?[0])
    }

    /// The sum of a cell such as `2x 960GB + 4TB`.
    fn disk(&self) -> Result<Option<f64>, String> {
        let Some((column, cell)) = self.cell(&Field::Disk) else { return Ok(None) };
        let disks = cell.split('+').map(str::trim).map(counted);
        disks
            .map(|(count, size)| {
                Ok(f64::from(count.unwrap_or(1))
                    * self.number(column, size, Some(Quantity::Size))?)
            })
            .sum::<Result<f64, _>>()
            .map(Some)
    }

    fn count(&self, field: &Field) -> Result<Option<u32>, String> {
        match (self.amount(field, None)?, self.cell(field)) {
            (Some(count), Some((column, cell))) if f64::from(count as u32) != count => {
                Err(format!("column `{}`: `{cell}` is not a whole number from 0 up", column.title))
            }
            (count, _) => Ok(count.map(|count| count as u32)),
        }
    }

    fn machine(&self, own: &[OwnProperty], out: &Description) -> Result<Machine, String> {
        let mut beyond = self.cells.iter().enumerate().filter(|(index, cell)| {
            !cell.is_empty()
                && self
                    .columns
                    .get(*index)
                    .is_none_or(|column| column.field == Field::Untitled && *index > 0)
        });
        if let Some((index, cell)) = beyond.next() {
            let hint = "quote a cell that holds the separator, or give the column a header";
            return Err(format!(
                "`{cell}` is in column {}, which has no header; {hint}",
                index + 1
            ));
        }
        let hosts = self.text(&Field::Name).ok_or("the row has no name")?;
        hostlist::expand(hosts).map_err(|error| format!("name `{hosts}`: {error}"))?;

        let mut facts = Facts::default()
            .number(gl::CORES, self.count(&Field::Cores)?.map(f64::from))
            .number(gl::MEMORY, self.amount(&Field::Memory, Some(Quantity::Size))?)
            .number(gl::DISK, self.disk()?);
        for OwnProperty { column, term, kind } in own {
            let Some(cell) = self.cells.get(*column).filter(|cell| !is_blank(cell)) else {
                continue;
            };
            let number = |quantity| self.number(&self.columns[*column], cell, quantity);
            facts = match kind {
                Kind::Text => facts.text(term.clone(), cell.as_str()),
                Kind::Number => facts.number(term.clone(), number(None)?),
                Kind::Amount(quantity) => facts.number(term.clone(), number(Some(*quantity))?),
            };
        }
        let mut machine = Machine::new(hosts, facts);
        if let Some((count, model)) = self.text(&Field::Cpu).map(counted) {
            machine.add(PartKind::Cpu, Facts::default().text(gl::MODEL, model), count.unwrap_or(1));
        }
        self.add_gpus(&mut machine)?;
        self.add_adapters(&mut machine, out)?;
        Ok(machine)
    }

    fn parts(&self, field: &Field) -> Vec<(Option<u32>, Option<&str>)> {
        parts::split(self.text(field).unwrap_or_default())
    }

    fn add_gpus(&self, machine: &mut Machine) -> Result<(), String> {
        // Without the other, either of `gpus` and `gpu` may hold a count, a model, or both.
        let is_count = |cell: &str| cell.parse::<u32>().is_ok_and(|count| count <= 128);
        let (total, parts) = match (self.text(&Field::Gpus), self.text(&Field::Gpu)) {
            (Some(cell), None) if cell.contains(char::is_alphabetic) => {
                (None, self.parts(&Field::Gpus))
            }
            (None, Some(cell)) if is_count(cell) => (self.count(&Field::Gpu)?, vec![(None, None)]),
            _ => (self.count(&Field::Gpus)?, self.parts(&Field::Gpu)),
        };
        if total == Some(0) {
            machine.facts.0.push((gl::GPUS, Value::Number(0.0)));
        }
        let counts: Vec<u32> = match (total, &parts[..]) {
            (Some(0), _) | (None, [(None, None)]) => return Ok(()),
            (Some(total), [(None, _)]) => vec![total],
            _ => parts.iter().map(|(count, _)| count.unwrap_or(1)).collect(),
        };
        let listed: u64 = counts.iter().copied().map(u64::from).sum();
        if let Some(total) = total.filter(|total| u64::from(*total) != listed) {
            return Err(format!(
                "`gpus` is {total}, but `gpu` lists {listed}; write it as `2x A100 + 2x T4`"
            ));
        }
        let memories = self.amounts(&Field::GpuMemory, Some(Quantity::Size), parts.len())?;
        let capabilities = self.amounts(&Field::Capability, None, parts.len())?;
        for (index, (_, model)) in parts.iter().enumerate() {
            let facts =
                Facts::default().text(gl::MODEL, *model).number(gl::MEMORY, memories[index]);
            machine.add(
                PartKind::Gpu,
                facts.number(gl::CAPABILITY, capabilities[index]),
                counts[index],
            );
        }
        Ok(())
    }

    fn add_adapters(&self, machine: &mut Machine, out: &Description) -> Result<(), String> {
        let parts = self.parts(&Field::Network);
        let rates = self.amounts(&Field::Bandwidth, Some(Quantity::Rate), parts.len())?;
        let mut fabrics =
            self.text(&Field::Fabric).into_iter().flat_map(|cell| cell.split('+')).map(str::trim);
        for ((count, model), rate) in parts.into_iter().zip(rates) {
            let fabric = fabrics
                .next()
                .filter(|name| !is_blank(name))
                .map(|name| site_term(&out.site, name));
            if model.is_some() || rate.is_some() {
                let facts = Facts::default().text(gl::MODEL, model).number(gl::BANDWIDTH, rate);
                machine.add(
                    PartKind::Network,
                    facts.term(gl::FABRIC, fabric.unwrap_or(gl::SITE_FABRIC)),
                    count.unwrap_or(1),
                );
            }
        }
        Ok(())
    }
}
