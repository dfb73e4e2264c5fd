//! The attributes that each kind of entry has, and how their values are read.

use crate::tree::{Entry, Kind};
use gridlore_model::{Part, PartKind, Shape, Term, hostlist, term::gl};
use gridlore_scheduler::Load;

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

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Text(&'a str),
    Number(u64),
    /// What the schema demands and the site has not stated. It is shown as 0, and no comparison holds.
    Unstated,
    /// What only its site knows, when that has not told. It is not shown, and nothing holds of it.
    Untold,
}

/// A number of a machine that discovery can search by.
#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Cores,
    Memory,
    Disk,
    Gpus,
    /// Of the accelerator, or of the environment's best.
    GpuMemory,
    GpuCapability,
}

#[derive(Clone, Copy)]
pub enum Source {
    Fixed(&'static [&'static str]),
    /// The ID of the entry of this kind that is this one, or belongs to it.
    Id(Kind),
    /// A directory has no empty values, so an empty text is none.
    Text(for<'a> fn(&Entry<'a>) -> Option<&'a str>),
    Composed(fn(&Entry) -> Option<String>),
    Number(fn(&Entry) -> Option<u64>),
    Figure(Figure),
    Live(fn(&Load) -> u64),
    Networks,
    Machines,
}

#[derive(Clone, Copy)]
pub struct Attribute(pub &'static str, pub Source);

use Source::{Composed, Fixed, Id, Live, Number, Text};

const SERVER: &[Attribute] = &[
    Attribute("namingContexts", Fixed(&["o=glue"])),
    Attribute("supportedLDAPVersion", Fixed(&["3"])),
    Attribute("supportedControl", Fixed(&["1.2.840.113556.1.4.319"])),
    Attribute("vendorName", Fixed(&["gridlore"])),
    Attribute("vendorVersion", Fixed(&[env!("CARGO_PKG_VERSION")])),
];
const DOMAIN: &[Attribute] = &[Attribute("GLUE2EntityName", Id(Kind::Domain))];
const SERVICE: &[Attribute] = &[
    Attribute("GLUE2ServiceType", Fixed(&["gridlore"])),
    Attribute("GLUE2ServiceQualityLevel", Fixed(&["production"])),
    Attribute("GLUE2ServiceCapability", Fixed(&["executionmanagement.jobexecution"])),
    Attribute("GLUE2ServiceAdminDomainForeignKey", Id(Kind::Domain)),
    Attribute("GLUE2ComputingServiceTotalJobs", Live(|load| load.running + load.queued)),
    Attribute("GLUE2ComputingServiceRunningJobs", Live(|load| load.running)),
    Attribute("GLUE2ComputingServiceWaitingJobs", Live(|load| load.queued)),
];
const SHARE: &[Attribute] = &[
    Attribute("GLUE2ShareServiceForeignKey", Id(Kind::Service)),
    Attribute(
        "GLUE2ComputingShareServingState",
        Text(|entry| Some(if entry.site?.is_paused { "queueing" } else { "production" })),
    ),
    Attribute(
        "GLUE2ComputingShareMaxWallTime",
        Number(|entry| Some(entry.site?.max_time?.as_secs())),
    ),
    Attribute("GLUE2ComputingShareTotalJobs", Live(|load| load.running + load.queued)),
    Attribute("GLUE2ComputingShareRunningJobs", Live(|load| load.running)),
    Attribute("GLUE2ComputingShareWaitingJobs", Live(|load| load.queued)),
    Attribute("GLUE2ComputingShareUsedSlots", Live(|load| load.cores[0])),
    Attribute(
        "GLUE2ComputingShareFreeSlots",
        Live(|load| load.cores[1].saturating_sub(load.cores[0])),
    ),
];
const MANAGER: &[Attribute] = &[
    Attribute("GLUE2ManagerProductName", Fixed(&["gridlore"])),
    Attribute("GLUE2ManagerServiceForeignKey", Id(Kind::Service)),
];
const ENVIRONMENT: &[Attribute] = &[
    Attribute("GLUE2ResourceManagerForeignKey", Id(Kind::Manager)),
    Attribute(
        "GLUE2ExecutionEnvironmentTotalInstances",
        Number(|entry| Some(entry.shape?.names.len() as u64)),
    ),
    Attribute("GLUE2ExecutionEnvironmentLogicalCPUs", Source::Figure(Figure::Cores)),
    Attribute("GLUE2ExecutionEnvironmentMainMemorySize", Source::Figure(Figure::Memory)),
    Attribute(
        "GLUE2ExecutionEnvironmentPlatform",
        Text(|entry| cpu(entry).and_then(|cpu| label(cpu, &PLATFORMS)).or(Some("undefinedvalue"))),
    ),
    Attribute("GLUE2ExecutionEnvironmentCPUVendor", Text(|entry| label(cpu(entry)?, &VENDORS))),
    Attribute("GLUE2ExecutionEnvironmentCPUModel", Text(|entry| Some(cpu(entry)?.label()))),
    Attribute("GLUE2ExecutionEnvironmentOSFamily", Fixed(&["linux"])),
    Attribute("GLUE2ExecutionEnvironmentConnectivityIn", Fixed(&["undefined"])),
    Attribute("GLUE2ExecutionEnvironmentConnectivityOut", Fixed(&["undefined"])),
    Attribute("GLUE2ExecutionEnvironmentNetworkInfo", Source::Networks),
    Attribute("gridloreDiskSize", Source::Figure(Figure::Disk)),
    Attribute("gridloreGPUs", Source::Figure(Figure::Gpus)),
    Attribute("gridloreGPUMemory", Source::Figure(Figure::GpuMemory)),
    Attribute("gridloreGPUCapability", Source::Figure(Figure::GpuCapability)),
    Attribute("gridloreMachines", Source::Machines),
];
const ACCELERATOR: &[Attribute] = &[
    Attribute("GLUE2AcceleratorEnvironmentExecutionEnvironmentForeignKey", Id(Kind::Environment)),
    Attribute("GLUE2AcceleratorEnvironmentType", Fixed(&["GPU"])),
    Attribute("GLUE2AcceleratorEnvironmentPhysicalAccelerators", Number(devices)),
    Attribute("GLUE2AcceleratorEnvironmentLogicalAccelerators", Number(devices)),
    Attribute("GLUE2AcceleratorEnvironmentVendor", Text(|entry| label(entry.gpu()?, &VENDORS))),
    Attribute("GLUE2AcceleratorEnvironmentModel", Text(|entry| Some(entry.gpu()?.label()))),
    Attribute("GLUE2AcceleratorEnvironmentMemory", Source::Figure(Figure::GpuMemory)),
    Attribute(
        "GLUE2AcceleratorEnvironmentComputeCapability",
        Composed(|entry| Some(format!("{:.1}", entry.gpu()?.thing.number(&gl::CAPABILITY)?))),
    ),
];

fn cpu<'a>(entry: &Entry<'a>) -> Option<&'a Part> {
    entry.shape?.parts_of(PartKind::Cpu).next()
}

fn devices(entry: &Entry) -> Option<u64> {
    Some(entry.gpu()?.count.into())
}

fn label(part: &Part, labels: &[(Term, &'static str)]) -> Option<&'static str> {
    labels.iter().find(|(class, _)| part.thing.is(class)).map(|(_, label)| *label)
}

impl Figure {
    fn of(self, entry: &Entry, shape: &Shape) -> Option<u64> {
        let of_gpu = |property: &Term| match entry.gpu() {
            Some(gpu) => gpu.thing.number(property),
            None => (shape.parts_of(PartKind::Gpu))
                .filter_map(|gpu| gpu.thing.number(property))
                .reduce(f64::max),
        };
        match self {
            Self::Cores => shape.cores.map(Into::into),
            Self::Memory => shape.memory.map(|bytes| bytes / MEGABYTE as u64),
            Self::Disk => shape.disk.map(|bytes| bytes / MEGABYTE as u64),
            Self::Gpus => Some(shape.gpus().into()),
            Self::GpuMemory => of_gpu(&gl::MEMORY).map(|bytes| (bytes / MEGABYTE) as u64),
            Self::GpuCapability => of_gpu(&gl::CAPABILITY).map(|it| (it * 10.0).round() as u64),
        }
    }
}

impl Attribute {
    /// The one that names entries of this kind.
    pub fn naming(kind: Kind) -> Self {
        Self(kind.naming_attribute(), kind.fixed_id().map_or(Id(kind), Fixed))
    }

    pub fn all_of(kind: Kind) -> impl Iterator<Item = Self> {
        let others = match kind {
            Kind::Server => SERVER,
            Kind::Suffix | Kind::Grid | Kind::Group => &[],
            Kind::Domain => DOMAIN,
            Kind::Service => SERVICE,
            Kind::Share => SHARE,
            Kind::Manager => MANAGER,
            Kind::Environment => ENVIRONMENT,
            Kind::Accelerator => ACCELERATOR,
        };
        std::iter::once(Self("objectClass", Fixed(kind.classes())))
            .chain((kind != Kind::Server).then(|| Self::naming(kind)))
            .chain(others.iter().copied())
    }

    pub fn is_live(&self) -> bool {
        matches!(self.1, Live(_))
    }

    pub fn is_numeric(&self) -> bool {
        matches!(self.1, Number(_) | Source::Figure(_) | Live(_))
    }

    /// Hands over each of its values. `room` is for those that have to be put together.
    pub fn read(&self, entry: &Entry, room: &mut String, mut each: impl FnMut(Value)) {
        match (self.1, entry.shape) {
            (Fixed(texts), _) => texts.iter().copied().map(Value::Text).for_each(each),
            (Id(kind), _) => each(Value::Text(entry.id(kind, room))),
            (Text(of), _) => of(entry)
                .filter(|text| !text.is_empty())
                .map(Value::Text)
                .into_iter()
                .for_each(each),
            (Composed(of), _) => of(entry).as_deref().map(Value::Text).into_iter().for_each(each),
            (Number(of), _) => of(entry).map(Value::Number).into_iter().for_each(each),
            (Live(of), _) => {
                let load = entry.site.and_then(|site| site.load.as_ref());
                each(load.map(of).map_or(Value::Untold, Value::Number))
            }
            (Source::Figure(figure), Some(shape)) => match figure.of(entry, shape) {
                Some(number) => each(Value::Number(number)),
                None if figure == Figure::Memory => each(Value::Unstated),
                None => {}
            },
            (Source::Networks, Some(shape)) => {
                for (class, label) in &NETWORKS {
                    if shape.parts_of(PartKind::Network).any(|adapter| adapter.thing.is(class)) {
                        each(Value::Text(label));
                    }
                }
            }
            (Source::Machines, Some(shape)) => match &shape.names[..] {
                [only] => each(Value::Text(only)),
                all => each(Value::Text(&hostlist::fold(all.iter().map(|it| &**it)).join(","))),
            },
            (_, None) => {}
        }
    }
}
