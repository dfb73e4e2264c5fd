//! The chain from a federation's key to a site's.

use crate::{Admin, PublicKey, SecretKey, Signable, Signed, authority::Official};
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};

/// An admin's word that whoever holds `invitation_key` may take `name`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Voucher {
    pub name: SiteName,
    pub invitation_key: PublicKey,
    /// Seconds since 1970, after which no member lets the site in for the first time.
    pub expires: u64,
}

impl Signable for Voucher {
    const PURPOSE: &'static str = "gridlore voucher";
}

impl Signable for PublicKey {
    const PURPOSE: &'static str = "gridlore site key";
}

/// Binds a site's name to its key. Any peer can check it offline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Certificate {
    pub(crate) voucher: Official<Voucher>,
    pub(crate) key: Signed<PublicKey>,
}

impl Certificate {
    /// The certificate of the site that founds a federation, which needs no invitation.
    pub fn of_founder(key: &SecretKey, name: SiteName) -> Self {
        let once = SecretKey::generate();
        let voucher = Voucher { name, invitation_key: once.public(), expires: u64::MAX };
        Self { voucher: Admin::founder(key).sign(voucher), key: once.sign(key.public()) }
    }
    pub fn name(&self) -> &SiteName {
        &self.voucher.value().name
    }

    pub fn key(&self) -> &PublicKey {
        &self.key.value
    }

    pub fn is_valid_in(&self, federation: &PublicKey) -> bool {
        self.voucher.is_valid_in(federation) && self.key.is_by(&self.voucher.value().invitation_key)
    }
}
