//! A TCP connection's first window, and how its segments have fared.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::bpf::{self, MAX_WINDOW, TCP_BPF_IW};
use super::call::{check, doing, set_option, size};
use super::cgroup::Cgroup;

/// While it lasts, [`set_initial_window`] works on the sockets that this process goes on to make.
pub struct WindowHook {
    link: OwnedFd,
    _cgroup: Option<Cgroup>,
}

pub struct TcpState {
    /// The payload of a full segment.
    pub mss: u32,
    /// In segments.
    pub window: u32,
    pub retransmissions: u32,
    /// Whether something that was sent again is still unanswered.
    pub is_stuck: bool,
}

impl WindowHook {
    pub fn install() -> io::Result<Self> {
        let privileges = "CAP_BPF and CAP_NET_ADMIN";
        let program = bpf::load().map_err(|error| {
            doing("load a BPF program (Linux 5.15 or later)", privileges, error)
        })?;
        let cgroup = Cgroup::join_new().map_err(|error| {
            doing("make a cgroup", "permission to write in this process's cgroup", error)
        })?;
        let link = cgroup.open().and_then(|folder| bpf::attach(program, folder));
        Ok(Self {
            link: link.map_err(|error| doing("attach a BPF program", privileges, error))?,
            _cgroup: Some(cgroup),
        })
    }

    /// Shares the hook of a parent process, which has passed on its descriptor.
    pub fn adopt(link: OwnedFd) -> Self {
        Self { link, _cgroup: Cgroup::inherited() }
    }
}

impl AsFd for WindowHook {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

/// Works only before the socket has sent any data.
pub fn set_initial_window(socket: impl AsFd, segments: u32) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_TCP, TCP_BPF_IW, &segments)
}

/// A window for this many bytes, with two segments to spare for a ticket or the first request.
pub fn segments_for(bytes: usize, mss: u32) -> u32 {
    (bytes.div_ceil(mss.max(1) as usize) + 2).min(MAX_WINDOW as usize) as u32
}

/// What a TCP or Unix socket has been given, and its peer hasn't taken.
pub fn unsent_bytes(socket: std::os::fd::RawFd) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one integer to `count`, and changes nothing else.
    check(unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut count) })?;
    Ok(count.unsigned_abs() as usize)
}

impl TcpState {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        // SAFETY: it is all integers, so zeroes are valid.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut length) = (socket.as_fd().as_raw_fd(), size(&info));
        // SAFETY: the kernel writes at most `length` bytes of `info`, where any bytes are valid.
        check(unsafe {
            libc::getsockopt(
                socket,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            )
        })?;
        Ok(Self {
            mss: info.tcpi_snd_mss,
            window: info.tcpi_snd_cwnd,
            retransmissions: info.tcpi_total_retrans,
            is_stuck: info.tcpi_unacked > 0 && info.tcpi_total_retrans > 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_at_most_128_segments() {
        assert_eq!(
            [125, 126, 127].map(|segments| segments_for(segments * 1000, 1000)),
            [127, 128, 128]
        );
    }
}
