//! The binary encoding of everything stored or sent. This is the only module that names bincode.
//!
//! Decoding always has a size limit, because a false length would otherwise abort the process.
//! Encoded types must be flat: nothing here bounds recursion.

use serde::{Serialize, de::DeserializeOwned};
use std::io;

/// The most memory that one decoded value may claim.
pub const MAX_DECODED_BYTES: usize = 1 << 30;

/// Input up to this size, as all from other peers is, may claim far less.
const SMALL_INPUT_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {found}, and this gridlore reads version {expected}")]
    Version { found: u8, expected: u8 },
    #[error("it is damaged: {0}")]
    Damaged(String),
}

/// Encodes `value` behind the version of its format.
pub fn encode<T: Serialize + ?Sized>(version: u8, value: &T) -> Vec<u8> {
    let mut bytes = vec![version];
    bincode::serde::encode_into_std_write(value, &mut bytes, bincode::config::standard())
        .expect("our types always encode, and a Vec takes every write");
    bytes
}

pub fn decode<T: DeserializeOwned>(version: u8, bytes: &[u8]) -> Result<T, DecodeError> {
    let (&found, body) = bytes.split_first().ok_or(DecodeError::Damaged("it is empty".into()))?;
    if found != version {
        return Err(DecodeError::Version { found, expected: version });
    }
    let config = bincode::config::standard();
    let decoded = if body.len() <= SMALL_INPUT_BYTES {
        bincode::serde::decode_from_slice(body, config.with_limit::<{ 12 * SMALL_INPUT_BYTES }>())
    } else {
        bincode::serde::decode_from_slice(body, config.with_limit::<MAX_DECODED_BYTES>())
    };
    match decoded {
        Ok((value, used)) if used == body.len() => Ok(value),
        Ok(_) => Err(DecodeError::Damaged("bytes follow its end".into())),
        Err(error) => Err(DecodeError::Damaged(error.to_string())),
    }
}

/// [`encode`] with the length in front, for a stream.
pub fn frame<T: Serialize + ?Sized>(version: u8, value: &T) -> Vec<u8> {
    let body = encode(version, value);
    let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
    [&length.to_be_bytes()[..], &body].concat()
}

/// The length of the body that follows a [`frame`]'s header, if it is within `limit`.
pub fn frame_length(header: [u8; 4], limit: usize) -> io::Result<usize> {
    let length = u32::from_be_bytes(header) as usize;
    if length > limit {
        let cause = format!("{length} bytes pass the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(length)
}
/// The bodies of the whole [`frame`]s at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (header, rest) = bytes.split_first_chunk()?;
        let body;
        (body, bytes) = rest.split_at_checked(u32::from_be_bytes(*header) as usize)?;
        Some(body)
    })
}

/// The first 64 bits of a hash.
pub fn leading_bits(hash: &[u8]) -> u64 {
    hash.iter().take(8).fold(0, |bits, byte| bits << 8 | u64::from(*byte))
}

impl From<DecodeError> for io::Error {
    fn from(error: DecodeError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_only_under_its_own_version() {
        let bytes = encode(1, "text");
        assert_eq!(decode::<String>(1, &bytes).unwrap(), "text");
        assert!(matches!(decode::<String>(2, &bytes), Err(DecodeError::Version { found: 1, .. })));
    }

    #[test]
    fn a_false_length_is_an_error() {
        let claims_a_terabyte = [1, 253, 0, 0, 0, 0, 0, 1, 0, 0];
        assert!(decode::<String>(1, &claims_a_terabyte).is_err());
        assert!(frame_length([1, 0, 0, 0], 1024).is_err());
    }
}
