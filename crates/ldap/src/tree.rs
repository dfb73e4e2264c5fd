//! The entries of the directory and their names, made on demand from sites' records and shapes.

use gridlore_model::{Part, Shape, SiteName};
use gridlore_scheduler::Load;
use std::fmt::Write;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The root DSE.
    Server,
    Suffix,
    Grid,
    Domain,
    Group,
    Service,
    Share,
    Manager,
    Environment,
    Accelerator,
}

impl Kind {
    pub const ABOVE_SITES: [Self; 3] = [Self::Server, Self::Suffix, Self::Grid];
    pub const OF_SITES: [Self; 5] =
        [Self::Domain, Self::Group, Self::Service, Self::Share, Self::Manager];

    /// In the order of their discriminants.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::ABOVE_SITES
            .into_iter()
            .chain(Self::OF_SITES)
            .chain([Self::Environment, Self::Accelerator])
    }

    pub fn classes(self) -> &'static [&'static str] {
        match self {
            Self::Server => &["top"],
            Self::Suffix => &["organization"],
            Self::Grid | Self::Group => &["GLUE2Group"],
            Self::Domain => &["GLUE2Entity", "GLUE2Domain", "GLUE2AdminDomain"],
            Self::Service => &["GLUE2Entity", "GLUE2Service", "GLUE2ComputingService"],
            Self::Share => &["GLUE2Entity", "GLUE2Share", "GLUE2ComputingShare"],
            Self::Manager => &["GLUE2Entity", "GLUE2Manager", "GLUE2ComputingManager"],
            Self::Environment => &[
                "GLUE2Entity",
                "GLUE2Resource",
                "GLUE2ExecutionEnvironment",
                "gridloreEnvironment",
            ],
            Self::Accelerator => &["GLUE2Entity", "GLUE2AcceleratorEnvironment"],
        }
    }

    /// The kinds of the entries that lead to one of this kind, from the top, with itself.
    pub fn path(self) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
        let (own, depth) = match self {
            Self::Share | Self::Manager | Self::Environment => (self, 6),
            Self::Accelerator => (Self::Environment, 7),
            _ => (self, self as usize),
        };
        [Self::Suffix, Self::Grid, Self::Domain, Self::Group, Self::Service, own, Self::Accelerator]
            .into_iter()
            .take(depth)
    }

    pub fn naming_attribute(self) -> &'static str {
        match self {
            Self::Server | Self::Suffix => "o",
            Self::Grid | Self::Group => "GLUE2GroupID",
            Self::Domain => "GLUE2DomainID",
            Self::Service => "GLUE2ServiceID",
            Self::Share => "GLUE2ShareID",
            Self::Manager => "GLUE2ManagerID",
            Self::Environment => "GLUE2ResourceID",
            Self::Accelerator => "GLUE2AcceleratorEnvironmentID",
        }
    }

    /// The ID that all of this kind have. Every other starts with its site's name.
    pub fn fixed_id(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Suffix => Some(&["glue"]),
            Self::Grid => Some(&["grid"]),
            Self::Group => Some(&["resource"]),
            _ => None,
        }
    }
}

pub struct Site {
    pub name: SiteName,
    pub is_paused: bool,
    pub max_time: Option<std::time::Duration>,
    pub load: Option<Load>,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub kind: Kind,
    pub site: Option<&'a Site>,
    pub shape: Option<&'a Shape>,
    /// The place among the shape's parts of the one that an accelerator stands for.
    pub part: Option<usize>,
}

impl<'a> Entry<'a> {
    pub fn new(kind: Kind, site: Option<&'a Site>) -> Self {
        Self { kind, site, shape: None, part: None }
    }

    pub fn gpu(&self) -> Option<&'a Part> {
        self.shape?.parts.get(self.part?)
    }

    /// The ID of the entry of that kind which is this one or belongs to it, put together in `room`.
    pub fn id<'r>(&self, kind: Kind, room: &'r mut String) -> &'r str {
        if let Some([fixed]) = kind.fixed_id() {
            return fixed;
        }
        room.clear();
        room.push_str(self.site.map_or("", |site| site.name.as_str()));
        let machine = || self.shape.and_then(|shape| shape.names.first()).map_or("", |name| name);
        match kind {
            Kind::Service => room.push_str(":service"),
            Kind::Share => room.push_str(":share"),
            Kind::Manager => room.push_str(":manager"),
            Kind::Environment => room.extend(["/", machine()]),
            Kind::Accelerator => _ = write!(room, "/{}:gpu{}", machine(), self.part.unwrap_or(0)),
            _ => {}
        }
        room
    }

    /// Appends its name, as RFC 4514 writes it.
    pub fn write_name(&self, room: &mut String, out: &mut Vec<u8>) {
        for (place, kind) in self.kind.path().rev().enumerate() {
            out.extend((place > 0).then_some(b','));
            out.extend_from_slice(kind.naming_attribute().as_bytes());
            out.push(b'=');
            for byte in self.id(kind, room).bytes() {
                match byte {
                    ..=b' '
                    | 0x7f
                    | b','
                    | b'+'
                    | b'"'
                    | b'\\'
                    | b'<'
                    | b'>'
                    | b';'
                    | b'='
                    | b'#' => out.extend(format!("\\{byte:02X}").bytes()),
                    _ => out.push(byte),
                }
            }
        }
    }
}

/// The name of the site that an ID belongs to.
pub fn site_of(id: &str) -> Option<SiteName> {
    id.split([':', '/']).next()?.parse().ok()
}

/// The parts of a name as RFC 4514 writes it, from the top.
pub fn parts(name: &str) -> Option<Vec<(String, String)>> {
    let (mut all, mut part, mut rest) = (Vec::new(), Vec::new(), name.trim_start().as_bytes());
    while !name.trim().is_empty() {
        match rest {
            [b'\\', high, low, more @ ..] if high.is_ascii_hexdigit() => {
                part.push(u8::from_str_radix(str::from_utf8(&[*high, *low]).ok()?, 16).ok()?);
                rest = more;
            }
            [] | [b',', ..] => {
                let text = String::from_utf8(std::mem::take(&mut part)).ok()?;
                all.push(
                    text.split_once('=')
                        .map(|(attribute, value)| (attribute.trim().into(), value.trim().into()))?,
                );
                let Some(more) = rest.get(1..) else { break };
                rest = more;
            }
            [b'\\', byte, more @ ..] | [byte, more @ ..] => {
                part.push(*byte);
                rest = more;
            }
        }
    }
    all.reverse();
    Some(all)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_read_with_their_escapes() {
        let read = super::parts(r"a=x\2Cy\,z\c3\a9 , O=glue").unwrap();
        assert_eq!(read, [("O".into(), "glue".into()), ("a".into(), "x,y,zé".into())]);
        assert_eq!(
            [super::parts("glue"), super::parts("o=glue,"), super::parts(" ")],
            [None, None, Some(Vec::new())]
        );
    }
}
