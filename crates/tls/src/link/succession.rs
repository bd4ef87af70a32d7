//! Proving that a new session has the same two ends as the one that it replaces.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Tag};
use qshield_pki::Usage;
use rustls::Connection;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zeroize::Zeroizing;

use crate::{Error, Failure, Session, TlsStream};

pub(super) const PROOF_BYTES: usize = 32;

const CLIENT_KEY: &[u8] = b"EXPORTER-qshield-link client";
const SERVER_KEY: &[u8] = b"EXPORTER-qshield-link server";
const SESSION_NAME: &[u8] = b"EXPORTER-qshield-link session";
const READY: u8 = 1;
const SEAL: u8 = 2;

/// Keys that only the two ends of a link's present session have.
pub struct Binding {
    ours: hmac::Key,
    theirs: hmac::Key,
    present: Arc<Session>,
    /// That of the session to come.
    epoch: u64,
}

/// A session that is ready to take over.
pub struct Successor {
    pub(super) connection: Box<Connection>,
    pub(super) session: Arc<Session>,
    binding: Binding,
    name: Zeroizing<[u8; 32]>,
}

/// Why a finished handshake can't take over.
#[derive(Debug, thiserror::Error)]
pub enum RekeyError {
    #[error(transparent)]
    Failed(#[from] Error),
    #[error("the new session's peer doesn't hold the old one's keys, so the re-key was relayed")]
    Relayed,
    #[error("the peer changed from {0} to {1}; a link keeps one identity, so a new one is needed")]
    OtherIdentity(String, String),
}

impl Binding {
    pub(super) fn new(
        connection: &Connection,
        present: Arc<Session>,
        epoch: u64,
    ) -> Result<Self, Error> {
        let key = |label| export(connection, label).map(|key| hmac::Key::new(HMAC_SHA256, &*key));
        let (client, server) = (key(CLIENT_KEY)?, key(SERVER_KEY)?);
        let is_client = present.our_end == Usage::Client;
        let (ours, theirs) = if is_client { (client, server) } else { (server, client) };
        Ok(Self { ours, theirs, present, epoch })
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The client proves itself first. The server's proof also says that it is ready for the switch.
    pub async fn propose<T: AsyncRead + AsyncWrite + Unpin>(
        self,
        mut new: TlsStream<T>,
    ) -> Result<Successor, RekeyError> {
        let name = export(new.connection(), SESSION_NAME)?;
        new.write_all(hmac::sign(&self.ours, &self.statement(READY, &name, 0)).as_ref()).await?;
        new.flush().await?;
        Ok(self.confirm(new, name).await?.1)
    }

    /// `expect` gets the session before the client hears that it may switch.
    pub async fn accept<T: AsyncRead + AsyncWrite + Unpin>(
        self,
        new: TlsStream<T>,
        expect: impl FnOnce(Successor),
    ) -> Result<(), RekeyError> {
        let name = export(new.connection(), SESSION_NAME)?;
        let proof = hmac::sign(&self.ours, &self.statement(READY, &name, 0));
        let (mut io, mut successor) = self.confirm(new, name).await?;
        let mut record = Vec::new();
        successor.connection.writer().write_all(proof.as_ref())?;
        while successor.connection.wants_write() {
            successor.connection.write_tls(&mut record)?;
        }
        expect(successor);
        io.write_all(&record).await?;
        io.flush().await?;
        // Dropping a stream may lose what is still queued on it, so the client ends this one.
        let _ = io.read(&mut [0]).await;
        Ok(())
    }

    async fn confirm<T: AsyncRead + AsyncWrite + Unpin>(
        self,
        mut new: TlsStream<T>,
        name: Zeroizing<[u8; 32]>,
    ) -> Result<(T, Successor), RekeyError> {
        let (before, after) = (Identity::of(&self.present), Identity::of(new.session()));
        // Which of a certificate's names admits it depends on the allow list, which may have changed.
        let chain = new.session().peer_chain.as_ref();
        let keeps_name = before.name == after.name
            || chain.is_some_and(|chain| chain.names.contains(&before.name));
        if !keeps_name || before.details != after.details {
            return Err(RekeyError::OtherIdentity(before.to_string(), after.to_string()));
        }
        let mut proof = [0; PROOF_BYTES];
        new.read_exact(&mut proof).await?;
        hmac::verify(&self.theirs, &self.statement(READY, &name, 0), &proof)
            .map_err(|_| RekeyError::Relayed)?;
        let session = Arc::new(new.session().clone());
        let (io, connection) = new.into_parts();
        Ok((io, Successor { connection, session, binding: self, name }))
    }

    fn statement(&self, kind: u8, name: &[u8; 32], bytes: u64) -> Vec<u8> {
        [&[kind][..], name, &self.epoch.to_be_bytes(), &bytes.to_be_bytes()].concat()
    }
}

impl Successor {
    pub(super) fn epoch(&self) -> u64 {
        self.binding.epoch
    }

    /// Vouches for how much the old session carried.
    pub(super) fn seal(&self, sent: u64) -> Tag {
        hmac::sign(&self.binding.ours, &self.binding.statement(SEAL, &self.name, sent))
    }

    pub(super) fn check_seal(&self, seal: &[u8], received: u64) -> io::Result<()> {
        let statement = self.binding.statement(SEAL, &self.name, received);
        hmac::verify(&self.binding.theirs, &statement, seal).map_err(|_| {
            let reason = "the new session doesn't start where the old one ended, so it was spliced";
            io::Error::new(ErrorKind::InvalidData, reason)
        })
    }
}

fn export(connection: &Connection, label: &[u8]) -> Result<Zeroizing<[u8; 32]>, Error> {
    let mut exported = Zeroizing::new([0; 32]);
    connection.export_keying_material(&mut exported[..], label, None)?;
    Ok(exported)
}

/// All that must stay the same about a peer.
struct Identity {
    name: String,
    /// Its tenant, and the server name that it asked for.
    details: String,
}

impl Identity {
    fn of(session: &Session) -> Self {
        let peer = session.peer.as_deref();
        let tenant = peer.and_then(|peer| peer.claims.tenant.as_ref());
        let mut details = tenant.map(|tenant| format!(" of tenant {tenant}")).unwrap_or_default();
        if let (Usage::Server, Some(name)) = (session.our_end, &session.server_name) {
            details += &format!(" calling {name}");
        }
        Self { name: peer.map(|peer| peer.identity.clone()).unwrap_or_default(), details }
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}{}", self.name, self.details)
    }
}

impl From<io::Error> for RekeyError {
    fn from(error: io::Error) -> Self {
        let tls = Error::within(&error).cloned();
        let broken = || Error::new(Failure::Closed, format!("the re-key broke off: {error}"));
        Self::Failed(tls.unwrap_or_else(broken))
    }
}
