//! Inviting a site.

use crate::{Error, Result, api::Invite, site::Site};
use gridlore_model::SiteName;
use gridlore_trust::{Invitation, Roster};
use std::time::SystemTime;

/// How many members an invitation names, any of which can let the new site in.
const CONTACTS: usize = 3;
const ADDRESSES_PER_CONTACT: usize = 4;

impl Site {
    /// `running` are the members to name first after this one.
    pub fn invite(
        &self,
        roster: &Roster,
        running: &[SiteName],
        Invite { name, valid_for }: &Invite,
    ) -> Result<String> {
        let admin = self.folder.admin_key()?.ok_or(Error::failed(
            "only an admin of the federation can invite, and this site is none",
        ))?;
        if roster.get(name).is_some() {
            return Err(Error::bad_input(format!("{name} is a member already")));
        }
        let mut members: Vec<_> = roster.members().collect();
        members
            .sort_by_key(|member| (member.name() != self.name(), !running.contains(member.name())));
        let contacts = members.iter().take(CONTACTS).map(|member| {
            (
                *member.key(),
                member.addresses().iter().take(ADDRESSES_PER_CONTACT).cloned().collect(),
            )
        });
        let expires = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_add(*valid_for)
            .as_secs();
        Ok(Invitation::new(&admin, name.clone(), expires, contacts.collect()).to_string())
    }
}
