//! OpenLDAP with the GLUE2 schema, and an index on everything that the queries use but memory. A range
//! over 100,000 distinct values takes it seconds through an index, far longer than a scan.

use crate::{
    SITES,
    federation::shares,
    measure::{Server, free_port, output, timed},
};
use gridlore_sim::fleet::{Machine, Query};
use std::{
    fmt::Write as _,
    fs,
    io::{BufReader, Read, Write},
    net::TcpStream,
    process::Command,
};
use tempfile::TempDir;

const ENVIRONMENT: &str = "GLUE2ExecutionEnvironment";
/// GLUE 2.0 has no attributes for these.
const EXTRA: [&str; 4] = ["gpuCount", "gpuCapability", "gpuMemory", "diskSize"];

pub struct OpenLdap {
    pub server: Server,
    pub client: Client,
    _root: TempDir,
}

/// For OpenLDAP, or with a token for gridlore's directory.
pub struct Client {
    port: u16,
    token: Option<String>,
    connection: BufReader<TcpStream>,
}

fn configuration(database: &str) -> String {
    let files = output(Command::new("dpkg").args(["-L", "slapd", "glue-schema"]));
    let mut text = String::new();
    for schema in ["/core.schema", "/GLUE20.schema"] {
        writeln!(text, "include {}", files.lines().find(|file| file.ends_with(schema)).unwrap())
            .unwrap();
    }
    for (number, name) in EXTRA.iter().enumerate() {
        let integer = "EQUALITY integerMatch ORDERING integerOrderingMatch SYNTAX 1.3.6.1.4.1.1466.115.121.1.27";
        writeln!(text, "attributetype ( 2.999.1.{number} NAME '{name}' {integer} SINGLE-VALUE )")
            .unwrap();
    }
    text + &format!(
        "objectclass ( 2.999.2.1 NAME 'gpuNode' AUXILIARY MAY ( {} ) )\n\
         moduleload back_mdb\nloglevel 0\nsizelimit unlimited\n\
         database mdb\ndirectory {database}\nmaxsize 4294967296\nsuffix o=glue\nrootdn o=glue\n\
         index objectClass,GLUE2ResourceID,{ENVIRONMENT}NetworkInfo eq\n\
         index gpuCount,gpuCapability,gpuMemory eq\n",
        EXTRA.join(" $ ")
    )
}

fn entries(fleet: &[Machine]) -> String {
    let mut text = String::from("dn: o=glue\nobjectClass: organization\no: glue\n");
    for (site, machines) in shares(fleet, SITES).enumerate() {
        let group = format!("GLUE2GroupID=s{site},o=glue");
        write!(text, "\ndn: {group}\nobjectClass: GLUE2Group\nGLUE2GroupID: s{site}\n").unwrap();
        for machine @ Machine { cores, memory_mib, disk_mib, cpu, gpus, .. } in machines {
            let (name, network, e) = (machine.name(), machine.network(), ENVIRONMENT);
            write!(
                text,
                "\ndn: GLUE2ResourceID={name},{group}\nobjectClass: {e}\nobjectClass: gpuNode\n\
                 GLUE2ResourceID: {name}\nGLUE2ResourceManagerForeignKey: s{site}\n\
                 {e}Platform: amd64\n{e}OSFamily: linux\n{e}ConnectivityIn: FALSE\n{e}ConnectivityOut: TRUE\n\
                 {e}MainMemorySize: {memory_mib}\n{e}LogicalCPUs: {cores}\n{e}CPUModel: {cpu}\n\
                 {e}NetworkInfo: {network}\ndiskSize: {disk_mib}\n"
            )
            .unwrap();
            if let Some((count, (model, capability, mib))) = gpus {
                writeln!(text, "gpuCount: {count}\ngpuCapability: {capability}\ngpuMemory: {mib}\nGLUE2EntityOtherInfo: GPUModel={model}").unwrap();
            }
        }
    }
    text
}

/// Attribute, operator and value. All must hold.
fn conditions(query: &Query, is_ours: bool) -> Vec<(String, &'static str, String)> {
    let size = |mib: u64| if is_ours { (mib << 20) / 1_000_000 } else { mib };
    let (mut all, names) = (
        Vec::new(),
        if is_ours {
            ["gridloreGPUs", "gridloreGPUCapability", "gridloreGPUMemory", ""]
        } else {
            EXTRA
        },
    );
    if let Some((count, capability, mib)) = query.gpus {
        let least = names.into_iter().zip([count.into(), capability.into(), size(mib)]);
        all.extend(least.map(|(name, value)| (name.into(), ">=", value.to_string())));
    }
    if query.infiniband {
        all.push((
            format!("{ENVIRONMENT}NetworkInfo"),
            "=",
            if is_ours { "infiniband" } else { "InfiniBand" }.into(),
        ));
    }
    if let Some(range) = &query.memory_mib {
        let ends = [(">=", range.start()), ("<=", range.end())];
        all.extend(
            ends.map(|(op, mib)| {
                (format!("{ENVIRONMENT}MainMemorySize"), op, size(*mib).to_string())
            }),
        );
    }
    all
}

fn ber(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    [&[tag, 0x82][..], &(content.len() as u16).to_be_bytes(), &content].concat()
}

/// A search with all attributes, for each of the two directories in its own terms.
pub struct Search {
    base: String,
    is_subtree: bool,
    /// 0 for no limit.
    most: u8,
    conditions: Vec<(String, &'static str, String)>,
}

/// Searches that do not go by hardware.
#[derive(Clone, Copy)]
pub enum Lookup {
    Id,
    Name,
    Site,
    FirstTen,
}

impl Search {
    fn of(conditions: Vec<(String, &'static str, String)>) -> Self {
        Self { base: "o=glue".into(), is_subtree: true, most: 0, conditions }
    }

    /// A SearchRequest of RFC 4511.
    fn encode(&self) -> Vec<u8> {
        let text = |text: &str| ber(4, &[text.as_bytes()]);
        let filter = self.conditions.iter().flat_map(|(name, op, value)| {
            let tag = match *op {
                ">=" => 0xa5,
                "<=" => 0xa6,
                _ => 0xa3,
            };
            ber(tag, &[&text(name), &text(value)])
        });
        let (filter, scope) = (Vec::from_iter(filter), 2 * u8::from(self.is_subtree));
        let options = [10, 1, scope, 10, 1, 0, 2, 1, self.most, 2, 1, 0, 1, 1, 0];
        let request =
            ber(0x63, &[&text(&self.base), &options, &ber(0xa0, &[&filter]), &ber(0x30, &[])]);
        ber(0x30, &[&[2, 1, 1], &request])
    }
}

impl OpenLdap {
    pub fn start(fleet: &[Machine]) -> Self {
        let (root, port) = (tempfile::tempdir().unwrap(), free_port());
        let [settings, ldif] = ["slapd.conf", "fleet.ldif"].map(|name| root.path().join(name));
        fs::write(&settings, configuration(root.path().to_str().unwrap())).unwrap();
        fs::write(&ldif, entries(fleet)).unwrap();
        output(
            Command::new("/usr/sbin/slapadd").args(["-q", "-f"]).arg(&settings).arg("-l").arg(ldif),
        );
        let mut slapd = Command::new("/usr/sbin/slapd");
        slapd.args(["-d", "0", "-h", &format!("ldap://127.0.0.1:{port}"), "-f"]).arg(settings);
        let server = Server::start(&mut slapd, port);
        Self { server, client: Client::new(port, None), _root: root }
    }
}

impl Client {
    pub fn of(site: &gridlore_testnet::Status) -> Self {
        let port = site.ldap.as_ref().unwrap().rsplit(':').next().unwrap();
        Self::new(port.parse().unwrap(), site.token.clone())
    }

    fn new(port: u16, token: Option<String>) -> Self {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_nodelay(true).unwrap();
        if let Some(token) = &token {
            let bind = ber(
                0x60,
                &[&[2, 1, 3], &ber(4, &[b"cn=gridlore"]), &ber(0x80, &[token.as_bytes()])],
            );
            stream.write_all(&ber(0x30, &[&[2, 1, 1], &bind])).unwrap();
            stream.read_exact(&mut [0; 14]).unwrap();
        }
        Self { port, token, connection: BufReader::with_capacity(1 << 16, stream) }
    }
    pub fn query(&self, query: &Query) -> Search {
        Search::of(conditions(query, self.token.is_some()))
    }

    /// For a machine of the site that has this number and name.
    pub fn lookup(&self, lookup: Lookup, (number, site): (usize, &str), machine: &str) -> Search {
        let (id, parent) = match self.token {
            Some(_) => (
                format!("{site}/{machine}"),
                format!(
                    "GLUE2ServiceID={site}:service,GLUE2GroupID=resource,GLUE2DomainID={site},GLUE2GroupID=grid,o=glue"
                ),
            ),
            None => (machine.into(), format!("GLUE2GroupID=s{number},o=glue")),
        };
        let all = Search::of(vec![("objectClass".into(), "=", ENVIRONMENT.into())]);
        match lookup {
            Lookup::Id => Search::of(vec![("GLUE2ResourceID".into(), "=", id)]),
            Lookup::Name => {
                Search { base: format!("GLUE2ResourceID={id},{parent}"), is_subtree: false, ..all }
            }
            Lookup::Site => Search { base: parent, ..all },
            Lookup::FirstTen => Search { most: 10, ..all },
        }
    }

    /// The hits, and the milliseconds up to the reply's last byte, on an open connection.
    pub fn ask(&mut self, search: &Search) -> (usize, f64) {
        let (request, mut buffer) = (search.encode(), vec![0; 1 << 16]);
        timed(|| {
            self.connection.get_mut().write_all(&request).unwrap();
            let mut next_operation = || {
                self.connection.read_exact(&mut buffer[..2]).unwrap();
                let mut length = usize::from(buffer[1]);
                if length > 0x80 {
                    let digits = &mut buffer[..length - 0x80];
                    self.connection.read_exact(digits).unwrap();
                    length =
                        digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit));
                }
                self.connection.read_exact(&mut buffer[..length]).unwrap();
                // The message's id comes first.
                buffer[3]
            };
            std::iter::repeat_with(&mut next_operation).take_while(|tag| *tag == 0x64).count()
        })
    }

    /// The hits and the milliseconds of a whole `ldapsearch`.
    pub fn command_line(&self, search: &Search) -> (usize, f64) {
        let filter: String = search
            .conditions
            .iter()
            .map(|(name, op, value)| format!("({name}{op}{value})"))
            .collect();
        let mut command = Command::new("ldapsearch");
        command.args([
            "-LLL",
            "-x",
            "-b",
            &search.base,
            "-s",
            if search.is_subtree { "sub" } else { "base" },
            "-z",
            &search.most.to_string(),
            "-H",
            &format!("ldap://127.0.0.1:{}", self.port),
        ]);
        command.args(self.token.iter().flat_map(|token| ["-D", "cn=gridlore", "-w", token]));
        // A search that reaches its size limit exits with 4.
        let (ran, ms) = timed(|| command.arg(format!("(&{filter})")).output().unwrap());
        let found = String::from_utf8_lossy(&ran.stdout);
        (found.lines().filter(|line| line.starts_with("dn: ")).count(), ms)
    }
}
