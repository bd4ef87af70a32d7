//! A conversation over UDP with one endpoint, bounded in time and in datagrams.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::probe::{ConnectFailure, ProbeError, Prober};

/// A request is sent this many times within the timeout, in case it was lost.
const TRIES: u32 = 3;
const MAX_DATAGRAMS: usize = 64;

pub(super) struct UdpProbe {
    socket: UdpSocket,
    time_limit: Duration,
}

impl UdpProbe {
    pub(super) async fn open(prober: &Prober) -> Result<Self, ProbeError> {
        prober.wait_for_turn().await;
        let any: SocketAddr = match prober.address {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let socket = UdpSocket::bind(any).await.map_err(ProbeError::Local)?;
        socket.connect(prober.address).await.map_err(failure)?;
        Ok(Self { socket, time_limit: prober.settings.timeout })
    }

    /// Gives `read` each datagram that comes back, until it has an answer.
    pub(super) async fn ask<T>(
        &self,
        request: &[Vec<u8>],
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<T, ProbeError> {
        let (mut buffer, mut received) = (vec![0; 1 << 16], 0);
        for _ in 0..TRIES {
            for datagram in request {
                self.socket.send(datagram).await.map_err(failure)?;
            }
            let deadline = Instant::now() + self.time_limit / TRIES;
            while let Ok(length) = timeout_at(deadline, self.socket.recv(&mut buffer)).await {
                received += 1;
                if let Some(answer) = read(&buffer[..length.map_err(failure)?]) {
                    return Ok(answer);
                } else if received == MAX_DATAGRAMS {
                    return Err(ProbeError::OverLimit);
                }
            }
        }
        Err(match received {
            0 => ProbeError::Closed(ConnectFailure {
                why: "no answer in time".to_owned(),
                is_certain: false,
            }),
            _ => ProbeError::Unexpected(buffer[..1].to_vec()),
        })
    }
}

fn failure(error: std::io::Error) -> ProbeError {
    // Windows reports ICMP's "port unreachable" as a reset.
    let is_certain =
        matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset);
    ProbeError::Closed(ConnectFailure {
        why: format!("can't reach it: {}", error.kind()),
        is_certain,
    })
}
