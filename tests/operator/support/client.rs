//! A blocking TLS client that shares none of qshield's own TLS code.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::crypto::{CryptoProvider, SupportedKxGroup, WebPkiSupportedAlgorithms};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion,
};

use crate::support::signer::{Forgery, Identity};
use crate::support::{Fleet, PATIENCE, Sandbox};

pub type Tls = StreamOwned<ClientConnection, TcpStream>;

pub const LOCAL_CA: &str = "home/local-ca/ca.crt";
pub const CONTROL_CA: &str = "home/control/keys/control-ca.crt";

/// What a client supports. The default is a modern one that trusts the local CA.
pub struct Abilities<'a> {
    pub groups: &'a [&'static dyn SupportedKxGroup],
    pub versions: &'a [&'static SupportedProtocolVersion],
    pub knows_ml_dsa: bool,
    pub ca: &'a str,
    pub identity: Option<&'a str>,
    pub alpn: &'a [&'a str],
    /// What it does to its signature in the handshake.
    pub forgery: Forgery,
}

/// Remembers its tickets from one connection to the next.
pub struct Client(Arc<ClientConfig>);

impl Default for Abilities<'_> {
    fn default() -> Self {
        Self {
            groups: aws_lc_rs::DEFAULT_KX_GROUPS,
            versions: rustls::DEFAULT_VERSIONS,
            knows_ml_dsa: true,
            ca: LOCAL_CA,
            identity: None,
            alpn: &[],
            forgery: Forgery::None,
        }
    }
}

impl Client {
    pub fn modern(sandbox: &Sandbox) -> Self {
        Self::new(sandbox, Abilities::default())
    }

    pub fn classical(sandbox: &Sandbox) -> Self {
        Self::new(
            sandbox,
            Abilities { groups: &[kx_group::X25519], knows_ml_dsa: false, ..Abilities::default() },
        )
    }

    pub fn with_identity(sandbox: &Sandbox, file: &str) -> Self {
        Self::new(sandbox, Abilities { identity: Some(file), ..Abilities::default() })
    }

    pub fn trusting(sandbox: &Sandbox, ca: &str) -> Self {
        Self::new(sandbox, Abilities { ca, ..Abilities::default() })
    }

    pub fn new(sandbox: &Sandbox, abilities: Abilities<'_>) -> Self {
        let certificates =
            |file| CertificateDer::pem_file_iter(sandbox.path(file)).unwrap().map(Result::unwrap);
        let mut provider = CryptoProvider {
            kx_groups: abilities.groups.to_vec(),
            ..aws_lc_rs::default_provider()
        };
        if !abilities.knows_ml_dsa {
            let WebPkiSupportedAlgorithms { all, mapping } =
                provider.signature_verification_algorithms;
            let classical = mapping.iter().filter(|(scheme, _)| u16::from(*scheme) < 0x0900);
            let mapping = classical.copied().collect::<Vec<_>>().leak();
            provider.signature_verification_algorithms = WebPkiSupportedAlgorithms { all, mapping };
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(abilities.ca));
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(abilities.versions)
            .unwrap()
            .with_root_certificates(roots);
        let mut config = match abilities.identity {
            None => builder.with_no_client_auth(),
            Some(file) => {
                let identity = Identity::load(sandbox, file, abilities.forgery).for_rustls();
                builder.with_client_cert_resolver(identity)
            }
        };
        config.alpn_protocols =
            abilities.alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        Self(config.into())
    }

    pub fn connect(&self, address: SocketAddr) -> io::Result<Tls> {
        self.handshake(tcp(address), "localhost")
    }

    pub fn handshake(&self, socket: TcpStream, name: &str) -> io::Result<Tls> {
        let mut stream = StreamOwned::new(self.start(name), socket);
        stream.conn.complete_io(&mut stream.sock)?;
        Ok(stream)
    }

    pub fn start(&self, name: &str) -> ClientConnection {
        ClientConnection::new(self.0.clone(), name.to_owned().try_into().unwrap()).unwrap()
    }

    /// Connects to an echo service, and gives a connection that is known to work.
    pub fn open(&self, address: SocketAddr) -> io::Result<Tls> {
        let mut stream = self.connect(address)?;
        ping(&mut stream).map(|()| stream)
    }

    /// Opens and closes a connection to an echo service, and says whether it was resumed.
    pub fn visit(&self, address: SocketAddr) -> io::Result<bool> {
        let mut stream = self.open(address)?;
        finish(&mut stream)?;
        Ok(stream.conn.handshake_kind() == Some(rustls::HandshakeKind::Resumed))
    }
}

impl Fleet {
    /// A connection to the control plane's API, with no certificate.
    pub fn api(&self) -> Tls {
        Client::trusting(&self.sandbox, CONTROL_CA).connect(self.address).unwrap()
    }
}

pub fn tcp(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

pub fn ping(stream: &mut (impl Read + Write)) -> io::Result<()> {
    stream.write_all(b"ping")?;
    let mut echo = [0; 4];
    stream.read_exact(&mut echo)?;
    assert_eq!(&echo, b"ping");
    Ok(())
}

/// Closes our direction, and reads the other to its clean end.
pub fn finish(stream: &mut Tls) -> io::Result<String> {
    stream.conn.send_close_notify();
    stream.flush()?;
    io::read_to_string(stream)
}

/// Reads to the end, which must be a reset, and gives what came before it.
#[track_caller]
pub fn read_until_reset(mut stream: impl Read) -> Vec<u8> {
    let mut received = Vec::new();
    let end = stream.read_to_end(&mut received).map_err(|error| error.kind());
    assert_eq!(end, Err(io::ErrorKind::ConnectionReset));
    received
}
