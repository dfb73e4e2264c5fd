//! The site's Unix socket. The kernel tells who is calling, and the peer never opens a path for them.

use crate::{Caller, caller::account_name};
use crate::{
    Context, Error, Folder, Peer, Result,
    api::{self, FORMAT, Request},
    site::{decode_reply, encode_reply},
};
use gridlore_executor::with_socket_path;
use gridlore_model::{UserName, codec};

use serde::de::DeserializeOwned;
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

/// A socket in the site's folder, with these permissions.
pub fn listen(folder: &Folder, name: &str, mode: u32) -> Result<UnixListener> {
    let path = folder.path().join(name);
    let _ = fs::remove_file(&path);
    let listener = with_socket_path(folder.path(), name, UnixListener::bind);
    let opened = listener.and_then(|listener| {
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).map(|()| listener)
    });
    opened.doing(format_args!("listen on {}", path.display()))
}
impl Peer {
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
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                    let error = Error::bad_input(format!(
                        "a command may send the peer at most {} MiB",
                        limit >> 20
                    ));
                    return stream.write_all(&encode_reply::<api::Attach>(Err(error))).await;
                }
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
}
