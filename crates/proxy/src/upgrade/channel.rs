//! A Unix socket between two processes, which carries messages and file descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net;

use anyhow::{Context, Result, bail};
use qshield_net::framed::{self, Framed};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// Each descriptor travels with a byte of its own, and another byte ends the list.
const ONE_MORE: u8 = 1;
const END: u8 = 0;

pub(crate) type Channel = Framed<UnixStream>;

pub(super) fn open(socket: impl Into<OwnedFd>) -> io::Result<Channel> {
    let socket = net::UnixStream::from(socket.into());
    socket.set_nonblocking(true)?;
    Ok(Framed::new(UnixStream::from_std(socket)?, framed::MAX_BYTES))
}

/// Only for when the peer waits for them: an ordinary read would discard descriptors.
pub(super) async fn send_descriptors(channel: &Channel, all: &[BorrowedFd<'_>]) -> Result<()> {
    let each = all.chunks(1).map(|one| (ONE_MORE, one));
    for (byte, descriptors) in Vec::from_iter(each.chain([(END, &[][..])])) {
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            let bytes = [byte];
            let data = [IoSlice::new(&bytes)];
            Ok(sendmsg(&channel.stream, &data, &mut control, SendFlags::NOSIGNAL)?)
        };
        channel.stream.async_io(Interest::WRITABLE, send).await?;
    }
    Ok(())
}

pub(super) async fn receive_descriptors(channel: &Channel) -> Result<Vec<OwnedFd>> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let data = &mut [IoSliceMut::new(&mut byte)];
        let count = recvmsg(&channel.stream, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(((count == 1).then_some(byte[0]), descriptor))
    };
    let mut all = Vec::new();
    loop {
        match channel.stream.async_io(Interest::READABLE, receive).await? {
            (None, _) => bail!("the connection was closed"),
            (Some(END), _) => return Ok(all),
            (_, one) => all.push(one.context("a socket was lost; raise the limit on open files")?),
        }
    }
}
