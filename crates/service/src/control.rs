//! The site's Unix socket. The kernel tells who is calling, and the peer never opens a path for them.

use crate::{
    Context, Error, Folder, Peer, Result,
    api::{self, FORMAT, Request},
    folder::SOCKET,
    site::{decode_reply, encode_reply},
};
use gridlore_executor::with_socket_path;
use gridlore_model::{UserName, codec};

use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use std::{fs, io, os::unix::fs::PermissionsExt, sync::Arc};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
};

const MAX_ADMIN_REQUEST_BYTES: usize = gridlore_formats::MAX_SOURCE_BYTES + (32 << 20);
const MAX_USER_REQUEST_BYTES: usize = 64 << 20;
/// Connections of accounts other than the site's own. Further ones are closed.
const MAX_USER_CONNECTIONS: usize = 4096;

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

pub async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    format: u8,
    limit: usize,
) -> io::Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await?;
    // Memory is taken as the bytes come, and not on the header's word.
    let (length, mut body) = (codec::frame_length(header, limit)?, Vec::new());
    if stream.take(length as u64).read_to_end(&mut body).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(codec::decode(format, &body)?)
}

pub fn listen(folder: &Folder) -> Result<UnixListener> {
    let path = folder.path().join(SOCKET);
    let _ = fs::remove_file(&path);
    let listener = with_socket_path(folder.path(), SOCKET, UnixListener::bind);
    let opened = listener.and_then(|listener| {
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).map(|()| listener)
    });
    opened.doing(format_args!("listen on {}", path.display()))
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

    pub(crate) async fn serve_socket(self: Arc<Self>, listener: UnixListener) -> Result<()> {
        let (seats, own) =
            (Arc::new(Semaphore::new(MAX_USER_CONNECTIONS)), rustix::process::geteuid().as_raw());
        let own_account = self.own_caller().user.account;
        let mut connections = tokio::task::JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            let Ok((uid, stream)) = listener
                .accept()
                .await
                .and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)))
            else {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                continue;
            };
            let is_admin = uid == own || uid == 0;
            let Ok(seat) = (!is_admin).then(|| seats.clone().try_acquire_owned()).transpose()
            else {
                continue;
            };
            let (peer, own_account) = (self.clone(), own_account.clone());
            connections.spawn(async move {
                let account = if uid == own {
                    own_account
                } else {
                    tokio::task::block_in_place(|| account_name(uid))
                };
                let (caller, mut attached) = (
                    Caller { user: UserName { account, site: peer.name().clone() }, is_admin },
                    Vec::new(),
                );
                let _ = peer.converse(stream, &caller, &mut attached).await;
                // Not reached when the peer stops, which must cancel nothing.
                for job in attached {
                    peer.route(&caller, api::Cancel(job).into()).await;
                }
                drop(seat);
            });
        }
    }

    async fn converse(
        self: &Arc<Self>,
        mut stream: UnixStream,
        caller: &Caller,
        attached: &mut Vec<String>,
    ) -> io::Result<()> {
        let limit = if caller.is_admin { MAX_ADMIN_REQUEST_BYTES } else { MAX_USER_REQUEST_BYTES };
        loop {
            let request: Request = match read_frame(&mut stream, FORMAT, limit).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    let error = Error::failed(format!(
                        "the peer cannot read this command's request, so it may be of another version: {error}"
                    ));
                    return stream.write_all(&encode_reply::<api::Attach>(Err(error))).await;
                }
                request => request?,
            };
            // A change is finished even if its caller leaves. Anything else is dropped then.
            let must_finish = request.is_for_admins()
                || matches!(
                    request,
                    Request::Submit(_)
                        | Request::Pause(_)
                        | Request::StartWorkflow(_)
                        | Request::CancelWorkflow(_)
                );
            let attaches = matches!(request, Request::Submit(api::Submit { attached: true, .. }));
            attached.extend(if let Request::Attach(api::Attach(id)) = &request {
                Some(id.clone())
            } else {
                None
            });
            let mut byte = [0];
            let reply = tokio::select! {
                reply = self.route(caller, request) => reply,
                _ = stream.read(&mut byte), if !must_finish => return Ok(()),
            };
            let submitted = attaches.then(|| decode_reply::<api::Submit>(&reply).ok()).flatten();
            attached.extend(submitted.map(|job| job.id.to_string()));
            stream.write_all(&reply).await?;
        }
    }

    pub(crate) async fn answer(self: &Arc<Self>, caller: &Caller, request: Request) -> Vec<u8> {
        if request.is_for_admins() && !caller.is_admin {
            return encode_reply::<api::Attach>(Err(Error::failed(
                "only the account that runs this site, or root, may do that",
            )));
        }
        match request {
            Request::GetInfo(_) => encode_reply::<api::GetInfo>(Ok(self.info().await)),
            Request::Settle(_) => encode_reply::<api::Settle>(Ok(self.settle().await)),
            Request::Impair(impair) => encode_reply::<api::Impair>(self.impair(&impair)),
            Request::Invite(invite) => encode_reply::<api::Invite>(self.invite(&invite).await),
            Request::Promote(promote) => encode_reply::<api::Promote>(self.promote(promote).await),
            Request::Revoke(revoke) => encode_reply::<api::Revoke>(self.revoke(revoke).await),
            Request::Examine(_) => encode_reply::<api::Examine>(Ok(self.examine().await)),
            Request::SetGuests(change) => {
                encode_reply::<api::SetGuests>(self.set_guests(caller, change).await)
            }
            Request::Load(load) => {
                encode_reply::<api::Load>(self.change_knowledge(load.into()).await)
            }
            Request::Unload(unload) => {
                encode_reply::<api::Unload>(self.change_knowledge(unload.into()).await)
            }
            Request::Find(find) => encode_reply::<api::Find>(self.find(find).await),
            Request::FindFree(find) => {
                encode_reply::<api::FindFree>(self.find_free(caller, find).await)
            }
            Request::ListSites(_) => {
                encode_reply::<api::ListSites>(Ok(self.list_sites(caller).await))
            }
            Request::FindGroups(find) => {
                encode_reply::<api::FindGroups>(self.find_groups(find).await)
            }
            Request::Terms(terms) => encode_reply::<api::Terms>(self.terms(terms).await),
            Request::Sparql(query) => encode_reply::<api::Sparql>(self.sparql(query).await),
            Request::Submit(submit) => {
                encode_reply::<api::Submit>(self.submit(caller, submit).await)
            }
            Request::Attach(api::Attach(id)) => {
                encode_reply::<api::Attach>(self.job_number(caller, &id).await.map(drop))
            }
            Request::Appraise(job) => {
                encode_reply::<api::Appraise>(self.appraise(caller, job).await)
            }
            Request::GetAccounts(_) => {
                encode_reply::<api::GetAccounts>(Ok(self.accounts(caller).await))
            }
            Request::ListReceipts(page) => {
                encode_reply::<api::ListReceipts>(self.receipts(caller, page).await)
            }
            Request::Exec(exec) => encode_reply::<api::Exec>(self.exec(caller, exec).await),
            Request::ListFiles(list) => {
                encode_reply::<api::ListFiles>(self.list_files(caller, list).await)
            }
            Request::Pause(pause) => encode_reply::<api::Pause>(self.pause(caller, pause).await),
            Request::ListJobs(list) => {
                encode_reply::<api::ListJobs>(Ok(self.list_jobs_everywhere(caller, list).await))
            }
            Request::GetJob(get) => encode_reply::<api::GetJob>(self.get_job(caller, get).await),
            Request::Cancel(cancel) => {
                encode_reply::<api::Cancel>(self.cancel(caller, cancel).await)
            }
            Request::Missing(chunks) => {
                encode_reply::<api::Missing>(self.missing(caller, chunks).await)
            }
            Request::Deposit(chunks) => {
                encode_reply::<api::Deposit>(self.deposit(caller, chunks).await)
            }
            Request::ListOutputs(job) => {
                encode_reply::<api::ListOutputs>(self.list_outputs(caller, job).await)
            }
            Request::Bring(tree) => encode_reply::<api::Bring>(self.bring(caller, tree).await),
            Request::ReadChunks(read) => {
                encode_reply::<api::ReadChunks>(self.read_chunks(caller, read).await)
            }
            Request::SetBanned(change) => {
                encode_reply::<api::SetBanned>(self.set_banned(caller, change).await)
            }
            Request::SetDrained(change) => {
                encode_reply::<api::SetDrained>(self.set_drained(caller, change).await)
            }
            Request::Survey(kinds) => encode_reply::<api::Survey>(self.survey(caller, kinds).await),
            Request::StartWorkflow(start) => {
                encode_reply::<api::StartWorkflow>(self.start_workflow(caller, start).await)
            }
            Request::GetWorkflow(get) => {
                encode_reply::<api::GetWorkflow>(self.get_workflow(caller, get).await)
            }
            Request::CancelWorkflow(cancel) => {
                encode_reply::<api::CancelWorkflow>(self.cancel_workflow(caller, cancel).await)
            }
            Request::ListWorkflows(_) => {
                encode_reply::<api::ListWorkflows>(self.list_workflows(caller).await)
            }
            Request::CreateToken(new) => {
                encode_reply::<api::CreateToken>(self.create_token(caller, new).await)
            }
            Request::ListTokens(_) => encode_reply::<api::ListTokens>(self.list_tokens(caller)),
            Request::RevokeToken(id) => {
                encode_reply::<api::RevokeToken>(self.revoke_token(caller, id).await)
            }
            Request::Leave(_) => encode_reply::<api::Leave>(self.leave(caller).await),
            Request::ReadOutput(read) => {
                encode_reply::<api::ReadOutput>(self.read_output(caller, read).await)
            }
        }
    }
}
