//! Networks for measuring in. They have no name, so the kernel removes each with its last user.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;

use libc::{__c_anonymous_ifr_ifru as Setting, c_short};
use socket2::{Domain, Socket, Type};

use super::call::{check, doing};

const TUN: &CStr = c"path";
const UP: Setting = Setting { ifru_flags: libc::IFF_UP as c_short };

/// Moves this thread, and what it goes on to start, into a new network that has only loopback.
pub fn enter_new_network() -> io::Result<()> {
    // SAFETY: it takes no pointer, and changes only where this thread's new sockets belong.
    let entered = check(unsafe { libc::unshare(libc::CLONE_NEWNET) });
    entered.map_err(|error| {
        doing(
            "make a network namespace",
            "CAP_SYS_ADMIN and CAP_NET_ADMIN, so run it as root",
            error,
        )
    })?;
    configure(Socket::new(Domain::IPV4, Type::DGRAM, None)?, c"lo", libc::SIOCSIFFLAGS, UP)
}

/// Gives this thread's network a device whose IP packets for `peer` are read from the result.
pub fn open_tun(own: Ipv4Addr, peer: Ipv4Addr, mtu: u16) -> io::Result<File> {
    let failed = |error| doing("make a TUN device with /dev/net/tun", "CAP_NET_ADMIN", error);
    let tun = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .map_err(failed)?;
    let kind = Setting { ifru_flags: (libc::IFF_TUN | libc::IFF_NO_PI) as c_short };
    configure(&tun, TUN, libc::TUNSETIFF as _, kind).map_err(failed)?;
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    for (request, setting) in [
        (libc::SIOCSIFADDR, address(own)),
        (libc::SIOCSIFDSTADDR, address(peer)),
        (libc::SIOCSIFMTU, Setting { ifru_mtu: mtu.into() }),
        // Its queue's length is in the same place.
        (libc::SIOCSIFTXQLEN, Setting { ifru_mtu: 10_000 }),
        (libc::SIOCSIFFLAGS, UP),
    ] {
        configure(&socket, TUN, request, setting).map_err(failed)?;
    }
    Ok(tun)
}

fn address(ip: Ipv4Addr) -> Setting {
    let mut sa_data = [0; 14];
    // After the port.
    sa_data[2..6].copy_from_slice(&ip.octets().map(|octet| octet as libc::c_char));
    Setting { ifru_addr: libc::sockaddr { sa_family: libc::AF_INET as _, sa_data } }
}

fn configure(
    handle: impl AsFd,
    device: &CStr,
    request: libc::c_ulong,
    ifr_ifru: Setting,
) -> io::Result<()> {
    let ifr_name =
        std::array::from_fn(|at| device.to_bytes().get(at).map_or(0, |byte| *byte as libc::c_char));
    let mut argument = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: each of this file's requests takes one `ifreq`, with no pointer in it.
    check(unsafe { libc::ioctl(handle.as_fd().as_raw_fd(), request as _, &raw mut argument) })
}
