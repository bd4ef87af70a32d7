//! Reading a client's hello before anything is chosen for it.

use std::future::poll_fn;
use std::io::{self, Read};
use std::sync::Arc;

use rustls::AlertDescription;
use rustls::server::{Accepted, AcceptedAlert, Acceptor};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::stream::{Polled, pending_if_blocked};
use crate::{Error, Failure, Offer, PROBE_MARK, Version, link, list};

/// A connection whose hello has been read and not yet answered.
pub struct Hello<IO> {
    pub(crate) io: IO,
    pub(crate) accepted: Box<Accepted>,
    pub(crate) offer: Arc<Offer>,
}

impl<IO: AsyncRead + AsyncWrite + Unpin> Hello<IO> {
    /// `start` is the few bytes, if any, that the caller has already taken from `io`.
    pub async fn read(io: IO, start: &[u8]) -> Result<Self, Error> {
        Self::read_noting_probe(io, start, &mut false).await
    }

    /// Also says whether the hello claims to be from `scan hosts`, even if it is refused here.
    pub async fn read_noting_probe(
        mut io: IO,
        mut start: &[u8],
        is_probe: &mut bool,
    ) -> Result<Self, Error> {
        let mut acceptor = Box::<Acceptor>::default();
        // The acceptor fails past 64 KiB, which bounds this copy.
        let mut wire = Vec::new();
        let accepted = loop {
            let received = poll_fn(|cx| {
                let mut socket = Polled { io: &mut io, cx };
                let from: &mut dyn Read = if start.is_empty() { &mut socket } else { &mut start };
                pending_if_blocked(acceptor.read_tls(&mut Tee { from, copy: &mut wire }))
            });
            if received.await? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            let (error, alert) = match acceptor.accept() {
                Ok(None) => continue,
                Ok(Some(accepted)) => break Box::new(accepted),
                Err(failure) => failure,
            };
            let (versions, suites) = versions_and_suites(&wire).unwrap_or_default();
            *is_probe = suites.contains(&PROBE_MARK);
            // rustls stumbles on such a hello's lack of extensions before it looks at the version.
            if versions.iter().max().is_some_and(|best| *best < Version::Tls12.code()) {
                send_alert(&mut io, AlertDescription::ProtocolVersion).await;
                let offered = list(Offer { versions, ..Offer::default() }.version_names());
                let reason =
                    format!("the client offered {offered}; no policy admits less than TLSv1.2");
                return Err(Error::new(Failure::Policy, reason));
            }
            send_queued_alert(&mut io, alert).await;
            return Err(error.into());
        };

        let hello = accepted.client_hello();
        let offer = Offer {
            server_name: hello.server_name().map(|name| name.trim_end_matches('.').into()),
            versions: versions_and_suites(&wire).unwrap_or_default().0,
            groups: codes(hello.named_groups().unwrap_or_default()),
            schemes: codes(hello.signature_schemes()),
            suites: codes(hello.cipher_suites()),
        };
        *is_probe = offer.suites.contains(&PROBE_MARK) || offer.schemes.contains(&PROBE_MARK);
        Ok(Self { io, accepted, offer: Arc::new(offer) })
    }

    pub fn get_ref(&self) -> &IO {
        &self.io
    }

    pub fn offer(&self) -> &Arc<Offer> {
        &self.offer
    }

    pub fn asks_for_link(&self) -> bool {
        self.asks_for(link::ALPN)
    }

    pub fn asks_for(&self, protocol: &str) -> bool {
        let offered = self.accepted.client_hello().alpn();
        offered.is_some_and(|mut all| all.any(|one| one == protocol.as_bytes()))
    }

    /// For a client that asks for what isn't served here, such as a link.
    pub async fn refuse_protocol(self) {
        self.refuse(AlertDescription::NoApplicationProtocol).await;
    }

    /// Tells the client that nothing is served under the name that it asked for.
    pub async fn refuse_name(self) {
        self.refuse(AlertDescription::UnrecognisedName).await;
    }

    pub(crate) async fn refuse(mut self, alert: AlertDescription) {
        send_alert(&mut self.io, alert).await;
    }
}

async fn send_alert(io: &mut (impl AsyncWrite + Unpin), alert: AlertDescription) {
    // One cleartext record: an alert, of two bytes, fatal.
    say_and_close(io, &[21, 3, 3, 0, 2, 2, alert.into()]).await;
}

pub(crate) async fn send_queued_alert(
    io: &mut (impl AsyncWrite + Unpin),
    mut alert: AcceptedAlert,
) {
    let mut bytes = Vec::new();
    if alert.write_all(&mut bytes).is_ok() {
        say_and_close(io, &bytes).await;
    }
}

async fn say_and_close(io: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) {
    // The refusal holds whether or not the peer hears of it.
    let _ = io.write_all(bytes).await;
    let _ = io.shutdown().await;
}

fn codes<T: Copy + Into<u16>>(items: &[T]) -> Vec<u16> {
    items.iter().map(|item| (*item).into()).collect()
}

/// rustls doesn't show the versions in a hello, and both the group and the certificate depend on
/// the version. The bytes may be ones that it has refused.
fn versions_and_suites(mut wire: &[u8]) -> Option<(Vec<u16>, Vec<u16>)> {
    const HANDSHAKE: u8 = 22;
    const SUPPORTED_VERSIONS: [u8; 2] = [0, 43];
    let number = |pair: &[u8]| Some(u16::from_be_bytes(pair.try_into().ok()?));

    let mut message = Vec::with_capacity(wire.len());
    while let Some([HANDSHAKE, _, _]) = wire.split_off(..3)
        && let Some(fragment) = prefixed(&mut wire, 2)
    {
        message.extend_from_slice(fragment);
    }
    let mut hello = prefixed(&mut message.get(1..)?, 3)?;
    let legacy_version = number(hello.split_off(..2)?)?;
    let _random = hello.split_off(..32)?;
    let _session_id = prefixed(&mut hello, 1)?;
    let suites = prefixed(&mut hello, 2)?.chunks(2).filter_map(number).collect();
    let _compression = prefixed(&mut hello, 1)?;
    let mut extensions = prefixed(&mut hello, 2).unwrap_or_default();
    while let Some(kind) = extensions.split_off(..2) {
        let mut body = prefixed(&mut extensions, 2)?;
        if kind == SUPPORTED_VERSIONS {
            let versions = prefixed(&mut body, 1)?.chunks(2).map(number).collect::<Option<_>>()?;
            return Some((versions, suites));
        }
    }
    Some((vec![legacy_version.min(0x0303)], suites))
}

/// Takes a field that starts with its length in `width` bytes.
fn prefixed<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length =
        input.split_off(..width)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    input.split_off(..length)
}

struct Tee<'a> {
    from: &'a mut dyn Read,
    copy: &'a mut Vec<u8>,
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        self.copy.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustls::version::{TLS12, TLS13};

    use super::*;

    fn hello_message(versions: &[&'static rustls::SupportedProtocolVersion]) -> Vec<u8> {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let config = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(versions)
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let mut client = rustls::ClientConnection::new(config.into(), "a.test".try_into().unwrap());
        let mut wire = Vec::new();
        client.as_mut().unwrap().write_tls(&mut wire).unwrap();
        wire.split_off(5)
    }

    fn records(message: &[u8], size: usize) -> Vec<u8> {
        let record =
            |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
        message.chunks(size).flat_map(record).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn a_hello_reads_the_same_however_it_is_split(record in 1..400usize, read in 1..400usize, old: bool) {
            let (versions, expected) =
                if old { (&[&TLS12][..], vec![0x0303]) } else { (&[&TLS13, &TLS12][..], vec![0x0304, 0x0303]) };
            let wire = records(&hello_message(versions), record);
            let (mut near, far) = tokio::io::duplex(read);
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let (_, hello) = runtime.block_on(async {
                tokio::join!(near.write_all(&wire[8..]), Hello::read(far, &wire[..8]))
            });
            let offer = hello.unwrap().offer;
            prop_assert_eq!(offer.server_name(), Some("a.test"));
            prop_assert_eq!(&offer.versions, &expected);
        }

        #[test]
        fn a_cut_hello_has_no_versions_and_a_damaged_one_never_panics(at: prop::sample::Index, byte: u8) {
            let mut wire = records(&hello_message(&[&TLS13]), 100);
            let at = at.index(wire.len());
            prop_assert_eq!(versions_and_suites(&wire[..at]), None);
            wire[at] = byte;
            versions_and_suites(&wire);
        }
    }
}
