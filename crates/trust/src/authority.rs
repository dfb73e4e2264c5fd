//! Who may invite, appoint and revoke: the founder, and whoever an admin has appointed.

use crate::{PublicKey, SecretKey, Signable, Signed};
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};

/// How many appointments may stand between the founder and an admin.
pub const MAX_CHAIN: usize = 16;

/// Names one signed statement.
pub type Fingerprint = [u8; 16];

/// The site with this key is an admin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Appointment(pub PublicKey);

impl Signable for Appointment {
    const PURPOSE: &'static str = "gridlore appointment";
}

/// The site of this name is no longer a member, and the name is never used again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub name: SiteName,
    pub key: PublicKey,
    /// What it had signed as an admin until then. That stands, and nothing else that it signs does.
    pub spared: Vec<Fingerprint>,
}

impl Signable for Revocation {
    const PURPOSE: &'static str = "gridlore revocation";
}

/// A statement by an admin, with the appointments that lead from the founder to that admin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Official<T> {
    pub(crate) chain: Vec<Signed<Appointment>>,
    pub(crate) signed: Signed<T>,
}

impl<T: Signable> Official<T> {
    pub fn value(&self) -> &T {
        &self.signed.value
    }

    /// Each statement from the first appointment to this one, with the key that must have signed it.
    pub(crate) fn links<'a>(
        &'a self,
        founder: &'a PublicKey,
    ) -> impl Iterator<Item = (&'a PublicKey, Fingerprint)> {
        let signers = [founder].into_iter().chain(self.chain.iter().map(|link| &link.value.0));
        signers.zip(self.chain.iter().map(Signed::fingerprint).chain([self.signed.fingerprint()]))
    }

    pub fn is_valid_in(&self, founder: &PublicKey) -> bool {
        let last = self
            .chain
            .iter()
            .take(MAX_CHAIN)
            .try_fold(founder, |signer, link| link.is_by(signer).then_some(&link.value.0));
        self.chain.len() <= MAX_CHAIN && last.is_some_and(|admin| self.signed.is_by(admin))
    }
}

/// A site's power to make official statements.
pub struct Admin<'a> {
    pub(crate) key: &'a SecretKey,
    pub(crate) founder: PublicKey,
    pub(crate) chain: Vec<Signed<Appointment>>,
}

impl<'a> Admin<'a> {
    /// A federation is known by its founder's key.
    pub fn founder(key: &'a SecretKey) -> Self {
        Self { key, founder: key.public(), chain: Vec::new() }
    }

    /// `None` if the new admin would be too far from the founder.
    pub fn appoint(&self, key: PublicKey) -> Option<Decree> {
        (self.chain.len() < MAX_CHAIN).then(|| Decree::Appoint(self.sign(Appointment(key))))
    }

    pub fn sign<T: Signable>(&self, value: T) -> Official<T> {
        Official { chain: self.chain.clone(), signed: self.key.sign(value) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Decree {
    Appoint(Official<Appointment>),
    Revoke(Official<Revocation>),
    /// A site revokes itself.
    Leave(Box<crate::Certificate>, Signed<Revocation>),
}

impl Decree {
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        match self {
            Self::Appoint(official) => official.signed.fingerprint(),
            Self::Revoke(official) => official.signed.fingerprint(),
            Self::Leave(_, signed) => signed.fingerprint(),
        }
    }
}
