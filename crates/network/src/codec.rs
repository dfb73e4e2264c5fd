//! Requests and replies on the wire: a length, then that many bytes.

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use gridlore_model::codec::frame_length;
use libp2p::{StreamProtocol, request_response};
use std::{io, sync::Arc};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// Requests that are larger than this wait their turn for the memory below.
const SMALL_REQUEST_BYTES: usize = 32 << 10;
const LARGE_REQUESTS_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    Roster,
    Service,
    /// Asks the receiver to dial the sender. The reply is one byte: whether that worked.
    DialBack,
}

#[derive(Debug)]
pub struct Request {
    pub channel: Channel,
    /// The digest of the sender's roster, by which any request shows that there is news.
    pub roster: u64,
    pub body: Vec<u8>,
    /// A large request's share of [`Codec`]'s memory, which it has until it is answered.
    pub share: Option<OwnedSemaphorePermit>,
}

pub async fn read_frame(io: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = read_length(io, limit).await?;
    read_body(io, length).await
}

async fn read_length(io: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<usize> {
    let mut header = [0; 4];
    io.read_exact(&mut header).await?;
    frame_length(header, limit)
}

async fn read_body(io: &mut (impl AsyncRead + Unpin), length: usize) -> io::Result<Vec<u8>> {
    // Memory grows with what arrives, not with what is claimed.
    let mut body = Vec::with_capacity(length.min(1 << 16));
    io.take(length as u64).read_to_end(&mut body).await?;
    if body.len() == length { Ok(body) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

async fn write_frame(
    io: &mut (impl AsyncWrite + Unpin),
    prefix: &[u8],
    body: &[u8],
) -> io::Result<()> {
    if body.len() > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("the message is too large"));
    }
    io.write_all(&[prefix, &(body.len() as u32).to_be_bytes(), body].concat()).await
}

#[derive(Clone)]
pub struct Codec(Arc<Semaphore>);

impl Default for Codec {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(LARGE_REQUESTS_BYTES)))
    }
}

impl request_response::Codec for Codec {
    type Protocol = StreamProtocol;
    type Request = Request;
    type Response = Vec<u8>;

    async fn read_request<T: AsyncRead + Unpin + Send>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
    ) -> io::Result<Request> {
        let mut prefix = [0; 9];
        io.read_exact(&mut prefix).await?;
        let [channel, roster @ ..] = prefix;
        let channel = *[Channel::Roster, Channel::Service, Channel::DialBack]
            .get(usize::from(channel))
            .ok_or(io::ErrorKind::InvalidData)?;
        let length = read_length(io, MAX_MESSAGE_BYTES).await?;
        let share = if length > SMALL_REQUEST_BYTES {
            self.0.clone().acquire_many_owned(length as u32).await.ok()
        } else {
            None
        };
        Ok(Request {
            channel,
            roster: u64::from_be_bytes(roster),
            body: read_body(io, length).await?,
            share,
        })
    }
    async fn read_response<T: AsyncRead + Unpin + Send>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
    ) -> io::Result<Vec<u8>> {
        read_frame(io, MAX_MESSAGE_BYTES).await
    }

    async fn write_request<T: AsyncWrite + Unpin + Send>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
        request: Request,
    ) -> io::Result<()> {
        let prefix = [&[request.channel as u8][..], &request.roster.to_be_bytes()].concat();
        write_frame(io, &prefix, &request.body).await
    }

    async fn write_response<T: AsyncWrite + Unpin + Send>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
        reply: Vec<u8>,
    ) -> io::Result<()> {
        write_frame(io, &[], &reply).await
    }
}
