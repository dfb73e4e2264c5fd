//! The folder that holds a site, and the small files in it.

use crate::{Context, Error, Result};
use gridlore_model::codec;
use gridlore_trust::{Certificate, PublicKey, SecretKey};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

const KEY_FORMAT: u8 = 1;
pub const SOCKET: &str = "peer.sock";
const IDENTITY: &str = "site.key";
const TOKEN: &str = "http.token";

/// Who a site is. It never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub key: SecretKey,
    pub certificate: Certificate,
    pub federation: PublicKey,
    /// The members that its invitation named.
    pub contacts: Vec<(PublicKey, Vec<String>)>,
}

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(std::path::absolute(&path).unwrap_or(path.as_ref().into()))
    }

    /// `$XDG_DATA_HOME/gridlore`.
    pub fn usual() -> Result<Self> {
        let data =
            std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
        Ok(Self::new(
            data.ok_or(Error::bad_input(
                "there is no home folder; name the site's folder with --dir",
            ))?
            .join("gridlore"),
        ))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn settings_file(&self) -> PathBuf {
        self.0.join("site.toml")
    }

    /// The peer holds it while it runs, and so does a command that changes the site without a peer.
    pub fn lock_file(&self) -> PathBuf {
        self.0.join("peer.lock")
    }

    pub fn has_site(&self) -> bool {
        self.0.join(IDENTITY).exists()
    }

    pub(crate) fn require_site(&self) -> Result<()> {
        match fs::metadata(self.0.join(IDENTITY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::failed(format!(
                "there is no site in {}; make one with `gridlore init NAME` or `gridlore join TOKEN`, or name another folder with --dir",
                self.0.display()
            ))),
            found => found.map(drop).doing(format_args!("open the site in {}", self.0.display())),
        }
    }

    /// Replaces a file whole, readable by the site's account alone.
    pub(crate) fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = path.with_added_extension("new");
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(bytes)?;
            file.sync_all()?;
            // Root may be changing another account's site.
            let owner = fs::metadata(&self.0)?;
            if rustix::process::geteuid().is_root() {
                use std::os::unix::fs::MetadataExt;
                std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
            }
            fs::rename(&draft, path)?;
            File::open(&self.0)?.sync_all()
        };
        write().doing(format_args!("write {}", path.display()))
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        self.require_site()?;
        let path = self.0.join(IDENTITY);
        let action = format!("read {}", path.display());
        codec::decode(KEY_FORMAT, &fs::read(&path).doing(&action)?).doing(action)
    }

    /// The files that nobody else must read.
    pub(crate) fn secrets(&self) -> [PathBuf; 2] {
        [IDENTITY, TOKEN].map(|name| self.0.join(name))
    }
    pub(crate) fn save_identity(&self, identity: &Identity) -> Result<()> {
        self.write(&self.0.join(IDENTITY), &codec::encode(KEY_FORMAT, identity))
    }

    /// The bearer token for HTTP. Deleting its file makes a new one.
    pub fn token(&self) -> Result<String> {
        let path = self.0.join(TOKEN);
        if let Some(token) = fs::read_to_string(&path).ok().filter(|token| token.trim().len() >= 16)
        {
            return Ok(token.trim().into());
        }
        let token = SecretKey::generate().public().to_string();
        self.write(&path, token.as_bytes()).map(|()| token)
    }
}
