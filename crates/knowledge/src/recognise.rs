//! Recognises hardware from its name, however drivers, clouds and admins spell it.

use crate::common::{COMMON, Common};
use gridlore_model::{PartKind, Term, Value, term::gl, units::Quantity};
use regex::{Regex, bytes};
use std::{
    collections::BTreeSet,
    sync::{LazyLock, OnceLock},
};

/// Longer text is no model name, and is cut.
const MAX_NAME_CHARS: usize = 256;
/// Brands that may be written in one word with a model: `teslak40`.
const BRANDS: [&str; 11] = [
    "nvidia", "geforce", "tesla", "quadro", "amd", "radeon", "instinct", "intel", "grid", "gpu",
    "firepro",
];
/// Endings that may be written in one word with a model, and do not make it another.
const PACKAGING: [&str; 7] = ["sxm", "pcie", "pci", "nvl", "nvlink", "hbm", "gpu"];
/// Words for a card's form, which may stand inside its name: `RTX 4000 SFF Ada`.
const FORMS: [&str; 5] = [" sff", " mobile", " laptop", " embedded", " max q"];
/// Words after a model that do make it another.
const VARIANTS: [&str; 8] = ["ti", "super", "xt", "xtx", "gre", "ada", "blackwell", "x"];

/// What a part's name says of it.
#[derive(Clone, Debug, Default)]
pub struct Recognised {
    /// Each class, with the text that shows it.
    pub classes: Vec<(Term, String)>,
    /// An amount that the name spells out: the `80GB` of `A100-80GB`.
    pub amount: Option<(Term, f64)>,
    pub features: Vec<Term>,
    /// Whether the common ontology has all that the name speaks of.
    pub fully: bool,
}

pub fn recognise(
    kind: PartKind,
    model: Option<&str>,
    hints: &[&str],
    flags: Option<&str>,
) -> Recognised {
    // Hints come first: a stated microarchitecture outranks a guess from a product number.
    let texts: Vec<String> = hints
        .iter()
        .chain(&model)
        .map(|text| text.chars().take(MAX_NAME_CHARS).collect())
        .collect();
    let found = |find: &dyn Fn(&str) -> Option<Term>| -> Vec<(Term, String)> {
        texts.iter().filter_map(|text| Some((find(text)?, text.clone()))).collect()
    };
    let named = |text: &str| COMMON.part_class(kind, text).cloned();
    let vendor = found(&|text| by_pattern(None, text, &|_| true))
        .pop()
        .filter(|_| kind != PartKind::Network);
    let fits_vendor = |class: &Term| {
        let mut makers =
            COMMON.schema.wider.closure(class).filter(|wider| COMMON.vendors.contains(wider));
        vendor.as_ref().is_none_or(|(vendor, _)| makers.all(|maker| maker == *vendor))
    };
    let mut classes = found(&|text| {
        let listed =
            if kind == PartKind::Gpu { gpu_model(text).filter(&fits_vendor) } else { None };
        named(text).or(listed).or_else(|| by_pattern(Some(kind), text, &fits_vendor))
    });
    classes.retain(|(class, _)| !COMMON.vendors.contains(class) && *class != kind.class());

    // A generic name among the hints settles POWER's byte order. The last counts, as `ARM` is also a vendor.
    let family = classes
        .iter()
        .rfind(|(class, text)| {
            COMMON.instruction_sets.contains(class) && hints.contains(&text.as_str())
        })
        .map(|(class, _)| class.clone());
    let in_family =
        |class: &Term| family.as_ref().is_none_or(|family| COMMON.schema.is_under(class, family));
    classes.retain(|(class, _)| in_family(class));
    // A listed model beats a hint that disagrees with it.
    classes.sort_by_key(|(class, _)| !COMMON.gpu_models.contains(class));
    let is_narrowest = |class: &Term| {
        classes.iter().all(|(other, _)| other == class || !COMMON.schema.is_under(other, class))
    };
    let mut best = classes.iter().find(|(class, _)| is_narrowest(class)).cloned();

    let mut features = Vec::new();
    if let Some(flags) = flags {
        let reported = flags
            .split_whitespace()
            .filter_map(|flag| COMMON.features.get(&gridlore_model::text::fold(flag)));
        let reported: BTreeSet<Term> =
            reported.flat_map(|feature| COMMON.schema.implied.closure(feature)).collect();
        let has_all = |class: &Term| features_of(class).is_subset(&reported);
        if best
            .as_ref()
            .is_none_or(|(class, _)| COMMON.instruction_sets.contains(class) || !has_all(class))
        {
            let is_by_vendor = |class: &Term| {
                vendor.as_ref().is_some_and(|(vendor, _)| COMMON.schema.is_under(class, vendor))
            };
            let possible = family.iter().flat_map(|family| COMMON.schema.narrower.closure(family));
            let possible = possible.filter(|class| {
                (COMMON.instruction_sets.contains(class) || is_by_vendor(class)) && has_all(class)
            });
            let ancestors = |class: &Term| {
                COMMON.schema.wider.closure(class).count()
                    + COMMON.schema.earlier.closure(class).count()
            };
            let richest = possible.max_by_key(|class| {
                (features_of(class).len(), std::cmp::Reverse(ancestors(class)))
            });
            best = richest.or(family).map(|class| (class, "the flags that it reports".into()));
        }
        features = reported.into_iter().collect();
    }

    let is_specific = |class: &Term| match kind {
        PartKind::Gpu => COMMON.gpu_models.contains(class),
        PartKind::Cpu => !COMMON.instruction_sets.contains(class),
        _ => true,
    };
    let is_superchip = best.as_ref().is_some_and(|(class, _)| class.as_str() == "GH200");
    Recognised {
        fully: flags.is_some()
            || model.is_none_or(|model| named(model).is_some())
            || best.as_ref().is_some_and(|(class, _)| is_specific(class)),
        classes: best.into_iter().chain(vendor).collect(),
        // The size in a GH200's name is that of its CPU's memory.
        amount: texts
            .last()
            .filter(|_| model.is_some() && !is_superchip)
            .and_then(|model| amount(kind, model)),
        features,
    }
}

impl gridlore_formats::Lexicon for Common {
    fn class(&self, kind: PartKind, text: &str) -> Option<Term> {
        recognise(kind, None, &[text], None).classes.into_iter().next().map(|(class, _)| class)
    }

    fn agree(&self, a: &Term, b: &Term) -> bool {
        // A vendor's name says nothing of an instruction set, and that nothing of a vendor.
        let is_generic =
            |class: &Term| self.vendors.contains(class) || self.instruction_sets.contains(class);
        let are_independent =
            is_generic(a) && is_generic(b) && self.vendors.contains(a) != self.vendors.contains(b);
        are_independent || self.schema.is_under(a, b) || self.schema.is_under(b, a)
    }

    fn feature(&self, name: &str) -> Option<Term> {
        self.features.get(&gridlore_model::text::fold(name)).cloned()
    }
}

/// The features that the common ontology gives to a class of CPUs.
pub fn features_of(class: &Term) -> BTreeSet<Term> {
    let schema = &COMMON.schema;
    let lineage = schema.wider.closure(class).flat_map(|wider| schema.earlier.closure(&wider));
    let facts = lineage
        .flat_map(|class| schema.wider.closure(&class))
        .flat_map(|class| schema.facts.of(&class).to_vec());
    let features =
        facts.filter_map(
            |((_, value), _)| if let Value::Term(feature) = value { Some(feature) } else { None },
        );
    features.flat_map(|feature| schema.implied.closure(&feature)).collect()
}

/// Lower case, without trademark signs, and with one space for each run of punctuation.
fn normalised(text: &str) -> String {
    let text = text.to_lowercase().replace("(r)", " ").replace("(tm)", " ");
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

/// The narrowest class of `kind`, or with `None` the vendor, whose pattern matches most of `text`.
fn by_pattern(kind: Option<PartKind>, text: &str, allowed: &dyn Fn(&Term) -> bool) -> Option<Term> {
    const KINDS: usize = PartKind::ALL.len();
    static COMPILED: [OnceLock<Vec<(Term, bytes::Regex)>>; KINDS + 1] =
        [const { OnceLock::new() }; KINDS + 1];
    let patterns = COMPILED[kind.map_or(KINDS, |kind| kind as usize)].get_or_init(|| {
        let of_kind =
            COMMON.patterns.iter().filter(|(class, _)| COMMON.schema.part_kind(class) == kind);
        let compile = |pattern| {
            bytes::RegexBuilder::new(pattern).unicode(false).build().expect("a valid pattern")
        };
        of_kind.map(|(class, pattern)| (class.clone(), compile(pattern))).collect()
    });
    let text = normalised(text);
    let matches = patterns
        .iter()
        .filter_map(|(class, pattern)| Some((class, pattern.find(text.as_bytes())?.len())));
    let matches: Vec<_> = matches.filter(|(class, _)| allowed(class)).collect();
    let narrowest = matches.iter().filter(|(class, _)| {
        matches.iter().all(|(other, _)| other == class || !COMMON.schema.is_under(other, class))
    });
    narrowest.max_by_key(|(_, length)| *length).map(|(class, _)| (*class).clone())
}

/// A run of letters or of digits.
struct Token<'a> {
    text: &'a str,
    /// Whether it continues the word before it, a brand aside.
    attached: bool,
}

fn tokens(normalised: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    for mut word in normalised.split(' ') {
        let mut attached = false;
        while let Some(first) = word.chars().next() {
            let brand = BRANDS.iter().find(|brand| word.starts_with(**brand));
            let run = word
                .find(|c: char| c.is_ascii_digit() != first.is_ascii_digit())
                .unwrap_or(word.len());
            let (text, rest) = word.split_at(brand.map_or(run, |brand| brand.len()));
            tokens.push(Token { text, attached });
            (word, attached) = (rest, brand.is_none());
        }
    }
    tokens
}

/// The listed model with the longest name among whole words of `text`: an L40 is no L4.
fn gpu_model(text: &str) -> Option<Term> {
    // `lspci` gives the chip, then the product in brackets.
    let product = text.rsplit_once('[').and_then(|(_, product)| gpu_model(product));
    let text = FORMS.iter().fold(normalised(text), |text, form| text.replace(form, ""));
    let tokens = tokens(&text);
    let is_number = |index: usize| {
        tokens.get(index).is_some_and(|token| token.text.starts_with(|c: char| c.is_ascii_digit()))
    };
    let mut best: Option<(usize, &Term)> = None;
    for start in (0..tokens.len()).filter(|start| !tokens[*start].attached) {
        let mut name = String::new();
        for end in (start..tokens.len()).take(8) {
            let joins_numbers =
                end > start && is_number(end) && is_number(end - 1) && !name.starts_with('r');
            if joins_numbers
                || (end > start
                    && tokens[end].text == "x"
                    && !tokens[end].attached
                    && is_number(end + 1))
            {
                break;
            }
            name.push_str(tokens[end].text);
            let ends_here = tokens.get(end + 1).is_none_or(|next| {
                // `V100M32` has 32 GB, and `A100 x 4` is four of them.
                let before_number = ["m", "x"].contains(&next.text) && is_number(end + 2);
                before_number
                    || if next.attached {
                        PACKAGING.contains(&next.text)
                    } else {
                        !VARIANTS.contains(&next.text)
                    }
            });
            let model = COMMON
                .part_class(PartKind::Gpu, &name)
                .filter(|class| COMMON.gpu_models.contains(class));
            let restates_architecture = |model: &Term| {
                let next = tokens
                    .get(end + 1)
                    .and_then(|next| COMMON.part_class(PartKind::Gpu, next.text));
                next.is_some_and(|architecture| COMMON.schema.is_under(model, architecture))
            };
            if let Some(model) = model.filter(|model| ends_here || restates_architecture(model))
                && best.is_none_or(|(length, _)| name.len() > length)
            {
                best = Some((name.len(), model));
            }
        }
    }
    product.or(best.map(|(_, model)| model.clone()))
}

fn amount(kind: PartKind, model: &str) -> Option<(Term, f64)> {
    static SIZE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)(?:^|[^a-z0-9])([0-9]+ ?gi?b)(?:[^a-z]|$)").expect("valid")
    });
    static RATE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i-u)\b([0-9]+(?:\.[0-9]+)?) ?g(?:b|e|ig|\b)").expect("valid")
    });
    match kind {
        // The smallest size, because a MIG slice is named after its card: `A100-40GB MIG 1g.5gb`.
        PartKind::Gpu => {
            let sizes = SIZE
                .captures_iter(model)
                .filter_map(|size| Quantity::Size.parse(&size[1], None).ok());
            sizes.min_by(f64::total_cmp).map(|bytes| (gl::MEMORY, bytes))
        }
        PartKind::Network => {
            Some((gl::BANDWIDTH, RATE.captures(model)?[1].parse::<f64>().ok()? * 1e9))
        }
        _ => None,
    }
}
