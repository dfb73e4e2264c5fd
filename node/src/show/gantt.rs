//! A plan as a picture.

use gridlore_model::text::printable;
use gridlore_sim::page::{COLOURS, escape};
use gridlore_workflow::Slot;
use std::collections::BTreeSet;

const LEFT: f64 = 130.0;
const WIDTH: f64 = 1000.0;
const ROW: usize = 22;

/// One row for each processor that is used. Tasks whose names begin alike share a colour.
pub fn svg(tasks: &[(&str, &Slot)], label: impl Fn(usize) -> String) -> String {
    let rows =
        Vec::from_iter(tasks.iter().map(|(_, slot)| slot.processor).collect::<BTreeSet<_>>());
    let family = |id: &str| {
        id.split(|c: char| c == '.' || c.is_ascii_digit()).next().unwrap_or_default().to_owned()
    };
    let families = Vec::from_iter(tasks.iter().map(|(id, _)| family(id)).collect::<BTreeSet<_>>());
    let (length, bottom) =
        (tasks.iter().map(|(_, slot)| slot.end).fold(1e-9, f64::max), rows.len() * ROW + 10);
    let x = |time: f64| LEFT + WIDTH * time / length;
    let axis = (0..=5).map(|fifth| length * f64::from(fifth) / 5.0).map(|time| {
        format!(r##"<path d="M{0:.1} 5V{bottom}" stroke="#ccc"/><text x="{0:.1}" y="{1}" text-anchor="middle">{time:.1} s</text>"##, x(time), bottom + 16)
    });
    let labels = rows.iter().enumerate().map(|(row, processor)| {
        format!(
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LEFT - 8.0,
            row * ROW + 24,
            escape(&label(*processor))
        )
    });
    let bars = tasks.iter().map(|(id, Slot { processor, start, end })| {
        let (y, colour) = (rows.partition_point(|row| row < processor) * ROW + 10, COLOURS[families.partition_point(|known| *known < family(id)) % COLOURS.len()]);
        format!(r#"<rect x="{:.2}" y="{y}" width="{:.2}" height="{}" fill="{colour}" stroke="white" stroke-width="0.3"><title>{}: {start:.1} to {end:.1} s</title></rect>"#, x(*start), (x(*end) - x(*start)).max(0.5), ROW - 4, escape(&printable(id)))
    });
    let drawing: String = axis.chain(labels).chain(bars).map(|part| part + "\n").collect();
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" font-family="sans-serif" font-size="12" style="background:white">{drawing}</svg>"#,
        LEFT + WIDTH + 50.0,
        bottom + 26
    )
}
