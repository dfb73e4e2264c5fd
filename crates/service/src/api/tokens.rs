//! Requests about tokens.

use gridlore_model::UserName;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

/// The reply has the secret, which is not kept.
#[derive(Serialize, Deserialize)]
pub struct CreateToken {
    pub name: String,
    pub is_read_only: bool,
    pub lasting: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct ListTokens;

#[derive(Serialize, Deserialize)]
pub struct RevokeToken(pub String);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub name: String,
    pub user: UserName,
    pub is_read_only: bool,
    pub created: SystemTime,
    pub expires: Option<SystemTime>,
}
