//! The global knowledge base as a read-only GLUE2 directory. Nothing is stored: each search is a query.

mod attributes;
mod condition;
mod filter;
mod narrowing;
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
use search::Search;
use selection::Selection;
use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};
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
    search: Search,
    selection: Selection,
    sent: usize,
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
        let selection = Selection::of(&request);
        let search = Search::begin(&self.peer, &request, &selection).await?;
        Ok(Pending { cookie: id.to_be_bytes().into(), request, search, selection, sent: 0 })
    }

    /// Sends up to `size` entries, and tells whether there are more.
    async fn send(
        &mut self,
        id: i32,
        pending: &mut Pending,
        size: usize,
    ) -> io::Result<Result<bool, Refusal>> {
        let Pending { request, search, selection, sent, .. } = pending;
        let limit = |stated: i32| usize::try_from(stated).ok().filter(|stated| *stated > 0);
        let deadline = limit(request.timelimit)
            .map(|seconds| Instant::now() + Duration::from_secs(seconds as u64));
        for left in (0..=size).rev() {
            match search.has_next(deadline).await {
                Ok(true) if limit(request.sizelimit) == Some(*sent) => {
                    return Ok(Err((Code::SizeLimitExceeded, String::new())));
                }
                Ok(true) if left == 0 => return Ok(Ok(size > 0)),
                Ok(true) => *sent += 1,
                Ok(false) => break,
                Err(refusal) => return Ok(Err(refusal)),
            }
            search.take().inspect(|entry| selection.write(id, entry, &mut self.out));
            if self.out.len() >= WRITE_BYTES {
                self.flush().await?;
            }
        }
        let mut outcome = search.completeness();
        if outcome.is_ok() && *sent == 0 {
            outcome = search::check_base(&self.peer, request).await;
        }
        Ok(outcome.map(|()| false))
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
        let (size, cookie) = paging.clone().unwrap_or((usize::MAX, Vec::new()));
        let mut pending = match self.begin(id, request, &cookie).await {
            Ok(pending) => pending,
            Err(refusal) => return Ok(done(refusal)),
        };
        let (outcome, mut cookie) = (self.send(id, &mut pending, size).await?, Vec::new());
        if outcome == Ok(true) {
            cookie.clone_from(&self.pending.insert(pending).cookie);
        }
        let outcome = outcome.err().unwrap_or((Code::Success, String::new()));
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
