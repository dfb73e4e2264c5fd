//! The global knowledge base as a read-only GLUE2 directory. Nothing is stored: each search is a query.

mod filter;
mod search;
mod selection;
mod tree;

use gridlore_service::{Door, IDLE, Peer, Stream};
use ldap3_proto::{
    LdapCodec,
    control::LdapControl,
    proto::{
        LdapBindCred, LdapBindRequest, LdapBindResponse, LdapExtendedResponse, LdapFilter, LdapMsg,
        LdapOp, LdapResult, LdapResultCode as Code, LdapSearchRequest, LdapSearchScope,
    },
};
use std::{io, sync::Arc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::{
    bytes::BytesMut,
    codec::{Decoder, Encoder},
};

const ACCOUNT: &str = "cn=gridlore";
const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 64;
const MAX_ATTRIBUTES: usize = 1024;
const WRITE_BYTES: usize = 32 << 10;

type Refusal = (Code, String);

/// A search whose entries have not all been sent. A connection has one at a time.
struct Pending {
    cookie: Vec<u8>,
    request: LdapSearchRequest,
    entries: std::vec::IntoIter<tree::Entry>,
    outcome: Refusal,
}

struct Session {
    peer: Arc<Peer>,
    stream: Stream,
    token: Option<String>,
    pending: Option<Pending>,
    out: Vec<u8>,
}

pub async fn serve(peer: Arc<Peer>, door: Door) {
    door.serve(move |stream| {
        Session { peer: peer.clone(), stream, token: None, pending: None, out: Vec::new() }
            .converse()
    })
    .await
}
fn result((code, message): Refusal) -> LdapResult {
    LdapResult { code, matcheddn: String::new(), message, referral: Vec::new() }
}

impl Session {
    async fn converse(mut self) -> io::Result<()> {
        let (mut codec, mut input) = (
            LdapCodec::new(Some(MAX_REQUEST_BYTES), Some(MAX_DEPTH)),
            BytesMut::with_capacity(4096),
        );
        loop {
            let answer = match codec.decode(&mut input) {
                Ok(Some(LdapMsg { op: LdapOp::UnbindRequest, .. })) => return Ok(()),
                Ok(Some(message)) => self.answer(message).await?,
                Ok(None)
                    if tokio::time::timeout(IDLE, self.stream.read_buf(&mut input)).await??
                        == 0 =>
                {
                    return Ok(());
                }
                Ok(None) => continue,
                Err(_) => {
                    let res = result((
                        Code::ProtocolError,
                        format!(
                            "a request is LDAP v3, of at most {MAX_REQUEST_BYTES} bytes and {MAX_DEPTH} deep"
                        ),
                    ));
                    Some(LdapMsg::new(
                        0,
                        LdapOp::ExtendedResponse(LdapExtendedResponse {
                            res,
                            name: Some("1.3.6.1.4.1.1466.20036".into()),
                            value: None,
                        }),
                    ))
                }
            };
            if let Some(answer) = answer {
                let (is_farewell, mut bytes) = (answer.msgid == 0, BytesMut::new());
                codec.encode(answer, &mut bytes)?;
                self.out.extend_from_slice(&bytes);
                self.flush().await?;
                if is_farewell {
                    return Ok(());
                }
            }
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        tokio::time::timeout(IDLE, self.stream.write_all(&self.out)).await??;
        self.out.clear();
        self.stream.flush().await
    }

    fn bind(&mut self, LdapBindRequest { dn, cred, .. }: LdapBindRequest) -> Refusal {
        (self.token, self.pending) = (None, None);
        match cred {
            LdapBindCred::Simple(password) if dn.is_empty() && password.is_empty() => {}
            LdapBindCred::Simple(token)
                if dn.replace(' ', "").eq_ignore_ascii_case(ACCOUNT)
                    && self.peer.authenticate(&token).is_some() =>
            {
                self.token = Some(token)
            }
            LdapBindCred::Simple(_) => {
                return (
                    Code::InvalidCredentials,
                    format!("bind as {ACCOUNT}, with a token as the password"),
                );
            }
            _ => {
                return (
                    Code::AuthMethodNotSupported,
                    "use a simple bind, which is `-x` for ldapsearch".into(),
                );
            }
        }
        (Code::Success, String::new())
    }

    /// Anyone may read the root DSE. A token is checked each time, since it may have been revoked.
    fn may_read(&self, request: &LdapSearchRequest) -> Result<(), Refusal> {
        let is_root = request.base.is_empty()
            && request.scope == LdapSearchScope::Base
            && matches!(request.filter, LdapFilter::Present(_));
        let may = is_root
            || self.peer.is_directory_open()
            || self.token.as_ref().is_some_and(|token| self.peer.authenticate(token).is_some());
        may.then_some(()).ok_or((
            Code::InsufficentAccessRights,
            format!("bind as {ACCOUNT} with a token, or have the admin set `ldap.anonymous`"),
        ))
    }

    async fn begin(
        &mut self,
        id: i32,
        request: LdapSearchRequest,
        cookie: &[u8],
    ) -> Result<Pending, Refusal> {
        self.may_read(&request)?;
        if request.attrs.len() > MAX_ATTRIBUTES {
            return Err((
                Code::AdminLimitExceeded,
                format!("a search names at most {MAX_ATTRIBUTES} attributes"),
            ));
        } else if !cookie.is_empty() {
            let own = self
                .pending
                .take()
                .filter(|pending| pending.cookie == cookie && pending.request == request);
            return own.ok_or((
                Code::UnwillingToPerform,
                "the cookie is not that of this connection's last search".into(),
            ));
        }
        let (mut entries, gaps) = search::find(&self.peer, &request).await?;
        let most = usize::try_from(request.sizelimit)
            .ok()
            .filter(|most| (1..entries.len()).contains(most));
        entries.truncate(most.unwrap_or(usize::MAX));
        let outcome = match (most, gaps.is_empty()) {
            (Some(_), _) => (Code::SizeLimitExceeded, String::new()),
            (None, true) => (Code::Success, String::new()),
            (None, false) => {
                (Code::Unavailable, format!("the answer is incomplete: {}", gaps.join("; ")))
            }
        };
        Ok(Pending {
            cookie: id.to_be_bytes().into(),
            request,
            entries: entries.into_iter(),
            outcome,
        })
    }

    async fn search(
        &mut self,
        id: i32,
        request: LdapSearchRequest,
        controls: Vec<LdapControl>,
    ) -> io::Result<LdapMsg> {
        let (done, mut paging) =
            (|outcome| LdapMsg::new(id, LdapOp::SearchResultDone(result(outcome))), None);
        for control in controls {
            match control {
                LdapControl::SimplePagedResults { size, cookie } => {
                    paging = Some((size.max(0) as usize, cookie))
                }
                LdapControl::Unknown { criticality: true, .. }
                | LdapControl::SyncRequest { criticality: true, .. }
                | LdapControl::ServerSort { .. } => {
                    return Ok(done((
                        Code::UnavailableCriticalExtension,
                        "the only control is paged results".into(),
                    )));
                }
                _ => {}
            }
        }
        let (selection, (size, cookie)) = (
            selection::Selection::of(&request),
            paging.clone().unwrap_or((usize::MAX, Vec::new())),
        );
        let mut pending = match self.begin(id, request, &cookie).await {
            Ok(pending) => pending,
            Err(refusal) => return Ok(done(refusal)),
        };
        for entry in pending.entries.by_ref().take(size) {
            selection.write(id, &entry, &mut self.out);
            if self.out.len() >= WRITE_BYTES {
                self.flush().await?;
            }
        }
        let has_more = pending.entries.len() > 0 && size > 0;
        let (outcome, cookie) = if has_more {
            ((Code::Success, String::new()), pending.cookie.clone())
        } else {
            (pending.outcome.clone(), Vec::new())
        };
        if has_more {
            self.pending = Some(pending);
        }
        Ok(LdapMsg {
            ctrl: Vec::from_iter(
                paging.map(|_| LdapControl::SimplePagedResults { size: 0, cookie }),
            ),
            ..done(outcome)
        })
    }

    async fn answer(
        &mut self,
        LdapMsg { msgid, op, ctrl }: LdapMsg,
    ) -> io::Result<Option<LdapMsg>> {
        let refusal =
            || result((Code::UnwillingToPerform, "this directory can only be searched".into()));
        let op = match op {
            LdapOp::SearchRequest(request) => {
                return self.search(msgid, request, ctrl).await.map(Some);
            }
            LdapOp::BindRequest(request) => LdapOp::BindResponse(LdapBindResponse {
                res: result(self.bind(request)),
                saslcreds: None,
            }),
            LdapOp::ModifyRequest(_) => LdapOp::ModifyResponse(refusal()),
            LdapOp::AddRequest(_) => LdapOp::AddResponse(refusal()),
            LdapOp::DelRequest(_) => LdapOp::DelResponse(refusal()),
            LdapOp::ModifyDNRequest(_) => LdapOp::ModifyDNResponse(refusal()),
            LdapOp::CompareRequest(_) => LdapOp::CompareResult(refusal()),
            LdapOp::ExtendedRequest(_) => LdapOp::ExtendedResponse(LdapExtendedResponse {
                res: LdapResult { code: Code::ProtocolError, ..refusal() },
                name: None,
                value: None,
            }),
            _ => return Ok(None),
        };
        Ok(Some(LdapMsg::new(msgid, op)))
    }
}
