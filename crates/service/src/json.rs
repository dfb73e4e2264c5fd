//! Answers as JSON, for every interface. Sizes are bytes, rates bit/s, and instants RFC 3339.

mod jobs;
mod machines;
mod sites;

pub use jobs::{job, offer, task, workflow};
pub use machines::{Found, Groups, Machines, author};
pub use sites::{info, ledger, sites, token};

use gridlore_model::text::steers;
use serde::Serialize;
use std::io::{self, Write};
use std::time::SystemTime;

pub fn instant(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).map_or(String::new(), |time| format!("{time:.3}"))
}

/// JSON is often read in a terminal, and demands escapes for only some of what steers one.
struct Harmless;

impl serde_json::ser::Formatter for Harmless {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match steers(c) && !c.is_ascii_whitespace() {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

/// One line of JSON, without its end.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    let _ = value.serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, Harmless));
    bytes
}

/// The same escapes in JSON, Turtle or N-Triples that a library has written.
pub fn harmless(written: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(written.len());
    let text = String::from_utf8_lossy(written);
    let _ = serde_json::ser::Formatter::write_string_fragment(&mut Harmless, &mut bytes, &text);
    bytes
}
