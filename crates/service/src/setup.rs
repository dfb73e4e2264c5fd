//! Making a site: founding a federation, or joining one.

use crate::{Context, Error, Folder, Result, api::Load, folder::Identity, settings, site::Site};
use gridlore_formats::host;
use gridlore_model::SiteName;
use gridlore_network::{Config, Network};
use gridlore_trust::{Certificate, Invitation, Member, Refusal, Roster, SecretKey};
use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

/// Set once a member has let this site in.
pub(crate) const ADMITTED: &str = "admitted";
const JOIN_PATIENCE: Duration = Duration::from_secs(5);
/// Members judge expiry by their own clocks. This site's may be off by this much.
const CLOCK_DOUBT: u64 = 3600;

pub struct Options {
    /// TOML to lay over the default settings.
    pub settings: String,
    pub describe_host: bool,
    /// Whether `join` asks a member at once, or leaves that to the peer.
    pub knock: bool,
}

pub struct Made {
    pub name: SiteName,
    pub addresses: Vec<String>,
    pub host: Option<gridlore_model::Shape>,
    /// The members besides this site. With none, a site that joined has not reached any yet.
    pub others: usize,
}

pub fn init(folder: &Folder, name: SiteName, options: &Options) -> Result<Made> {
    let key = SecretKey::generate();
    let identity = Identity {
        certificate: Certificate::of_founder(&key, name),
        federation: key.public(),
        key,
        contacts: Vec::new(),
    };
    make(folder, identity, options, |site, _, _| site.set_number(ADMITTED, 1))
}
pub fn join(folder: &Folder, token: &str, options: &Options) -> Result<Made> {
    let invitation: Invitation = token.parse().map_err(Error::bad_input)?;
    let key = SecretKey::generate();
    let certificate = invitation.certify(key.public());
    if !certificate.is_valid_in(&invitation.federation) {
        return Err(refused(Refusal::NotCertified));
    }
    let identity = Identity {
        key,
        certificate,
        federation: invitation.federation,
        contacts: invitation.contacts.clone(),
    };
    make(folder, identity, options, |site, me, roster| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start")?;
        let now = gridlore_model::wall_clock().as_secs();
        match options
            .knock
            .then(|| runtime.block_on(knock(site, me, roster)))
            .transpose()?
            .flatten()
        {
            Some(Ok(())) => site.set_number(ADMITTED, 1),
            Some(Err(refusal)) => Err(refused(refusal)),
            None if invitation.voucher().expires.saturating_add(CLOCK_DOUBT) < now => {
                Err(refused(Refusal::Expired))
            }
            None => Ok(()),
        }
    })
}

pub(crate) fn refused(refusal: Refusal) -> Error {
    Error::bad_input(format!(
        "the federation does not admit this site: {refusal}; ask an admin for a new invitation"
    ))
}

/// Asks the invitation's contacts to let the site in. `None` if none answered.
async fn knock(site: &Site, me: Member, roster: Roster) -> Result<Option<Result<(), Refusal>>> {
    let Identity { key, contacts, .. } = site.identity.clone();
    let (network, _) =
        Network::start(Config { key, me, roster: roster.clone(), contacts, listener: None })
            .doing("start the network")?;
    let mut standing = network.standing();
    // One member's refusal is final: another may just not have heard yet that the invitation is used.
    tokio::select! {
        _ = tokio::time::timeout(JOIN_PATIENCE, network.rejoin()) => {}
        _ = standing.wait_for(|standing| matches!(standing, Some(Err(_)))) => {}
    }
    site.save_roster(&network.roster().borrow(), &roster)?;
    Ok(*standing.borrow())
}

/// The site's key is written last, so a folder has either a whole site or none.
fn make(
    folder: &Folder,
    identity: Identity,
    options: &Options,
    enrol: impl FnOnce(&Site, Member, Roster) -> Result<()>,
) -> Result<Made> {
    let path = folder.path();
    let taken = || {
        Error::bad_input(format!(
            "{} has a site already; name another folder with --dir",
            path.display()
        ))
    };
    if folder.has_site() {
        return Err(taken());
    }
    let (is_new, had_settings) = (!path.exists(), folder.settings_file().exists());
    fs::create_dir_all(path).doing(format_args!("make {}", path.display()))?;
    if is_new {
        // Other accounts on this host may reach the socket, and nothing else.
        fs::set_permissions(path, fs::Permissions::from_mode(0o711))
            .doing(format_args!("protect {}", path.display()))?;
    }
    let state = path.join("state.redb");
    let _ = fs::remove_file(&state);
    let site = Site::open_as(folder, identity)?.ok_or_else(taken)?;
    let build = || {
        let settings = settings::change(folder, &options.settings)?;
        let (_, addresses) = site.listen_for_peers(&settings.network)?;
        let (me, roster) = site.announce(addresses.clone(), settings.network.client)?;
        let probed = (options.describe_host && !settings.network.client).then(host::placeholder);
        let knowledge = site.revise(
            &site.knowledge_sources()?,
            Load(Vec::from_iter(probed)).into(),
            &Default::default(),
        )?;
        site.database.commit(&knowledge.batch)?;
        enrol(&site, me, roster)?;
        folder.save_identity(&site.identity)?;
        let others = site.roster()?.members().len() - 1;
        Ok(Made {
            name: site.name().clone(),
            addresses,
            host: knowledge.base.shapes.into_iter().next(),
            others,
        })
    };
    build().inspect_err(|_| {
        let made = [
            Some(state),
            Some(folder.lock_file()),
            (!had_settings).then(|| folder.settings_file()),
        ];
        made.into_iter().flatten().for_each(|file| _ = fs::remove_file(file));
        if is_new {
            let _ = fs::remove_dir(path);
        }
    })
}
