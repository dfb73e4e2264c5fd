//! The attributes that a search asks for, and how its entries go on the wire.

use crate::{
    attributes::{Attribute, Value},
    tree::{Entry, Kind},
};
use ldap3_proto::proto::LdapSearchRequest;
use std::io::Write;

pub struct Selection {
    /// For each kind of entry.
    wanted: Vec<Vec<Attribute>>,
    types_only: bool,
    room: String,
}

fn nest(out: &mut Vec<u8>, tag: u8, content: impl FnOnce(&mut Vec<u8>)) {
    out.extend([tag, 0]);
    let start = out.len();
    content(out);
    let length = out.len() - start;
    out[start - 1] = if length < 0x80 { length as u8 } else { 0x84 };
    if length >= 0x80 {
        out.splice(start..start, (length as u32).to_be_bytes());
    }
}

impl Selection {
    pub fn of(request: &LdapSearchRequest) -> Self {
        let names = &request.attrs;
        let has_all = names.is_empty()
            || names.iter().any(|name| name == "*" || (name == "+" && request.base.is_empty()));
        let is_wanted = |Attribute(own, _): &Attribute| {
            has_all || names.iter().any(|name| name.eq_ignore_ascii_case(own))
        };
        Self {
            wanted: Kind::all()
                .map(|kind| Attribute::all_of(kind).filter(is_wanted).collect())
                .collect(),
            types_only: request.typesonly,
            room: String::new(),
        }
    }

    pub fn reads_live(&self, kind: Kind) -> bool {
        self.wanted[kind as usize].iter().any(Attribute::is_live)
    }

    /// Appends a SearchResultEntry. Entries are most of the work, so they skip the library's tree of tags.
    pub fn write(&mut self, id: i32, entry: &Entry, out: &mut Vec<u8>) {
        let unused = (id.leading_zeros().saturating_sub(1) / 8).min(3) as usize;
        nest(out, 0x30, |out| {
            nest(out, 2, |out| out.extend(&id.to_be_bytes()[unused..]));
            nest(out, 0x64, |out| {
                nest(out, 4, |out| entry.write_name(&mut self.room, out));
                nest(out, 0x30, |out| self.write_attributes(entry, out));
            });
        });
    }

    fn write_attributes(&mut self, entry: &Entry, out: &mut Vec<u8>) {
        for attribute in &self.wanted[entry.kind as usize] {
            let (start, mut is_present) = (out.len(), false);
            nest(out, 0x30, |out| {
                nest(out, 4, |out| out.extend_from_slice(attribute.0.as_bytes()));
                nest(out, 0x31, |out| {
                    attribute.read(entry, &mut self.room, |value| {
                        is_present |= !matches!(value, Value::Untold);
                        match value {
                            _ if self.types_only => {}
                            Value::Text(text) => {
                                nest(out, 4, |out| out.extend_from_slice(text.as_bytes()))
                            }
                            Value::Number(number) => {
                                nest(out, 4, |out| _ = write!(out, "{number}"))
                            }
                            Value::Unstated => nest(out, 4, |out| out.push(b'0')),
                            Value::Untold => {}
                        }
                    })
                });
            });
            if !is_present {
                out.truncate(start);
            }
        }
    }
}
