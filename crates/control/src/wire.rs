//! What a node and its control plane say to each other: JSON, each message after its length.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use qshield_proxy::intercept::Enforcement;
use qshield_proxy::node::Endpoint;
use qshield_proxy::usage::{ObservedPeer, UsageKey};
use qshield_tls::TlsStream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::Address;
use crate::clock::Millis;
use crate::names::Member;
use crate::revision::{Position, Signed};

/// A change that an older peer couldn't ignore takes a new name.
pub(crate) const ALPN: &str = "qshield-node/1";
pub(crate) const MAX_BYTES: usize = 4 << 20;
/// From a peer that has shown no certificate.
pub(crate) const MAX_STRANGER_BYTES: usize = 128 << 10;
pub(crate) const MAX_HOST_ADDRESSES: usize = 256;
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(10);
pub(crate) const SILENCE: Duration = Duration::from_secs(35);
const SEND_PATIENCE: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 4 << 10;

/// A node's first message, which says what the connection is for.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Enrol {
        name: String,
        secret: Zeroizing<String>,
        key: Key,
    },
    /// `proof` is for a node whose certificate no handshake would take any more.
    Certify {
        keys: Vec<Key>,
        proof: Option<Proof>,
    },
    /// With the revision that it holds, in case the control plane has lost it.
    Attach {
        member: Member,
        held: Option<Directive>,
    },
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FromNode {
    Status(Status),
    Description(Description),
    Report(Report),
    Pong,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FromPlane {
    /// Asking again is no use.
    Refused(String),
    Enrolled {
        member: Member,
        control_roots: String,
        issued: Issued,
        directive: Directive,
    },
    Issued(Issued),
    Directive(Directive),
    /// With the addresses of all replicas.
    Ping(Vec<Address>),
    /// Asks for a report now, which is to quote this number.
    Collect(u32),
    Stored,
    /// Asks it to connect again, under the channel's present policy.
    Rekey,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Directive {
    pub(crate) position: Position,
    /// Left out if the other end has it.
    pub(crate) signed: Option<Signed>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Key {
    pub(crate) algorithm: String,
    #[serde(with = "base64")]
    pub(crate) public: Vec<u8>,
}

/// A certificate, and its key's signature on [`Wire::binding`].
#[derive(Deserialize, Serialize)]
pub(crate) struct Proof {
    pub(crate) certificate: String,
    #[serde(with = "base64")]
    pub(crate) signature: Vec<u8>,
}

/// All PEM. Peers under a root are trusted only once a revision lists it.
#[derive(Deserialize, Serialize)]
pub(crate) struct Issued {
    pub(crate) certificates: Vec<String>,
    pub(crate) roots: String,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct Status {
    /// Stored, and enforced for new connections.
    pub(crate) confirmed: Position,
    /// A revision, and why not.
    pub(crate) refused: Option<(u32, String)>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(crate) struct Description {
    pub(crate) version: String,
    pub(crate) certificate_expires: Millis,
    pub(crate) endpoints: Vec<Endpoint>,
    /// Its host's, by which a scan's flows are known as its own.
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) enforcement: Enforcement,
}

/// What a node saw in one stretch of time. It gives no dates, so its clock doesn't matter.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Report {
    /// Random at each start. Within a run, each report begins where the last ended.
    pub(crate) run: u32,
    pub(crate) sequence: u32,
    pub(crate) revision: u32,
    pub(crate) length_ms: u32,
    /// Since it ended.
    pub(crate) age_ms: u32,
    pub(crate) answers: Option<u32>,
    pub(crate) uses: Vec<(UsageKey, u32)>,
    pub(crate) sightings: Vec<(ObservedPeer, u32)>,
    pub(crate) unlisted: u32,
    pub(crate) trouble: qshield_proxy::usage::PathProblems,
}

pub(crate) struct Wire<S = TlsStream<TcpStream>> {
    pub(crate) stream: S,
    received: BytesMut,
    limit: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub(crate) fn new(stream: S, limit: usize) -> Self {
        Self { stream, received: BytesMut::new(), limit }
    }

    /// Loses nothing if it is cancelled.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let length =
                self.received.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize);
            if let Some(length) = length {
                ensure!(
                    length <= self.limit,
                    "a message of {length} bytes is over the limit of {}",
                    self.limit
                );
                if self.received.len() >= 4 + length {
                    let message = self.received.split_to(4 + length);
                    // An idle connection keeps no large buffer.
                    self.received = BytesMut::from(&self.received[..]);
                    // The parser's own words could quote a secret.
                    return serde_json::from_slice(&message[4..]).ok().context(
                        "a message makes no sense here; check that both ends run a recent qshield",
                    );
                }
            }
            self.received.reserve(READ_BYTES + length.unwrap_or(0).min(32 << 10));
            if self.stream.read_buf(&mut self.received).await? == 0 {
                bail!("the connection was closed");
            }
        }
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_framed(&frame(message)?).await
    }

    pub(crate) async fn send_framed(&mut self, frame: &[u8]) -> Result<()> {
        let sent = async {
            self.stream.write_all(frame).await?;
            self.stream.flush().await
        };
        Ok(timeout(SEND_PATIENCE, sent).await.context("the other end has stopped reading")??)
    }

    /// Closing with bytes unread would reset the peer before it had our last message.
    pub(crate) async fn close(mut self) {
        let linger = async {
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream.take(MAX_BYTES as u64), &mut tokio::io::sink()).await
        };
        let _ = timeout(Duration::from_secs(1), Box::pin(linger)).await;
    }
}

impl Wire {
    /// Text that no other connection shares, and that no other protocol would sign.
    pub(crate) fn binding(&self) -> Result<Vec<u8>> {
        let exported = self.stream.exporter(b"EXPORTER-qshield-renewal").context("no exporter")?;
        Ok([&b"qshield renews an expired node\0"[..], &exported].concat())
    }
}

pub(crate) fn frame(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = frame.len() - 4;
    ensure!(length <= MAX_BYTES, "a message of {length} bytes is over the limit of {MAX_BYTES}");
    frame[..4].copy_from_slice(&u32::try_from(length)?.to_be_bytes());
    Ok(frame)
}

pub(crate) mod base64 {
    use base64ct::{Base64, Encoding};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(crate) fn encode(bytes: &[u8]) -> String {
        Base64::encode_string(bytes)
    }

    pub(crate) fn decode(text: &str) -> Option<Vec<u8>> {
        Base64::decode_vec(text).ok()
    }

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&encode(bytes))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<u8>, D::Error> {
        decode(&String::deserialize(deserializer)?).ok_or_else(|| de::Error::custom("not base64"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// What is read when `bytes` come through a pipe that holds `width` at a time.
    fn received(bytes: &[u8], width: usize) -> (Vec<String>, String) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let (mut near, far) = tokio::io::duplex(width);
        let write = async move { drop(near.write_all(bytes).await) };
        let read = async {
            let (mut wire, mut messages) = (Wire::new(far, 100), Vec::new());
            loop {
                match wire.receive().await {
                    Ok(message) => messages.push(message),
                    Err(error) => return (messages, error.to_string()),
                }
            }
        };
        runtime.block_on(async { tokio::join!(write, read).1 })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_come_whole_however_they_are_cut_until_one_is_too_long(
            messages in prop::collection::vec("\\PC{0,9}", 0..5), width in 1..50usize, length in 101..=u32::MAX,
        ) {
            let mut bytes: Vec<u8> = messages.iter().flat_map(|one| frame(one).unwrap()).collect();
            bytes.extend(length.to_be_bytes());
            let (read, error) = received(&bytes, width);
            prop_assert_eq!(read, messages);
            prop_assert!(error.contains("over the limit of 100"), "{}", error);
        }
    }
}
