//! Ed25519 keys, and values signed with them.

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use gridlore_model::codec;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fmt;

/// The version of the bytes that a signature covers.
const SIGNED_FORMAT: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SecretKey(pub [u8; 32]);

impl SecretKey {
    pub fn generate() -> Self {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).expect("the system provides random numbers");
        Self(seed)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(SigningKey::from_bytes(&self.0).verifying_key().to_bytes())
    }

    pub fn sign<T: Signable>(&self, value: T) -> Signed<T> {
        let signature = SigningKey::from_bytes(&self.0).sign(&message(&value)).to_bytes();
        Signed { value, signature }
    }
}

/// A value that can be signed. Its purpose is signed with it, so that a signature on one kind of
/// value never passes for one on another.
pub trait Signable: Serialize {
    const PURPOSE: &'static str;
}

fn message<T: Signable>(value: &T) -> Vec<u8> {
    codec::encode(SIGNED_FORMAT, &(T::PURPOSE, value))
}

/// A value and a signature that nobody has checked yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signed<T> {
    pub value: T,
    #[serde(with = "serde_bytes")]
    signature: [u8; 64],
}

impl<T: Signable> Signed<T> {
    /// A hash of the statement, which no other statement can be made to have.
    pub(crate) fn fingerprint(&self) -> crate::authority::Fingerprint {
        let hash = Sha256::new()
            .chain_update(self.signature)
            .chain_update(message(&self.value))
            .finalize();
        std::array::from_fn(|index| hash[index])
    }

    /// The signature alone, for a value that is kept elsewhere.
    pub fn halves(&self) -> [[u8; 32]; 2] {
        [0, 32].map(|start| std::array::from_fn(|at| self.signature[start + at]))
    }

    pub fn of_halves(value: T, halves: &[[u8; 32]; 2]) -> Self {
        Self { value, signature: std::array::from_fn(|at| halves.as_flattened()[at]) }
    }

    pub fn is_by(&self, key: &PublicKey) -> bool {
        let signature = Signature::from_bytes(&self.signature);
        VerifyingKey::from_bytes(&key.0)
            .is_ok_and(|key| key.verify_strict(&message(&self.value), &signature).is_ok())
    }
}
