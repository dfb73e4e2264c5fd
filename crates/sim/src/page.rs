//! A report as one web page, with its plots in SVG and no script.

const DAY: f64 = 86_400.0;

/// Points in a plot over time.
pub const POINTS: usize = 120;
/// With more sites, only their sum is drawn.
pub const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7f7f7f"];
const STYLE: &str = ":root{color-scheme:light dark;font:15px/1.5 system-ui,sans-serif}\
    body{max-width:64rem;margin:2rem auto;padding:0 1rem}table{border-collapse:collapse;width:100%}\
    td,th{padding:.2rem .6rem;text-align:right;border-bottom:1px solid #8884;white-space:nowrap}\
    th{font-size:.75rem}.text{text-align:left}\
    main{display:grid;grid-template-columns:repeat(auto-fit,minmax(24rem,1fr));gap:1rem 2rem;margin-top:1rem}\
    figure{margin:0}figcaption{font-weight:600}text{fill:currentColor;font-size:11px}\
    line{stroke:#8884}polyline{fill:none;stroke-linejoin:round}.key span{margin-right:1rem;white-space:nowrap}";

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A line for each site and lastly for all, with a value at each of some evenly spaced points.
pub type Lines = Vec<Vec<f64>>;

/// `labels` are spaced evenly along the points.
pub fn plot(title: &str, labels: &[String], lines: &Lines) -> String {
    let drawn = &lines
        [if lines.len() > COLOURS.len() + 1 || lines.len() == 2 { lines.len() - 1 } else { 0 }..];
    let highest = drawn.iter().flatten().copied().fold(1e-9, f64::max);
    let power = 10_f64.powf((highest / 4.0).log10().floor());
    let steps = [1.0, 2.0, 2.5, 5.0, 10.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|step| step * 4.0 >= highest - 1e-6).unwrap_or(highest);
    let x = |index: usize, of: usize| 52.0 + 400.0 * index as f64 / (of.max(2) - 1) as f64;
    let y = |value: f64| 190.0 - 180.0 * value / (4.0 * step);
    let grid = (0..=4).map(|line| step * f64::from(line)).map(|value| {
        let (at, value) = (y(value), (value * 1e3).round() / 1e3);
        format!(r#"<line x1="52" x2="452" y1="{at}" y2="{at}"/><text x="46" y="{}" text-anchor="end">{value}</text>"#, at + 4.0)
    });
    let axis = labels.iter().enumerate().map(|(index, label)| {
        format!(
            r#"<text x="{}" y="208" text-anchor="middle">{}</text>"#,
            x(index, labels.len()),
            escape(label)
        )
    });
    let curves = drawn.iter().enumerate().map(|(site, line)| {
        let known = line.iter().enumerate().filter(|(_, value)| value.is_finite());
        let points: String = known
            .map(|(index, value)| format!("{:.1},{:.1} ", x(index, line.len()), y(*value)))
            .collect();
        let (colour, width) =
            if site + 1 == drawn.len() { ("currentColor", 2) } else { (COLOURS[site], 1) };
        format!(r#"<polyline stroke="{colour}" stroke-width="{width}" points="{points}"/>"#)
    });
    let drawing: String = grid.chain(axis).chain(curves).collect();
    format!(
        r#"<figure><figcaption>{title}</figcaption><svg viewBox="0 0 480 216" role="img" aria-label="{title}">{drawing}</svg></figure>"#
    )
}

/// The mean over each interval of time of some amounts that each last a while at a site.
pub fn over_time(
    sites: usize,
    window: f64,
    spells: impl Iterator<Item = (usize, f64, f64, f64)>,
) -> Lines {
    let (mut lines, interval) = (vec![vec![0.0; POINTS]; sites + 1], window / POINTS as f64);
    for (site, start, end, amount) in spells {
        let (start, end) = (start / interval, end / interval);
        for line in [site, sites] {
            for (point, mean) in
                lines[line].iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize)
            {
                *mean += amount * (end.min(point as f64 + 1.0) - start.max(point as f64));
            }
        }
    }
    lines
}

/// The labels of an axis of so many seconds.
pub fn days(window: f64) -> Vec<String> {
    (0..=4)
        .map(|quarter| {
            format!(
                "day {:.*}",
                usize::from(window < 8.0 * DAY),
                window / DAY * f64::from(quarter) / 4.0
            )
        })
        .collect()
}

/// `names` are those of the plots' lines. A heading that starts with `>` is that of numbers.
pub fn page(
    title: &str,
    names: &[&str],
    plots: &[String],
    (headings, rows): (impl AsRef<[&'static str]>, Vec<Vec<String>>),
    note: &str,
) -> String {
    let headings = headings.as_ref();
    let shown =
        || (0..headings.len()).filter(|column| rows.iter().any(|row| !row[*column].is_empty()));
    let cell = |tag: &str, column: usize, text: &str| {
        format!(
            "<{tag}{}>{}",
            if headings[column].starts_with('>') { "" } else { " class=text" },
            escape(text)
        )
    };
    let head: String = shown()
        .map(|column| cell("th", column, headings[column].trim_start_matches('>')))
        .collect();
    let row = |row: &Vec<String>| {
        shown().fold("<tr>".to_owned(), |text, column| text + &cell("td", column, &row[column]))
    };
    let colours = COLOURS.into_iter().take(names.len() - 1).chain(["currentColor"]);
    let key: String = names
        .iter()
        .zip(colours)
        .map(|(name, colour)| {
            format!(r#"<span><b style="color:{colour}">━</b> {}</span> "#, escape(name))
        })
        .collect();
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <title>{title}</title><style>{STYLE}</style><h1>{title}</h1><p class=key>{key}<main>{}</main>\
         <div style=\"overflow:auto\"><table><tr>{head}{}</table></div><p>{note}</html>\n",
        plots.concat(),
        rows.iter().map(row).collect::<String>()
    )
}
