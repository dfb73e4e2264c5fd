//! The entries of the directory, made on demand from sites' records and shapes.

use gridlore_model::{PartKind, Shape, SiteName, Term, Thing, hostlist, term::gl};
use gridlore_scheduler::Load;
use std::{borrow::Cow, sync::Arc};

/// GLUE's prefixes are decimal.
pub const MEGABYTE: f64 = 1e6;
const PLATFORMS: [(Term, &str); 3] = [
    (Term::common("x86_64"), "amd64"),
    (Term::common("aarch64"), "aarch64"),
    (Term::common("ppc64le"), "powerpc"),
];
const VENDORS: [(Term, &str); 3] = [
    (Term::common("Nvidia"), "NVidia"),
    (Term::common("Amd"), "AMD"),
    (Term::common("Intel"), "Intel"),
];
pub const NETWORKS: [(Term, &str); 3] = [
    (Term::common("InfiniBand"), "infiniband"),
    (Term::common("OmniPath"), "omnipath"),
    (gl::ETHERNET, "ethernet"),
];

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

    /// How many parts its name has.
    pub fn depth(self) -> usize {
        match self {
            Self::Share | Self::Manager | Self::Environment => 6,
            Self::Accelerator => 7,
            other => other as usize,
        }
    }

    /// Whether one of its entries could have an attribute, which is in lower case.
    pub fn may_have(self, attribute: &str) -> bool {
        attribute == "objectclass"
            || self.depth() < 2
            || self.classes().iter().any(|class| attribute.starts_with(&class.to_lowercase()))
            || (self == Self::Environment && attribute.starts_with("gridlore"))
    }
}

pub enum Value<'a> {
    Text(Cow<'a, str>),
    Number(f64),
    /// What the schema demands and the site has not stated. It is shown as 0, and no comparison holds.
    Unknown,
}

impl Value<'_> {
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Number(number) => (*number as u64).to_string().into(),
            Self::Unknown => "0".into(),
        }
    }
}

pub struct Site {
    pub name: SiteName,
    pub is_paused: bool,
    pub max_time: Option<std::time::Duration>,
    pub load: Option<Load>,
}

#[derive(Clone)]
pub struct Entry {
    pub kind: Kind,
    pub site: Option<Arc<Site>>,
    /// With the part that an accelerator stands for.
    pub shape: Option<(Shape, usize)>,
}

/// The figures that only a site itself knows.
pub fn is_live(attribute: &str) -> bool {
    attribute.starts_with("glue2computing")
        && (attribute.ends_with("jobs") || attribute.ends_with("slots"))
}

/// As RFC 4514 writes a value in a name.
fn escaped(value: &str) -> Cow<'_, str> {
    let is_special = |c: char| c.is_ascii_control() || ",+\"\\<>;=# ".contains(c);
    let each = |c: char| if is_special(c) { format!("\\{:02X}", c as u8) } else { c.into() };
    if value.contains(is_special) {
        value.chars().map(each).collect::<String>().into()
    } else {
        value.into()
    }
}

fn label<'a>(thing: &Thing, labels: &[(Term, &'a str)]) -> Option<&'a str> {
    labels.iter().find(|(class, _)| thing.is(class)).map(|(_, label)| *label)
}

impl Entry {
    fn site_name(&self) -> &str {
        self.site.as_ref().map_or("", |site| site.name.as_str())
    }

    fn id(&self, kind: Kind) -> String {
        let (site, machine) =
            (self.site_name(), self.shape.as_ref().and_then(|(shape, _)| shape.names.first()));
        match kind {
            Kind::Server => String::new(),
            Kind::Suffix => "glue".into(),
            Kind::Grid => "grid".into(),
            Kind::Group => "resource".into(),
            Kind::Domain => site.into(),
            Kind::Service => [site, ":service"].concat(),
            Kind::Share => [site, ":share"].concat(),
            Kind::Manager => [site, ":manager"].concat(),
            Kind::Environment => [site, "/", machine.map_or("", |name| name)].concat(),
            Kind::Accelerator => format!(
                "{}:gpu{}",
                self.id(Kind::Environment),
                self.shape.as_ref().map_or(0, |(_, part)| *part)
            ),
        }
    }

    /// The parts of its name, from the top.
    pub fn path(&self) -> impl DoubleEndedIterator<Item = (&'static str, String)> {
        let own = if self.kind == Kind::Accelerator { Kind::Environment } else { self.kind };
        let kinds = [
            Kind::Suffix,
            Kind::Grid,
            Kind::Domain,
            Kind::Group,
            Kind::Service,
            own,
            Kind::Accelerator,
        ];
        kinds
            .into_iter()
            .take(self.kind.depth())
            .map(|kind| (naming_attribute(kind), self.id(kind)))
    }

    pub fn name(&self) -> String {
        let mut name = String::with_capacity(192);
        for (attribute, value) in self.path().rev() {
            name.extend([if name.is_empty() { "" } else { "," }, attribute, "=", &escaped(&value)]);
        }
        name
    }

    /// The values of one attribute stand together.
    pub fn attributes(&self) -> Vec<(&'static str, Value<'_>)> {
        let mut all = Attributes(Vec::with_capacity(32));
        self.kind.classes().iter().for_each(|class| all.text("objectClass", *class));
        if self.kind != Kind::Server {
            all.text(naming_attribute(self.kind), self.id(self.kind));
        }
        let load = self.site.as_ref().and_then(|site| site.load.as_ref());
        let live = |of: fn(&Load) -> u64| load.map(|load| of(load) as f64);
        match (self.kind, &self.site, &self.shape) {
            (Kind::Server, ..) => {
                all.text("namingContexts", "o=glue");
                all.text("supportedLDAPVersion", "3");
                all.text("supportedControl", "1.2.840.113556.1.4.319");
                all.text("vendorName", "gridlore");
                all.text("vendorVersion", env!("CARGO_PKG_VERSION"));
            }
            (Kind::Domain, ..) => all.text("GLUE2EntityName", self.site_name()),
            (Kind::Service, ..) => {
                all.text("GLUE2ServiceType", "gridlore");
                all.text("GLUE2ServiceQualityLevel", "production");
                all.text("GLUE2ServiceCapability", "executionmanagement.jobexecution");
                all.text("GLUE2ServiceAdminDomainForeignKey", self.site_name());
                all.number(
                    "GLUE2ComputingServiceTotalJobs",
                    live(|load| load.running + load.queued),
                );
                all.number("GLUE2ComputingServiceRunningJobs", live(|load| load.running));
                all.number("GLUE2ComputingServiceWaitingJobs", live(|load| load.queued));
            }
            (Kind::Share, Some(site), _) => {
                all.text("GLUE2ShareServiceForeignKey", self.id(Kind::Service));
                all.text(
                    "GLUE2ComputingShareServingState",
                    if site.is_paused { "queueing" } else { "production" },
                );
                all.number(
                    "GLUE2ComputingShareMaxWallTime",
                    site.max_time.map(|time| time.as_secs_f64()),
                );
                all.number("GLUE2ComputingShareTotalJobs", live(|load| load.running + load.queued));
                all.number("GLUE2ComputingShareRunningJobs", live(|load| load.running));
                all.number("GLUE2ComputingShareWaitingJobs", live(|load| load.queued));
                all.number("GLUE2ComputingShareUsedSlots", live(|load| load.cores[0]));
                all.number(
                    "GLUE2ComputingShareFreeSlots",
                    live(|load| load.cores[1].saturating_sub(load.cores[0])),
                );
            }
            (Kind::Manager, ..) => {
                all.text("GLUE2ManagerProductName", "gridlore");
                all.text("GLUE2ManagerServiceForeignKey", self.id(Kind::Service));
            }
            (Kind::Environment, _, Some((shape, _))) => {
                all.text("GLUE2ResourceManagerForeignKey", self.id(Kind::Manager));
                all.environment(shape);
            }
            (Kind::Accelerator, _, Some((shape, part))) => {
                let gpu = &shape.parts[*part];
                all.text(
                    "GLUE2AcceleratorEnvironmentExecutionEnvironmentForeignKey",
                    self.id(Kind::Environment),
                );
                all.text("GLUE2AcceleratorEnvironmentType", "GPU");
                all.number(
                    "GLUE2AcceleratorEnvironmentPhysicalAccelerators",
                    Some(gpu.count.into()),
                );
                all.number(
                    "GLUE2AcceleratorEnvironmentLogicalAccelerators",
                    Some(gpu.count.into()),
                );
                all.text(
                    "GLUE2AcceleratorEnvironmentVendor",
                    label(&gpu.thing, &VENDORS).unwrap_or_default(),
                );
                all.text("GLUE2AcceleratorEnvironmentModel", gpu.label());
                all.number(
                    "GLUE2AcceleratorEnvironmentMemory",
                    gpu.thing.number(&gl::MEMORY).map(|bytes| bytes / MEGABYTE),
                );
                all.text(
                    "GLUE2AcceleratorEnvironmentComputeCapability",
                    gpu.thing
                        .number(&gl::CAPABILITY)
                        .map(|version| format!("{version:.1}"))
                        .unwrap_or_default(),
                );
            }
            _ => {}
        }
        all.0
    }
}

fn naming_attribute(kind: Kind) -> &'static str {
    match kind {
        Kind::Server | Kind::Suffix => "o",
        Kind::Grid | Kind::Group => "GLUE2GroupID",
        Kind::Domain => "GLUE2DomainID",
        Kind::Service => "GLUE2ServiceID",
        Kind::Share => "GLUE2ShareID",
        Kind::Manager => "GLUE2ManagerID",
        Kind::Environment => "GLUE2ResourceID",
        Kind::Accelerator => "GLUE2AcceleratorEnvironmentID",
    }
}

struct Attributes<'a>(Vec<(&'static str, Value<'a>)>);

impl<'a> Attributes<'a> {
    /// A directory has no empty values, and none twice.
    fn text(&mut self, attribute: &'static str, text: impl Into<Cow<'a, str>>) {
        let text = text.into();
        let mut siblings = self.0.iter().rev().take(8).take_while(|(name, _)| *name == attribute);
        if !text.is_empty() && !siblings.any(|(_, value)| value.text() == text) {
            self.0.push((attribute, Value::Text(text)));
        }
    }

    fn number(&mut self, attribute: &'static str, number: Option<f64>) {
        self.0.extend(number.map(|number| (attribute, Value::Number(number.floor()))));
    }

    fn environment(&mut self, shape: &'a Shape) {
        let (cpu, megabytes) =
            (shape.parts_of(PartKind::Cpu).next(), |bytes: f64| (bytes / MEGABYTE).floor());
        self.number("GLUE2ExecutionEnvironmentTotalInstances", Some(shape.names.len() as f64));
        self.number("GLUE2ExecutionEnvironmentLogicalCPUs", shape.cores.map(Into::into));
        self.0.push((
            "GLUE2ExecutionEnvironmentMainMemorySize",
            shape.memory.map_or(Value::Unknown, |bytes| Value::Number(megabytes(bytes as f64))),
        ));
        self.text(
            "GLUE2ExecutionEnvironmentPlatform",
            cpu.and_then(|cpu| label(&cpu.thing, &PLATFORMS)).unwrap_or("undefinedvalue"),
        );
        self.text(
            "GLUE2ExecutionEnvironmentCPUVendor",
            cpu.and_then(|cpu| label(&cpu.thing, &VENDORS)).unwrap_or_default(),
        );
        self.text("GLUE2ExecutionEnvironmentCPUModel", cpu.map_or("", |cpu| cpu.label()));
        self.text("GLUE2ExecutionEnvironmentOSFamily", "linux");
        self.text("GLUE2ExecutionEnvironmentConnectivityIn", "undefined");
        self.text("GLUE2ExecutionEnvironmentConnectivityOut", "undefined");
        for (_, label) in NETWORKS.iter().filter(|(class, _)| {
            shape.parts_of(PartKind::Network).any(|adapter| adapter.thing.is(class))
        }) {
            self.text("GLUE2ExecutionEnvironmentNetworkInfo", *label);
        }
        self.number("gridloreDiskSize", shape.disk.map(|bytes| megabytes(bytes as f64)));
        self.number("gridloreGPUs", Some(shape.gpus().into()));
        let best = |property: Term| {
            shape
                .parts_of(PartKind::Gpu)
                .filter_map(|gpu| gpu.thing.number(&property))
                .reduce(f64::max)
        };
        self.number("gridloreGPUMemory", best(gl::MEMORY).map(megabytes));
        self.number(
            "gridloreGPUCapability",
            best(gl::CAPABILITY).map(|version| (version * 10.0).round()),
        );
        match &shape.names[..] {
            [only] => self.text("gridloreMachines", only.as_str()),
            names => self.text(
                "gridloreMachines",
                hostlist::fold(names.iter().map(|name| name.as_str())).join(","),
            ),
        }
    }
}
