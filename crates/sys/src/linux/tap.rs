//! Reading an interface's packets.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{c_int, sockaddr_ll};
use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};

use super::call::{check, set_option, size};

const BUFFER_BYTES: usize = 32 << 20;

/// Gives packets without their link-layer header, whatever the kind of interface.
pub struct Tap(Socket);

pub struct Tapped {
    pub ether_type: u16,
    /// On the wire, which may be more than the buffer took.
    pub length: usize,
}

impl Tap {
    /// With no interface it reads them all. A read waits for at most `timeout`.
    pub fn open(interface: Option<&str>, promiscuous: bool, timeout: Duration) -> io::Result<Self> {
        let index = interface.map_or(Ok(0), index_of)?;
        // With no protocol it gets nothing until it is bound.
        let tap = Self(Socket::new(Domain::PACKET, Type::DGRAM, None)?);
        tap.0.set_read_timeout(Some(timeout))?;
        // The first passes the system's limit, and needs CAP_NET_ADMIN.
        set_option(&tap.0, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(BUFFER_BYTES as c_int))
            .or_else(|_| tap.0.set_recv_buffer_size(BUFFER_BYTES))?;
        if promiscuous {
            let mr_type = libc::PACKET_MR_PROMISC as u16;
            let request =
                libc::packet_mreq { mr_ifindex: index, mr_type, mr_alen: 0, mr_address: [0; 8] };
            set_option(&tap.0, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &request)?;
        }
        let address = link_address(index);
        // SAFETY: the pointer is to a whole address of the given size.
        check(unsafe {
            libc::bind(tap.0.as_raw_fd(), (&raw const address).cast(), size(&address))
        })?;
        Ok(tap)
    }

    /// Gives none if no packet came in time.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<Option<Tapped>> {
        let mut from = link_address(0);
        let mut from_size = size(&from);
        let (socket, start, room) = (self.0.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len());
        // SAFETY: the kernel writes at most `room` bytes at `start`, and `from_size` bytes of `from`.
        let length = unsafe {
            libc::recvfrom(
                socket,
                start,
                room,
                libc::MSG_TRUNC,
                (&raw mut from).cast(),
                &mut from_size,
            )
        };
        match usize::try_from(length).map_err(|_| io::Error::last_os_error()) {
            Ok(length) => Ok(Some(Tapped { ether_type: u16::from_be(from.sll_protocol), length })),
            // An interface that went down says so once, and is read again when it is back.
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::NetworkDown => Ok(None),
                _ => Err(error),
            },
        }
    }

    /// How many packets the kernel has had no room for since the last call.
    pub fn take_dropped(&self) -> io::Result<u32> {
        let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let (socket, mut length) = (self.0.as_raw_fd(), size(&counts));
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
        // SAFETY: the kernel writes at most `length` bytes of `counts`, where any bytes are valid.
        check(unsafe {
            libc::getsockopt(socket, level, name, (&raw mut counts).cast(), &mut length)
        })?;
        Ok(counts.tp_drops)
    }
}

fn index_of(interface: &str) -> io::Result<c_int> {
    Ok(if_nametoindex(interface).map_err(|_| ErrorKind::NotFound)?.cast_signed())
}

fn link_address(index: c_int) -> sockaddr_ll {
    sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}
