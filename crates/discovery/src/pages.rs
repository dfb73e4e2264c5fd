//! Cuts a site's shapes into pages. Every machine is in exactly one.

use gridlore_model::{PartKind, Shape, Term, term::gl};
use std::collections::BTreeMap;

const MAX_SHAPES: usize = 256;
pub const MAX_NAMES: usize = 2048;

/// The class that a shape is filed under: the one that tells most about it.
fn class_of(shape: &Shape) -> Term {
    let of = |kind| {
        shape.parts_of(kind).flat_map(|part| &part.thing.exact).find(|class| class.is_common())
    };
    of(PartKind::Gpu).or_else(|| of(PartKind::Cpu)).cloned().unwrap_or(gl::MACHINE)
}

/// Pages of machines that are alike in their numbers too, so that a range rules most pages out.
pub fn cut(shapes: &[Shape]) -> Vec<(Term, Vec<Shape>)> {
    let mut classes: BTreeMap<Term, Vec<Shape>> = BTreeMap::new();
    for shape in shapes {
        let pieces = shape.names.chunks(MAX_NAMES).map(|names| shape.renamed(names.to_vec()));
        classes.entry(class_of(shape)).or_default().extend(pieces);
    }
    let mut pages = Vec::new();
    for (class, shapes) in classes {
        let mut pending = vec![(shapes, 0)];
        while let Some((mut shapes, depth)) = pending.pop() {
            if shapes.len() <= MAX_SHAPES
                && shapes.iter().map(|shape| shape.names.len()).sum::<usize>() <= MAX_NAMES
            {
                shapes.sort_by_key(|shape| shape.memory);
                pages.push((class.clone(), shapes));
                continue;
            }
            // As in a k-d tree, each level splits by another number.
            match depth % 3 {
                0 => shapes.sort_by_key(|shape| (shape.memory, shape.cores)),
                1 => shapes.sort_by_key(|shape| (shape.cores, shape.gpus(), shape.memory)),
                _ => shapes.sort_by_key(|shape| (shape.disk, shape.memory)),
            }
            let upper = shapes.split_off(shapes.len() / 2);
            pending.extend([(upper, depth + 1), (shapes, depth + 1)]);
        }
    }
    pages
}
