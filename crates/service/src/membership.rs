//! What an admin does: inviting, promoting and revoking.

use crate::{
    Context, Error, Peer, Result,
    api::{Invite, Promote, Revoke},
    routing::{self, PeerRequest},
    site::Site,
};
use gridlore_discovery::Trace;
use gridlore_model::{
    SiteName,
    text::{some_of, suggestion},
};
use gridlore_trust::{Admin, Decree, Invitation, MAX_CHAIN, Member, Refusal, Roster};
use std::{sync::Arc, time::Duration};

/// How many members an invitation names, any of which can let the new site in.
const CONTACTS: usize = 3;
const ADDRESSES_PER_CONTACT: usize = 4;
/// How many members are told of a decree before the command returns. Gossip reaches the rest.
const WITNESSES: usize = 16;

fn member<'a>(roster: &'a Roster, name: &SiteName) -> Result<&'a Arc<Member>> {
    roster.get(name).ok_or_else(|| {
        if roster.is_revoked(name) {
            return Error::bad_input(format!("{name} has been revoked"));
        }
        let hint = suggestion(name.as_str(), roster.members().map(|member| member.name().as_str()));
        Error::bad_input(format!("{name} is not a member{hint}"))
    })
}

impl Site {
    fn as_admin(&self, roster: &Roster) -> Result<Admin<'_>> {
        roster.as_admin(&self.identity.key).ok_or_else(|| {
            let admins =
                roster.admins().next().map(|_| format!("; ask at {}", some_of(roster.admins(), 5)));
            Error::failed(format!(
                "only an admin of the federation may do that, and this site is none{}",
                admins.unwrap_or_default()
            ))
        })
    }

    /// `running` are the members to name first after this one.
    pub fn invite(
        &self,
        roster: &Roster,
        running: &[SiteName],
        Invite { name, valid_for }: &Invite,
    ) -> Result<String> {
        let admin = self.as_admin(roster)?;
        if roster.get(name).is_some() {
            return Err(Error::bad_input(format!("{name} is a member already")));
        } else if roster.is_revoked(name) {
            return Err(Error::bad_input(format!(
                "{name} was revoked, and its name cannot be used again"
            )));
        }
        let mut members: Vec<_> = roster.members().collect();
        members.sort_by_key(|member| {
            (
                !member.contact.value.dialable || member.contact.value.is_client,
                member.name() != self.name(),
                !running.contains(member.name()),
            )
        });
        let contacts = members.iter().take(CONTACTS).map(|member| {
            (
                *member.key(),
                member.addresses().iter().take(ADDRESSES_PER_CONTACT).cloned().collect(),
            )
        });
        let expires = gridlore_model::wall_clock().saturating_add(*valid_for).as_secs();
        Ok(Invitation::new(&admin, name.clone(), expires, contacts.collect()).to_string())
    }
}

impl Peer {
    async fn running_sites(&self) -> Vec<SiteName> {
        self.discovery
            .view(&mut Trace::default())
            .await
            .sites()
            .map(|record| record.site.clone())
            .collect()
    }

    pub(crate) fn is_revoked(&self) -> bool {
        *self.network.standing().borrow() == Some(Err(Refusal::Revoked))
    }

    /// The roster, for an admin's act. A revoked site's still shows it as a member.
    fn roster_to_act_on(&self) -> Result<Arc<Roster>> {
        let roster = self.network.roster().borrow().clone();
        (!self.is_revoked()).then_some(roster).ok_or(Error::failed("this site has been revoked"))
    }

    pub(crate) async fn invite(&self, invite: &Invite) -> Result<String> {
        let running = self.running_sites().await;
        self.site.invite(&*self.roster_to_act_on()?, &running, invite)
    }

    pub(crate) async fn promote(self: &Arc<Self>, Promote(name): Promote) -> Result<()> {
        let roster = self.roster_to_act_on()?;
        let (admin, member) = (self.site.as_admin(&roster)?, member(&roster, &name)?);
        if roster.admins().any(|admin| *admin == name) {
            return Ok(());
        }
        let decree = admin.appoint(*member.key()).ok_or(Error::failed(format!(
"this admin is {MAX_CHAIN} appointments from the founder, which is the most; promote from an earlier one"
)))?;
        self.decree(decree, Some(name)).await
    }

    pub(crate) async fn revoke(
        self: &Arc<Self>,
        Revoke { name, invitation }: Revoke,
    ) -> Result<()> {
        let roster = self.roster_to_act_on()?;
        let admin = self.site.as_admin(&roster)?;
        if roster.is_revoked(&name) {
            return Ok(());
        } else if !invitation {
            let hint = "`--invitation` cancels one that has not been used";
            roster.get(&name).ok_or(Error::bad_input(format!("{name} is not a member; {hint}")))?;
        }
        if name == *self.name() {
            return Err(Error::bad_input(
                "a site cannot revoke itself; promote another, and revoke this one from there",
            ));
        }
        self.decree(roster.revocation(&admin, &name), None).await
    }

    pub(crate) async fn leave(self: &Arc<Self>, caller: &crate::Caller) -> Result<()> {
        let roster = self.roster_to_act_on()?;
        let jobs = self
            .scheduling
            .read(|scheduler, _| {
                scheduler.home().active().len() + scheduler.provider().running().count()
            })
            .await;
        if roster.members().len() > 1 && roster.admins().eq([self.name()]) {
            return Err(Error::failed(
                "this site is the federation's only admin; `gridlore promote` another first",
            ));
        } else if jobs > 0 {
            return Err(Error::failed(
                "jobs of this site, or at it, have not ended; cancel its own, and `gridlore ban '*'` stops the rest",
            ));
        }
        let departure = roster
            .departure(&self.site.identity.key)
            .ok_or(Error::failed("this site is no member"))?;
        let others = self.witnesses(None).await;
        let request = PeerRequest::Decree(departure);
        let told = others
            .iter()
            .map(|site| routing::call::<()>(&self.network, site, &request, Duration::from_secs(5)));
        if !futures::future::join_all(told).await.iter().any(Result::is_ok) {
            return Err(Error::failed(
                "no other member answered, so nobody knows that this site leaves; try again later",
            ));
        }
        self.audit.act(caller, "leave", &[self.name()]);
        Ok(())
    }

    async fn witnesses(&self, first: Option<SiteName>) -> Vec<SiteName> {
        let others = self.running_sites().await.into_iter().filter(|site| site != self.name());
        first.into_iter().chain(others).take(WITNESSES).collect()
    }

    async fn decree(self: &Arc<Self>, decree: Decree, concerns: Option<SiteName>) -> Result<()> {
        let witnesses = self.witnesses(concerns).await;
        self.network.enact(decree).doing("make the decree")?;
        self.blocking(Self::save).await?;
        let told = futures::future::join_all(witnesses.iter().map(|site| self.network.meet(site)));
        let _ = tokio::time::timeout(Duration::from_secs(2), told).await;
        Ok(())
    }
}
