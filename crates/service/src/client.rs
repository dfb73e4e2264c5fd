//! Calls a site from another process.

use crate::{
    Context, Error, ErrorKind, Folder, Result,
    api::{Call, FORMAT, Request},
    folder::SOCKET,
    site::Site,
};
use gridlore_executor::{pid_lock, with_socket_path};
use gridlore_model::codec;
use std::{
    io::{self, ErrorKind as IoKind, Read, Write},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

/// A peer that was started in the background a moment ago gets this long to appear.
const JUST_STARTED: Duration = Duration::from_millis(500);
/// How long to wait while another command has the site open.
const IN_USE: Duration = Duration::from_secs(30);

pub struct Client {
    folder: Folder,
    stream: Option<UnixStream>,
    timeout: Option<Duration>,
}

impl Client {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), stream: None, timeout: None }
    }

    /// A further connection to the same site.
    pub fn another(&self) -> Self {
        Self::new(&self.folder)
    }

    /// Gives up on a peer that is frozen. Without this, a call waits as long as it takes.
    pub fn impatient(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether the last call was answered by a running peer.
    pub fn is_connected(&self) -> bool {
        self.stream.is_some()
    }

    /// Asks the peer. What needs no peer is done here if none is running.
    pub fn call<C: Call>(&mut self, request: C) -> Result<C::Reply> {
        let (request, began): (Request, _) = (request.into(), Instant::now());
        let works_alone = matches!(
            request,
            Request::Invite(_) | Request::SetGuests(_) | Request::Load(_) | Request::Unload(_)
        );
        let decode = |frame: &[u8]| {
            codec::decode::<Result<C::Reply>>(FORMAT, frame)
                .doing("read the peer's answer; restart it if gridlore was upgraded")?
        };
        loop {
            if let Some(stream) = &mut self.stream {
                let reply = exchange(stream, &request).inspect_err(|_| self.stream = None);
                return decode(&reply.map_err(|error| {
                    Error::new(
                        ErrorKind::PeerDown,
                        format!("the peer stopped before it answered: {error}"),
                    )
                })?);
            }
            match with_socket_path(self.folder.path(), SOCKET, UnixStream::connect) {
                Ok(_)
                    if pid_lock::last_holder(&self.folder.lock_file())
                        .is_some_and(pid_lock::is_stopped) =>
                {
                    let message = format!(
                        "the peer of {} is suspended; `kill -CONT` or `fg` wakes it",
                        self.folder.path().display()
                    );
                    return Err(Error::failed(message));
                }
                Ok(stream) => {
                    self.stream = stream.set_read_timeout(self.timeout).ok().map(|()| stream)
                }
                Err(error)
                    if matches!(error.kind(), IoKind::NotFound | IoKind::ConnectionRefused) =>
                {
                    self.folder.require_site()?;
                    if works_alone && let Some(site) = Site::open(&self.folder)? {
                        return decode(
                            site.answer_alone(request).as_ref().map_or(&[], |frame| &frame[4..]),
                        );
                    }
                    let is_in_use =
                        works_alone || pid_lock::holder(&self.folder.lock_file()).is_some();
                    if began.elapsed() > if is_in_use { IN_USE } else { JUST_STARTED } {
                        let message = format!(
                            "the peer of {} is not running; start it with `gridlore node`",
                            self.folder.path().display()
                        );
                        return Err(Error::new(ErrorKind::PeerDown, message));
                    }
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(error) => {
                    return Err(error)
                        .doing(format_args!("reach the peer of {}", self.folder.path().display()));
                }
            }
        }
    }
}

fn exchange(stream: &mut UnixStream, request: &Request) -> io::Result<Vec<u8>> {
    // A peer that refuses a request unread says why, so its answer counts even if sending failed.
    let sent = stream.write_all(&codec::frame(FORMAT, request));
    let mut header = [0; 4];
    stream.read_exact(&mut header).map_err(|error| sent.err().unwrap_or(error))?;
    let mut reply = vec![0; codec::frame_length(header, codec::MAX_DECODED_BYTES)?];
    stream.read_exact(&mut reply).map(|()| reply)
}
