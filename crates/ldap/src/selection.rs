//! The attributes that a search asks for, and how its entries go on the wire.

use crate::tree::{Entry, is_live};
use ldap3_proto::proto::LdapSearchRequest;

pub struct Selection {
    named: Vec<String>,
    has_all: bool,
    types_only: bool,
}

impl Selection {
    pub fn of(request: &LdapSearchRequest) -> Self {
        let has_all = request.attrs.is_empty()
            || request
                .attrs
                .iter()
                .any(|name| name == "*" || (name == "+" && request.base.is_empty()));
        Self {
            named: request.attrs.iter().map(|name| name.to_lowercase()).collect(),
            has_all,
            types_only: request.typesonly,
        }
    }

    pub fn reads_live(&self) -> bool {
        self.has_all || self.named.iter().any(|name| is_live(name))
    }

    /// Appends a SearchResultEntry. Entries are most of the work, so they skip the library's tree of tags.
    pub fn write(&self, id: i32, entry: &Entry, out: &mut Vec<u8>) {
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
        let text = |out: &mut Vec<u8>, text: &str| {
            nest(out, 4, |out| out.extend_from_slice(text.as_bytes()))
        };
        let attributes = entry.attributes();
        let wanted = attributes.chunk_by(|a, b| a.0 == b.0).filter(|values| {
            self.has_all || self.named.iter().any(|name| name.eq_ignore_ascii_case(values[0].0))
        });
        nest(out, 0x30, |out| {
            nest(out, 2, |out| {
                out.extend(
                    &id.to_be_bytes()[(id.leading_zeros().saturating_sub(1) / 8).min(3) as usize..],
                )
            });
            nest(out, 0x64, |out| {
                text(out, &entry.name());
                nest(out, 0x30, |out| {
                    for values in wanted {
                        nest(out, 0x30, |out| {
                            text(out, values[0].0);
                            nest(out, 0x31, |out| {
                                values
                                    .iter()
                                    .filter(|_| !self.types_only)
                                    .for_each(|(_, value)| text(out, &value.text()))
                            });
                        });
                    }
                });
            });
        });
    }
}
