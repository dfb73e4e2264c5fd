//! Who is asking.

use crate::Peer;
use gridlore_model::UserName;
use smol_str::SmolStr;

#[derive(Clone)]
pub struct Caller {
    pub user: UserName,
    /// Whether it is root, or the account that runs the peer.
    pub is_admin: bool,
}

impl Caller {
    pub fn may_see(&self, owner: &UserName) -> bool {
        self.is_admin || *owner == self.user
    }
}

pub fn account_name(uid: u32) -> SmolStr {
    let user = nix::unistd::User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| format!("uid{uid}"), |user| user.name).into()
}

impl Peer {
    /// The account that runs the peer.
    pub fn own_caller(&self) -> Caller {
        static ACCOUNT: std::sync::LazyLock<SmolStr> =
            std::sync::LazyLock::new(|| account_name(rustix::process::geteuid().as_raw()));
        Caller {
            user: UserName { account: ACCOUNT.clone(), site: self.name().clone() },
            is_admin: true,
        }
    }
}
