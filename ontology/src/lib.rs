//! The common ontology, `urn:gridlore:core#`, as Turtle.

/// Each file's name and text.
pub const FILES: [(&str, &str); 4] = [
    ("core.ttl", include_str!("../core.ttl")),
    ("cpus.ttl", include_str!("../cpus.ttl")),
    ("gpu-architectures.ttl", include_str!("../gpu-architectures.ttl")),
    ("gpu-models.ttl", include_str!("../gpu-models.ttl")),
];
