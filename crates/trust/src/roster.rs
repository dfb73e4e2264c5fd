//! The members of a federation, as one peer knows them.
//!
//! A name keeps the first key that it was seen with. That is what makes an invitation admit one
//! site, and it means that a token which leaks after use cannot take the name over.

use crate::{Certificate, PublicKey, Signable, Signed};
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{collections::BTreeMap, sync::Arc};

pub const MAX_ADDRESSES: usize = 16;
const MAX_ADDRESS_BYTES: usize = 300;

/// Where a site listens. It signs a new one at every start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub generation: u64,
    /// Each is `host:port`.
    pub addresses: Vec<String>,
}

impl Signable for Contact {
    const PURPOSE: &'static str = "gridlore contact";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub certificate: Certificate,
    pub contact: Signed<Contact>,
}

impl Member {
    pub fn name(&self) -> &SiteName {
        self.certificate.name()
    }

    pub fn key(&self) -> &PublicKey {
        self.certificate.key()
    }

    pub fn generation(&self) -> u64 {
        self.contact.value.generation
    }

    pub fn addresses(&self) -> &[String] {
        &self.contact.value.addresses
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("its certificate is not from this federation's admin")]
    NotCertified,
    #[error("its invitation expired before it was used")]
    Expired,
    #[error("its invitation, or its name, was already used by another site")]
    Taken,
    #[error("its addresses are too many, too long or not signed by it")]
    BadContact,
}

#[derive(Clone, Debug)]
pub struct Roster {
    federation: PublicKey,
    members: BTreeMap<SiteName, Arc<Member>>,
    names: BTreeMap<PublicKey, SiteName>,
    digest: u64,
}

impl Roster {
    pub fn new(federation: PublicKey) -> Self {
        Self { federation, members: BTreeMap::new(), names: BTreeMap::new(), digest: 0 }
    }

    pub fn federation(&self) -> &PublicKey {
        &self.federation
    }

    pub fn get(&self, name: &SiteName) -> Option<&Arc<Member>> {
        self.members.get(name)
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = &Arc<Member>> {
        self.members.values()
    }

    /// Equal for two rosters that have nothing to tell each other.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// Takes a site that presents itself at `now`, in seconds since 1970. Says whether that was news.
    pub fn admit(&mut self, member: Member, now: u64) -> Result<bool, Refusal> {
        let is_stranger = !self.members.contains_key(member.name());
        if is_stranger && member.certificate.voucher.value.expires < now {
            let certified = member.certificate.is_valid_in(&self.federation);
            return Err(if certified { Refusal::Expired } else { Refusal::NotCertified });
        }
        self.learn(member)
    }

    /// Takes a site that another member has admitted, whenever that was.
    pub fn learn(&mut self, member: Member) -> Result<bool, Refusal> {
        let known = self.members.get(member.name());
        if known.is_some_and(|known| **known == member) {
            return Ok(false);
        }
        if !member.certificate.is_valid_in(&self.federation) {
            return Err(Refusal::NotCertified);
        }
        let addresses = member.addresses();
        if addresses.len() > MAX_ADDRESSES
            || addresses.iter().any(|address| address.len() > MAX_ADDRESS_BYTES)
            || !member.contact.is_by(member.key())
        {
            return Err(Refusal::BadContact);
        }
        match known {
            Some(known) if known.key() != member.key() => return Err(Refusal::Taken),
            Some(known) if known.generation() >= member.generation() => return Ok(false),
            Some(known) => self.digest ^= fingerprint(known),
            None if self.names.contains_key(member.key()) => return Err(Refusal::Taken),
            None => {}
        }
        self.digest ^= fingerprint(&member);
        self.names.insert(*member.key(), member.name().clone());
        self.members.insert(member.name().clone(), Arc::new(member));
        Ok(true)
    }
}

fn fingerprint(member: &Member) -> u64 {
    let hash = Sha256::new()
        .chain_update(member.name().as_str())
        .chain_update(member.generation().to_be_bytes())
        .finalize();
    hash.iter().take(8).fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Invitation, SecretKey};

    fn member(invitation: &Invitation, key: &SecretKey, generation: u64) -> Member {
        let contact = Contact { generation, addresses: vec![format!("127.0.0.1:{generation}")] };
        Member { certificate: invitation.certify(key.public()), contact: key.sign(contact) }
    }

    fn federation() -> (Roster, Invitation) {
        let admin = SecretKey::generate();
        (Roster::new(admin.public()), Invitation::new(&admin, "lyon".parse().unwrap(), 100, vec![]))
    }

    #[test]
    fn an_invitation_admits_one_site() {
        let (mut roster, invitation) = federation();
        assert_eq!(roster.admit(member(&invitation, &SecretKey::generate(), 1), 50), Ok(true));
        let second = member(&invitation, &SecretKey::generate(), 2);
        assert_eq!(roster.admit(second.clone(), 50), Err(Refusal::Taken));
        assert_eq!(roster.learn(second), Err(Refusal::Taken));
    }

    #[test]
    fn expiry_stops_a_newcomer_but_not_a_member() {
        let (mut roster, invitation) = federation();
        let key = SecretKey::generate();
        assert_eq!(roster.admit(member(&invitation, &key, 1), 101), Err(Refusal::Expired));
        assert_eq!(roster.learn(member(&invitation, &key, 1)), Ok(true));
        assert_eq!(roster.admit(member(&invitation, &key, 2), 999), Ok(true));
    }

    #[test]
    fn another_federations_site_is_refused() {
        let ((mut roster, _), (_, foreign)) = (federation(), federation());
        let stranger = member(&foreign, &SecretKey::generate(), 1);
        assert_eq!(roster.admit(stranger, 50), Err(Refusal::NotCertified));
    }

    #[test]
    fn only_a_site_moves_itself_and_its_newest_address_wins() {
        let (mut roster, invitation) = federation();
        let key = SecretKey::generate();
        for generation in [1, 3, 2] {
            roster.learn(member(&invitation, &key, generation)).unwrap();
        }
        let mut moved = member(&invitation, &key, 9);
        moved.contact = SecretKey::generate().sign(moved.contact.value);
        assert_eq!(roster.learn(moved), Err(Refusal::BadContact));
        let addresses: Vec<_> = roster.members().flat_map(|member| member.addresses()).collect();
        assert_eq!(addresses, ["127.0.0.1:3"]);
    }
}
