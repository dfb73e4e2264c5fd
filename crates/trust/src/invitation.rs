//! The token that `gridlore invite` prints.

use crate::{Admin, Certificate, PublicKey, SecretKey, Voucher, authority::Official};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use gridlore_model::{SiteName, codec};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{fmt, str::FromStr};

const TOKEN_FORMAT: u8 = 1;
const PREFIX: &str = "gridlore_";
const CHECKSUM_BYTES: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum InvitationError {
    #[error(
        "this is not an invitation: those start with `{PREFIX}`, and `gridlore invite` prints one"
    )]
    NotAToken,
    #[error("the invitation is damaged or cut short; copy all of it again")]
    Damaged,
    #[error("the invitation cannot be read: {0}")]
    Unreadable(#[from] codec::DecodeError),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub federation: PublicKey,
    voucher: Official<Voucher>,
    secret: SecretKey,
    /// The keys and addresses of some members, any of which can let the site in.
    pub contacts: Vec<(PublicKey, Vec<String>)>,
}

impl Invitation {
    pub fn new(
        admin: &Admin,
        name: SiteName,
        expires: u64,
        contacts: Vec<(PublicKey, Vec<String>)>,
    ) -> Self {
        let secret = SecretKey::generate();
        let voucher = admin.sign(Voucher { name, invitation_key: secret.public(), expires });
        Self { federation: admin.founder, voucher, secret, contacts }
    }

    pub fn voucher(&self) -> &Voucher {
        self.voucher.value()
    }

    pub fn certify(&self, key: PublicKey) -> Certificate {
        Certificate { voucher: self.voucher.clone(), key: self.secret.sign(key) }
    }
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = codec::encode(TOKEN_FORMAT, self);
        bytes.extend_from_slice(&Sha256::digest(&bytes)[..CHECKSUM_BYTES]);
        write!(f, "{PREFIX}{}", BASE64.encode(bytes))
    }
}

impl FromStr for Invitation {
    type Err = InvitationError;

    fn from_str(token: &str) -> Result<Self, InvitationError> {
        // Mail programs wrap long lines.
        let token: String = token.split_whitespace().collect();
        let encoded = token.strip_prefix(PREFIX).ok_or(InvitationError::NotAToken)?;
        let bytes = BASE64.decode(encoded).map_err(|_| InvitationError::Damaged)?;
        match bytes.split_last_chunk::<CHECKSUM_BYTES>() {
            Some((body, checksum)) if Sha256::digest(body).starts_with(checksum) => {
                Ok(codec::decode(TOKEN_FORMAT, body)?)
            }
            _ => Err(InvitationError::Damaged),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_token_reads_and_a_cut_one_does_not() {
        let admin = SecretKey::generate();
        let token = Invitation::new(&Admin::founder(&admin), "lyon".parse().unwrap(), 9, vec![])
            .to_string();
        let wrapped: Invitation = format!("{}\r\n {}", &token[..70], &token[70..]).parse().unwrap();
        assert!(wrapped.certify(SecretKey::generate().public()).is_valid_in(&admin.public()));
        for length in PREFIX.len()..token.len() {
            assert!(matches!(token[..length].parse::<Invitation>(), Err(InvitationError::Damaged)));
        }
    }
}
