//! The members of a federation, as one peer knows them.
//!
//! A name keeps the first key that it was seen with. That is what makes an invitation admit one
//! site, and it means that a token which leaks after use cannot take the name over.

use crate::{
    Admin, Certificate, Decree, PublicKey, SecretKey, Signable, Signed,
    authority::{Official, Revocation},
};
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

pub const MAX_ADDRESSES: usize = 16;
pub const MAX_RELAYS: usize = 2;
const MAX_ADDRESS_BYTES: usize = 300;

/// How a site is reached. It signs a new one at every start, and whenever that changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub generation: u64,
    /// Counts the changes within one generation.
    pub revision: u64,
    /// Each is `host:port`.
    pub addresses: Vec<String>,
    /// False if most members cannot dial those addresses.
    pub dialable: bool,
    /// The members that pass connections on to it.
    pub relays: Vec<PublicKey>,
    /// Whether it only asks. Nobody counts on a client, or misses it.
    pub is_client: bool,
}

impl Contact {
    pub fn new(generation: u64, addresses: Vec<String>) -> Self {
        Self {
            generation,
            revision: 0,
            addresses,
            dialable: true,
            relays: Vec::new(),
            is_client: false,
        }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.addresses.iter().all(|address| {
            address.parse::<SocketAddr>().is_ok_and(|socket| socket.ip().is_loopback())
        })
    }
}
impl Signable for Contact {
    const PURPOSE: &'static str = "gridlore contact";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub certificate: Certificate,
    pub contact: Signed<Contact>,
    /// Some member says that it has long been gone. Its next contact ends that.
    pub dormant: bool,
}

impl Member {
    pub fn new(certificate: Certificate, contact: Signed<Contact>) -> Self {
        Self { certificate, contact, dormant: false }
    }

    pub fn name(&self) -> &SiteName {
        self.certificate.name()
    }

    pub fn key(&self) -> &PublicKey {
        self.certificate.key()
    }

    pub fn generation(&self) -> u64 {
        self.contact.value.generation
    }

    /// Orders its contacts.
    pub fn edition(&self) -> (u64, u64) {
        (self.generation(), self.contact.value.revision << 1 | u64::from(self.dormant))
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
    #[error("it, or the admin who invited it, has been revoked")]
    Revoked,
}

#[derive(Clone, Debug)]
pub struct Roster {
    federation: PublicKey,
    members: BTreeMap<SiteName, Arc<Member>>,
    names: BTreeMap<PublicKey, SiteName>,
    /// In the order in which they were taken.
    decrees: Vec<Arc<Decree>>,
    digest: u64,
}

impl Roster {
    pub fn new(federation: PublicKey) -> Self {
        Self {
            federation,
            members: BTreeMap::new(),
            names: BTreeMap::new(),
            decrees: Vec::new(),
            digest: 0,
        }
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
        if is_stranger
            && member.certificate.voucher.value().expires < now
            && !self.is_revoked(member.name())
        {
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
        if !self.is_in_good_standing(&member) {
            return Err(Refusal::Revoked);
        }
        let addresses = member.addresses();
        if addresses.len() > MAX_ADDRESSES
            || member.contact.value.relays.len() > MAX_RELAYS
            || addresses.iter().any(|address| address.len() > MAX_ADDRESS_BYTES)
            || !member.contact.is_by(member.key())
        {
            return Err(Refusal::BadContact);
        }
        match known {
            Some(known) if known.key() != member.key() => return Err(Refusal::Taken),
            Some(known) if known.edition() >= member.edition() => return Ok(false),
            Some(known) => self.digest ^= fingerprint(known),
            None if self.names.contains_key(member.key()) => return Err(Refusal::Taken),
            None => {}
        }
        self.digest ^= fingerprint(&member);
        self.names.insert(*member.key(), member.name().clone());
        self.members.insert(member.name().clone(), Arc::new(member));
        Ok(true)
    }

    pub fn decrees(&self) -> &[Arc<Decree>] {
        &self.decrees
    }

    /// Equal for two rosters that have the same decrees.
    pub fn decrees_digest(&self) -> u64 {
        self.decrees.iter().fold(0, |digest, decree| {
            digest ^ gridlore_model::codec::leading_bits(&decree.fingerprint())
        })
    }

    fn revocations(&self) -> impl Iterator<Item = &Revocation> {
        self.revocations_by(true).chain(self.revocations_by(false))
    }

    fn revocations_by(&self, admins: bool) -> impl Iterator<Item = &Revocation> {
        self.decrees.iter().filter_map(move |decree| match &**decree {
            Decree::Revoke(official) if admins => Some(official.value()),
            Decree::Leave(_, signed) if !admins => Some(&signed.value),
            _ => None,
        })
    }

    pub fn revoked(&self) -> impl Iterator<Item = &SiteName> {
        self.revocations().map(|revocation| &revocation.name)
    }

    pub fn is_revoked(&self, name: &SiteName) -> bool {
        self.revoked().any(|revoked| revoked == name)
    }

    /// Whether every admin behind a statement was one when it signed.
    fn stands<T: Signable>(&self, official: &Official<T>) -> bool {
        self.revocations().next().is_none()
            || official.links(&self.federation).all(|(signer, statement)| {
                // What a site says when it leaves does not change an admin's revocation of it.
                let against = |admins| {
                    self.revocations_by(admins).filter(|revocation| revocation.key == *signer)
                };
                let mut against = against(against(true).next().is_some()).peekable();
                against.peek().is_none()
                    || against.any(|revocation| revocation.spared.contains(&statement))
            })
    }
    fn is_in_force(&self, decree: &Decree) -> bool {
        match decree {
            Decree::Appoint(official) => self.stands(official),
            Decree::Revoke(official) => self.stands(official),
            Decree::Leave(..) => true,
        }
    }

    fn is_in_good_standing(&self, member: &Member) -> bool {
        self.revocations()
            .all(|revocation| revocation.name != *member.name() && revocation.key != *member.key())
            && self.stands(&member.certificate.voucher)
    }

    /// The appointments from the founder to the member with this key, if it is an admin.
    fn chain_to(&self, key: &PublicKey) -> Option<Vec<Signed<crate::Appointment>>> {
        self.names.get(key)?;
        let appointed = self.decrees.iter().find_map(|decree| match &**decree {
            Decree::Appoint(official) if official.value().0 == *key && self.stands(official) => {
                Some([&official.chain[..], std::slice::from_ref(&official.signed)].concat())
            }
            _ => None,
        });
        if *key == self.federation { Some(Vec::new()) } else { appointed }
    }

    pub fn admins(&self) -> impl Iterator<Item = &SiteName> {
        self.members()
            .filter(|member| self.chain_to(member.key()).is_some())
            .map(|member| member.name())
    }

    /// `None` unless the site with this key is an admin.
    pub fn as_admin<'a>(&self, key: &'a SecretKey) -> Option<Admin<'a>> {
        Some(Admin { key, founder: self.federation, chain: self.chain_to(&key.public())? })
    }

    /// A decree that ends a site's membership, and leaves standing what it has done as an admin.
    pub fn revocation(&self, admin: &Admin, name: &SiteName) -> Decree {
        Decree::Revoke(admin.sign(self.ending_of(name)))
    }

    /// The decree by which the member with this key leaves.
    pub fn departure(&self, key: &SecretKey) -> Option<Decree> {
        let name = self.names.get(&key.public())?;
        Some(Decree::Leave(
            Box::new(self.get(name)?.certificate.clone()),
            key.sign(self.ending_of(name)),
        ))
    }

    fn ending_of(&self, name: &SiteName) -> Revocation {
        // No site has this key, so a name that is only invited is barred and no more.
        let key = self.get(name).map_or(PublicKey([0; 32]), |member| *member.key());
        let vouchers =
            self.members().flat_map(|member| member.certificate.voucher.links(&self.federation));
        let decrees = self.decrees.iter().flat_map(|decree| match &**decree {
            Decree::Appoint(official) => official.links(&self.federation).collect::<Vec<_>>(),
            Decree::Revoke(official) => official.links(&self.federation).collect(),
            Decree::Leave(..) => Vec::new(),
        });
        let spared = vouchers
            .chain(decrees)
            .filter(|(signer, _)| **signer == key)
            .map(|(_, statement)| statement);
        let spared = spared.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
        Revocation { name: name.clone(), key, spared }
    }

    /// Takes an admin's decree. Says whether that was news.
    pub fn enact(&mut self, decree: Arc<Decree>) -> Result<bool, Refusal> {
        if self.decrees.contains(&decree) {
            return Ok(false);
        }
        let is_valid = match &*decree {
            Decree::Appoint(official) => official.is_valid_in(&self.federation),
            Decree::Revoke(official) => official.is_valid_in(&self.federation),
            Decree::Leave(certificate, signed) => {
                let Revocation { name, key, .. } = &signed.value;
                // Each key leaves once, and a used invitation cannot put out the site that used it.
                (name, key) == (certificate.name(), certificate.key())
                    && self.get(name).is_none_or(|member| member.key() == key)
                    && self.revocations_by(false).all(|earlier| earlier.key != *key)
                    && certificate.is_valid_in(&self.federation)
                    && signed.is_by(key)
            }
        };
        if !(is_valid && self.is_in_force(&decree)) {
            return Err(if is_valid { Refusal::Revoked } else { Refusal::NotCertified });
        }
        self.digest ^= gridlore_model::codec::leading_bits(&decree.fingerprint());
        self.decrees.push(decree);
        // Other peers refuse what an admin decreed while it was being revoked, so this one forgets it.
        while let Some(index) = self.decrees.iter().position(|decree| !self.is_in_force(decree)) {
            self.digest ^=
                gridlore_model::codec::leading_bits(&self.decrees.remove(index).fingerprint());
        }
        for member in self
            .members()
            .filter(|member| !self.is_in_good_standing(member))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.digest ^= fingerprint(&member);
            self.members.remove(member.name());
            self.names.remove(member.key());
        }
        Ok(true)
    }
}

fn fingerprint(member: &Member) -> u64 {
    let hash = Sha256::new()
        .chain_update(member.name().as_str())
        .chain_update(member.generation().to_be_bytes())
        .chain_update(member.edition().1.to_be_bytes())
        .finalize();
    gridlore_model::codec::leading_bits(&hash)
}
#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Appointment, Invitation};

    fn member(invitation: &Invitation, key: &SecretKey, generation: u64) -> Member {
        let contact = Contact::new(generation, vec![format!("127.0.0.1:{generation}")]);
        Member::new(invitation.certify(key.public()), key.sign(contact))
    }

    #[test]
    fn a_revoked_founder_cannot_take_its_invitees_along_by_leaving() {
        let [founder, other] = [(); 2].map(|()| SecretKey::generate());
        let (mut roster, admin, name) =
            (Roster::new(founder.public()), Admin::founder(&founder), "first".parse().unwrap());
        let own = Member::new(
            Certificate::of_founder(&founder, name),
            founder.sign(Contact::new(1, vec![])),
        );
        roster.learn(own.clone()).unwrap();
        let early_departure = roster.departure(&founder).unwrap();
        roster
            .learn(member(
                &Invitation::new(&admin, "lyon".parse().unwrap(), 100, vec![]),
                &other,
                1,
            ))
            .unwrap();
        roster.enact(Decree::Appoint(admin.sign(Appointment(other.public()))).into()).unwrap();
        roster
            .enact(roster.revocation(&roster.as_admin(&other).unwrap(), own.name()).into())
            .unwrap();
        roster.enact(early_departure.into()).unwrap();
        assert_eq!(roster.admins().map(SiteName::as_str).collect::<Vec<_>>(), ["lyon"]);
    }

    fn federation() -> (Roster, Invitation) {
        let admin = SecretKey::generate();
        (
            Roster::new(admin.public()),
            Invitation::new(&Admin::founder(&admin), "lyon".parse().unwrap(), 100, vec![]),
        )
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
    fn a_revoked_admins_past_acts_stand_and_its_later_ones_do_not() {
        let [a, b, c, d] = std::array::from_fn(|_| SecretKey::generate());
        let founder = Member::new(
            Certificate::of_founder(&a, "a".parse().unwrap()),
            a.sign(Contact::new(1, vec![])),
        );
        let invited = |admin: &Admin, name: &str, key| {
            member(&Invitation::new(admin, name.parse().unwrap(), 100, vec![]), key, 1)
        };
        let (mut roster, first) = (Roster::new(a.public()), Admin::founder(&a));
        for member in [founder.clone(), invited(&first, "b", &b), invited(&first, "c", &c)] {
            roster.learn(member).unwrap();
        }
        assert!(roster.as_admin(&b).is_none());
        let usurped = Admin::founder(&b).sign(Appointment(b.public()));
        assert_eq!(roster.enact(Arc::new(Decree::Appoint(usurped))), Err(Refusal::NotCertified));
        roster.enact(Arc::new(Decree::Appoint(first.sign(Appointment(b.public()))))).unwrap();
        let second = roster.as_admin(&b).unwrap();
        let (mut elsewhere, revocation) =
            (roster.clone(), Arc::new(roster.revocation(&second, founder.name())));
        let third = invited(&first, "c", &c);
        elsewhere.enact(Arc::new(elsewhere.revocation(&first, third.name()))).unwrap();
        roster.enact(revocation.clone()).unwrap();
        elsewhere.enact(revocation).unwrap();
        elsewhere.learn((**roster.get(third.name()).unwrap()).clone()).unwrap();
        assert_eq!(elsewhere.digest(), roster.digest(), "the order of two decrees matters");

        assert_eq!(roster.learn(founder), Err(Refusal::Revoked));
        assert_eq!(roster.learn(invited(&first, "d", &d)), Err(Refusal::Revoked));
        assert_eq!(roster.learn(invited(&second, "a", &d)), Err(Refusal::Revoked));
        let revenge = roster.revocation(&first, &"b".parse().unwrap());
        assert_eq!(roster.enact(Arc::new(revenge)), Err(Refusal::Revoked));
        assert_eq!(roster.learn(invited(&second, "d", &d)), Ok(true));
        let names =
            |names: Vec<&SiteName>| names.iter().map(|name| name.as_str()).collect::<String>();
        assert_eq!(
            [
                names(roster.members().map(|member| member.name()).collect()),
                names(roster.admins().collect())
            ],
            ["bcd", "b"]
        );
    }

    #[test]
    fn only_a_site_moves_itself_and_its_newest_address_wins() {
        let (mut roster, invitation) = federation();
        let key = SecretKey::generate();
        for generation in [1, 3, 2] {
            roster.learn(member(&invitation, &key, generation)).unwrap();
        }
        for (generation, dormant, is_news) in
            [(3, true, true), (3, false, false), (4, false, true), (3, true, false)]
        {
            let mut roster_entry = member(&invitation, &key, generation);
            roster_entry.dormant = dormant;
            assert_eq!(roster.learn(roster_entry), Ok(is_news));
        }
        let mut moved = member(&invitation, &key, 9);
        moved.contact = SecretKey::generate().sign(moved.contact.value);
        assert_eq!(roster.learn(moved), Err(Refusal::BadContact));
        let addresses: Vec<_> = roster.members().flat_map(|member| member.addresses()).collect();
        assert_eq!(addresses, ["127.0.0.1:4"]);
    }

    #[test]
    fn appointments_reach_only_so_far_from_the_founder() {
        let keys: [_; crate::MAX_CHAIN + 2] = std::array::from_fn(|_| SecretKey::generate());
        let mut admin = Admin::founder(&keys[0]);
        for (depth, key) in keys.iter().enumerate().skip(1) {
            assert_eq!(admin.appoint(key.public()).is_some(), depth <= crate::MAX_CHAIN);
            admin.chain.push(admin.key.sign(Appointment(key.public())));
            admin.key = key;
            let invitation = Invitation::new(&admin, "lyon".parse().unwrap(), 100, vec![]);
            let admitted = Roster::new(keys[0].public()).learn(member(&invitation, key, 1));
            assert_eq!(admitted.is_ok(), depth <= crate::MAX_CHAIN);
        }
    }
}
