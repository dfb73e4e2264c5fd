//! Users' tokens for HTTP and LDAP. Only their hashes are kept.

use crate::{
    Caller, Error, Peer, Result,
    api::{CreateToken, RevokeToken, Token},
    database::{Batch, Table},
};
use std::{sync::Arc, time::SystemTime};

const TOKENS: Table<Token> = Table::new("tokens");
const MAX_TOKENS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

/// A token is looked up by its hash, so the time that takes tells nothing of it.
fn key(secret: &str) -> String {
    hex::encode(gridlore_files::chunk(secret.trim().as_bytes()).hash)
}

fn is_valid(token: &Token) -> bool {
    token.expires.is_none_or(|end| SystemTime::now() < end)
}

impl Peer {
    /// Whose token it is, and whether it can only read.
    pub fn authenticate(&self, secret: &str) -> Option<(Caller, bool)> {
        let (key, own) = (key(secret), self.own_caller());
        if key == self::key(self.token()) {
            return Some((own, false));
        }
        let token = self.site.database.get(&TOKENS, &key).ok()?.filter(is_valid)?;
        let is_admin = token.user == own.user || token.user.account == "root";
        Some((Caller { user: token.user, is_admin }, token.is_read_only))
    }

    pub(crate) async fn create_token(
        self: &Arc<Self>,
        caller: &Caller,
        CreateToken { name, is_read_only, lasting }: CreateToken,
    ) -> Result<(Token, String)> {
        let (secret, user, created) = (
            format!("gl1_{}", gridlore_trust::SecretKey::generate().public()),
            caller.user.clone(),
            SystemTime::now(),
        );
        let token = Token {
            id: key(&secret)[..12].into(),
            name,
            user,
            is_read_only,
            created,
            expires: lasting.and_then(|time| created.checked_add(time)),
        };
        self.blocking(move |peer| {
            let (all, mut batch) = (peer.site.database.all(&TOKENS)?, Batch::default());
            if token.name.len() > MAX_NAME_BYTES || all.iter().filter(|(_, other)| other.user == token.user && is_valid(other)).count() >= MAX_TOKENS {
                return Err(Error::bad_input(format!("a user has at most {MAX_TOKENS} tokens, each with a name of up to {MAX_NAME_BYTES} bytes")));
            }
            all.iter().filter(|(_, other)| !is_valid(other)).for_each(|(key, _)| _ = batch.set(&TOKENS, key, None));
            peer.site.database.commit(batch.set(&TOKENS, key(&secret), Some(&token))).map(|()| (token, secret))
        })
        .await
    }

    pub(crate) fn list_tokens(&self, caller: &Caller) -> Result<Vec<Token>> {
        let all = self.site.database.all(&TOKENS)?.into_iter().map(|(_, token)| token);
        Ok(all.filter(|token| is_valid(token) && caller.may_see(&token.user)).collect())
    }

    pub(crate) async fn revoke_token(
        self: &Arc<Self>,
        caller: &Caller,
        RevokeToken(id): RevokeToken,
    ) -> Result<()> {
        let mut meant = self.site.database.all(&TOKENS)?;
        meant.retain(|(_, token)| match token.id == id {
            true => caller.may_see(&token.user),
            false => token.name == id && token.user == caller.user && !id.is_empty(),
        });
        let [(key, _)] = <[_; 1]>::try_from(meant).map_err(|meant| {
            let cause =
                if meant.is_empty() { "there is no token" } else { "there are several tokens" };
            Error::bad_input(format!(
                "{cause} {id:?} of yours; `gridlore token list` shows their ids"
            ))
        })?;
        self.blocking(move |peer| {
            peer.site.database.commit(Batch::default().set(&TOKENS, key, None))
        })
        .await
    }
}
