//! XML as a flat run of elements. No entity but the built-in ones is expanded.

use crate::{Description, Problem};
use quick_xml::events::Event;
use std::collections::HashMap;

pub enum Piece {
    /// An element's name and attributes.
    Open(String, HashMap<String, String>),
    Text(String),
    Close,
}

pub fn walk(text: &str, out: &Description, mut visit: impl FnMut(Piece)) -> Result<(), Problem> {
    let (mut reader, mut depth) = (quick_xml::Reader::from_str(text), 0_usize);
    reader.config_mut().expand_empty_elements = true;
    let mut next =
        |reader: &mut quick_xml::Reader<&[u8]>| -> Result<bool, Box<dyn std::error::Error>> {
            match reader.read_event()? {
                Event::Start(element) => {
                    let mut attributes = HashMap::new();
                    for attribute in element.attributes() {
                        let attribute = attribute?;
                        attributes.insert(
                            String::from_utf8_lossy(attribute.key.0).into(),
                            attribute.unescape_value()?.into(),
                        );
                    }
                    depth += 1;
                    visit(Piece::Open(
                        String::from_utf8_lossy(element.name().0).into(),
                        attributes,
                    ));
                }
                Event::Text(text) => visit(Piece::Text(text.unescape()?.into())),
                Event::End(_) => {
                    depth = depth.saturating_sub(1);
                    visit(Piece::Close);
                }
                Event::Eof if depth > 0 => return Err("the file ends inside an element".into()),
                Event::Eof => return Ok(false),
                _ => {}
            }
            Ok(true)
        };
    loop {
        match next(&mut reader) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(cause) => {
                let before = text.as_bytes().iter().take(reader.buffer_position() as usize);
                return Err(Problem::new(
                    &out.file,
                    before.filter(|byte| **byte == b'\n').count() as u32 + 1,
                    cause,
                ));
            }
        }
    }
}
