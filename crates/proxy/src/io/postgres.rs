//! PostgreSQL's preamble: a client asks in cleartext whether it may start TLS.
//!
//! Every read here is exact, so that bytes sent ahead of the handshake are never taken for ones
//! that it protects.

use std::ops::RangeInclusive;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) const ALPN: &str = "postgresql";

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const GSS_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
const CANCEL_CODE: [u8; 4] = [0x04, 0xd2, 0x16, 0x2e];
const PROBE_USER: &[u8] = b"user\0qshield-probe\0";
const TLS_HANDSHAKE_RECORD: u8 = 22;
const PROTOCOL_3: [u8; 2] = [0, 3];
const AUTHENTICATION_OK: [u8; 4] = [0; 4];
const AUTHENTICATION_SASL: [u8; 4] = [0, 0, 0, 10];
/// The server's own limit for a startup packet.
const MAX_PACKET_BYTES: usize = 10_000;
/// A process ID and a key, which has 4 bytes before protocol 3.2 and up to 256 since.
const CANCEL_BYTES: RangeInclusive<usize> = 16..=268;
/// Messages that may come before a server's first answer to a login.
const MAX_NOTICES: usize = 8;

/// What a client of a TLS listener begins with.
#[derive(Debug, PartialEq)]
pub(crate) enum Opening {
    /// With the hello's first bytes if it skipped the preamble.
    Tls(Vec<u8>),
    /// psql and JDBC send these in cleartext, even for a session that has TLS.
    Cancel(Vec<u8>),
    /// The cleartext probe of `scan hosts`, which has been refused.
    Probe(CloseReason),
}

/// How a client came, which decides what may be passed on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientKind {
    Cleartext,
    WithoutCertificate,
    WithCertificate,
}

/// A server's first answer, for the client.
#[derive(Debug, PartialEq)]
pub(crate) enum Answer {
    Relay(Vec<u8>),
    /// The server let a client with no certificate in without asking for anything.
    Unauthenticated,
}

/// Leads a client up to its hello.
pub(crate) async fn accept_tls(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<Opening, CloseReason> {
    let mut start = read_start(client).await?;
    if start == GSS_REQUEST {
        client.write_all(b"N").await?;
        start = read_start(client).await?;
    }
    if start == SSL_REQUEST {
        client.write_all(b"S").await?;
        return Ok(Opening::Tls(Vec::new()));
    }
    if start[0] == TLS_HANDSHAKE_RECORD {
        return Ok(Opening::Tls(start.to_vec()));
    }
    // Closing with the packet unread would reset the connection, and the message might be lost.
    let packet = read_rest(client, start).await?;
    if is_cancel(&packet) {
        return Ok(Opening::Cancel(packet));
    }
    refuse(client, "this gateway requires TLS", "Use sslmode=verify-full, or qshield connect.")
        .await?;
    let refusal = Outcome::RefusedPolicy.because("the PostgreSQL client didn't ask for TLS");
    if packet[start.len()..].starts_with(PROBE_USER) {
        Ok(Opening::Probe(refusal))
    } else {
        Err(refusal)
    }
}

/// Gives a cancel request or a startup packet; of a client with a certificate, only the first bytes
/// of anything else. Other clients' offers of encryption are declined, since it would hide the login.
pub(crate) async fn read_startup(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    kind: ClientKind,
) -> Result<Vec<u8>, CloseReason> {
    let mut start = read_start(client).await?;
    if kind == ClientKind::WithCertificate && start[4..] != CANCEL_CODE {
        return Ok(start.to_vec());
    }
    for _ in 0..2 {
        if start == SSL_REQUEST || start == GSS_REQUEST {
            client.write_all(b"N").await?;
            client.flush().await?;
            start = read_start(client).await?;
        }
    }
    if start[0] == TLS_HANDSHAKE_RECORD {
        let reason =
            "the client began TLS, and this end takes cleartext; use sslmode=prefer or disable";
        return Err(Outcome::Malformed.because(reason));
    }
    let packet = read_rest(client, start).await?;
    if start[4..6] != PROTOCOL_3 && !is_cancel(&packet) {
        return Err(Outcome::Malformed.because("not a startup packet of PostgreSQL's protocol 3"));
    }
    Ok(packet)
}

pub(crate) fn is_cancel(packet: &[u8]) -> bool {
    CANCEL_BYTES.contains(&packet.len()) && packet[4..8] == CANCEL_CODE
}

/// Tells the client why its login is refused, and gives the same for the log.
pub(crate) async fn refuse_unauthenticated(client: &mut (impl AsyncWrite + Unpin)) -> CloseReason {
    let problem =
        "this gateway refuses a login that has neither a password nor a client certificate";
    let hint = "Have pg_hba.conf ask the gateway's address for scram-sha-256, or give the gateway --client-ca.";
    let _ = refuse(client, problem, hint).await;
    Outcome::Unauthenticated.because(
        "PostgreSQL asked for no password, and the client showed no certificate; in pg_hba.conf use \
         scram-sha-256 for the gateway's address in place of trust, peer or cert, or give `client_ca`",
    )
}

async fn refuse(
    client: &mut (impl AsyncWrite + Unpin),
    problem: &str,
    hint: &str,
) -> std::io::Result<()> {
    let fields = format!("SFATAL\0VFATAL\0C28000\0M{problem}\0H{hint}\0\0");
    client.write_all(&message(b'E', fields.as_bytes())).await?;
    client.shutdown().await
}

pub(crate) async fn request_tls(
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<(), CloseReason> {
    server.write_all(&SSL_REQUEST).await?;
    match server.read_u8().await? {
        b'S' => Ok(()),
        b'N' => Err(Outcome::RefusedPolicy.because(
            "the PostgreSQL server has TLS off; turn it on, or put qshield serve in front",
        )),
        // Anyone on the path could have written its text, so that isn't read.
        b'E' => Err(Outcome::DialFailed
            .because("the PostgreSQL server failed before TLS began; see its log")),
        _ => Err(Outcome::Malformed.because(
            "it didn't answer as PostgreSQL does; does its end have --protocol postgres?",
        )),
    }
}

/// Sends what [`read_startup`] gave, and nothing that the client sent behind it.
pub(crate) async fn start_session(
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
    startup: &[u8],
    client: ClientKind,
) -> Result<Answer, CloseReason> {
    server.write_all(startup).await?;
    server.flush().await?;
    let mut answer = Vec::new();
    if client == ClientKind::WithCertificate {
        return Ok(Answer::Relay(answer));
    }
    for _ in 0..=MAX_NOTICES {
        let (kind, mut body) = read_message(server).await?;
        match (kind, client) {
            (b'R', ClientKind::Cleartext) => body = without_channel_binding(body),
            // The server takes every client for the gateway, whose address it often trusts.
            (b'R', _) if body.starts_with(&AUTHENTICATION_OK) => {
                return Ok(Answer::Unauthenticated);
            }
            (b'R' | b'E' | b'v' | b'N', _) => {}
            _ => break,
        }
        answer.extend(message(kind, &body));
        // NegotiateProtocolVersion and notices may come first.
        if let b'R' | b'E' = kind {
            return Ok(Answer::Relay(answer));
        }
    }
    Err(Outcome::Malformed.because("the upstream didn't answer a login as PostgreSQL does"))
}

/// A server that sees TLS offers SCRAM with channel binding, and libpq takes that offer on a
/// cleartext connection for an attack. So the offer is removed. The server's certificate has been
/// verified, which is what the binding would have shown.
fn without_channel_binding(request: Vec<u8>) -> Vec<u8> {
    let Some(mechanisms) = request.strip_prefix(&AUTHENTICATION_SASL) else { return request };
    let kept =
        mechanisms.split_inclusive(|byte| *byte == 0).filter(|name| !name.ends_with(b"-PLUS\0"));
    AUTHENTICATION_SASL.iter().chain(kept.flatten()).copied().collect()
}

async fn read_start(client: &mut (impl AsyncRead + Unpin)) -> Result<[u8; 8], CloseReason> {
    let mut start = [0; 8];
    client.read_exact(&mut start).await?;
    Ok(start)
}

async fn read_rest(
    client: &mut (impl AsyncRead + Unpin),
    start: [u8; 8],
) -> Result<Vec<u8>, CloseReason> {
    let length = u32::from_be_bytes([start[0], start[1], start[2], start[3]]);
    Ok([&start[..], &read_body(client, length, start.len()).await?].concat())
}

async fn read_message(server: &mut (impl AsyncRead + Unpin)) -> Result<(u8, Vec<u8>), CloseReason> {
    let (kind, length) = (server.read_u8().await?, server.read_u32().await?);
    Ok((kind, read_body(server, length, 4).await?))
}

/// Reads what remains of a packet whose `length` counts the `taken` bytes too.
async fn read_body(
    from: &mut (impl AsyncRead + Unpin),
    length: u32,
    taken: usize,
) -> Result<Vec<u8>, CloseReason> {
    let remaining = (length as usize).checked_sub(taken).filter(|count| *count <= MAX_PACKET_BYTES);
    let reason = "not a PostgreSQL startup exchange, or a packet of over 10,000 bytes";
    let mut body = vec![0; remaining.ok_or_else(|| Outcome::Malformed.because(reason))?];
    from.read_exact(&mut body).await?;
    Ok(body)
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STARTUP: &[u8] = b"\0\0\0\x10\0\x03\0\0user\0a\0\0";

    #[tokio::test]
    async fn nothing_behind_the_request_is_consumed() {
        let wire = [&GSS_REQUEST[..], &SSL_REQUEST, b"injected"].concat();
        let mut client = tokio::io::join(&wire[..], Vec::new());
        assert_eq!(accept_tls(&mut client).await, Ok(Opening::Tls(Vec::new())));
        assert_eq!(client.into_inner(), (&b"injected"[..], b"NS".to_vec()));
    }

    #[tokio::test]
    async fn a_client_without_tls_is_told_so() {
        let mut client = tokio::io::join(STARTUP, Vec::new());
        assert_eq!(accept_tls(&mut client).await.unwrap_err().outcome, Outcome::RefusedPolicy);
        assert!(client.writer().starts_with(b"E"));
    }

    #[tokio::test]
    async fn packets_of_impossible_length_are_refused() {
        for length in [0, 7, 10_009, u32::MAX] {
            let wire = [length.to_be_bytes(), [0, 3, 0, 0]].concat();
            let refused =
                read_startup(&mut tokio::io::join(&wire[..], Vec::new()), ClientKind::Cleartext)
                    .await;
            assert_eq!(refused.unwrap_err().outcome, Outcome::Malformed);
        }
    }

    #[tokio::test]
    async fn direct_tls_to_a_cleartext_listener_and_a_servers_error_are_named() {
        let hello = [22, 3, 1, 2, 0, 1, 0, 1];
        let refused =
            read_startup(&mut tokio::io::join(&hello[..], Vec::new()), ClientKind::Cleartext).await;
        assert!(refused.unwrap_err().reason.contains("sslmode=prefer"));

        let refused = request_tls(&mut tokio::io::join(&b"Eforged"[..], Vec::new())).await;
        let reason = refused.unwrap_err().reason;
        assert!(reason.contains("its log") && !reason.contains("forged"), "{reason}");
    }

    #[tokio::test]
    async fn channel_binding_isnt_offered_to_a_cleartext_client() {
        let version = message(b'v', &[0; 8]);
        let wire =
            [version.clone(), message(b'R', b"\0\0\0\x0aSCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0")]
                .concat();
        let answer = start_session(
            &mut tokio::io::join(&wire[..], Vec::new()),
            STARTUP,
            ClientKind::Cleartext,
        )
        .await;
        assert_eq!(
            answer.unwrap(),
            Answer::Relay([version, message(b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0")].concat())
        );
    }

    #[tokio::test]
    async fn only_a_whole_cancel_request_passes_in_cleartext() {
        for (length, passes) in [(15u32, false), (16, true), (268, true), (269, false)] {
            let mut packet = [length.to_be_bytes(), CANCEL_CODE].concat();
            packet.resize(length as usize, 7);
            let wire = [&packet[..], STARTUP].concat();
            let opening = accept_tls(&mut tokio::io::join(&wire[..], Vec::new())).await;
            assert_eq!(opening.ok(), passes.then_some(Opening::Cancel(packet)));
        }
    }

    #[tokio::test]
    async fn encryption_inside_tls_cannot_hide_a_login() {
        let read = async |wire: Vec<u8>| {
            let mut client = tokio::io::join(&wire[..], Vec::new());
            (
                read_startup(&mut client, ClientKind::WithoutCertificate).await.ok(),
                client.into_inner().1,
            )
        };
        let declined = read([&SSL_REQUEST[..], STARTUP].concat()).await;
        assert_eq!(declined, (Some(STARTUP.to_vec()), b"N".to_vec()));
        assert_eq!(read([&SSL_REQUEST.repeat(3), STARTUP].concat()).await.0, None);
    }

    #[tokio::test]
    async fn a_login_with_no_challenge_is_found_behind_other_messages() {
        let answer = async |messages: &[Vec<u8>]| {
            let wire = messages.concat();
            let mut server = tokio::io::join(&wire[..], Vec::new());
            start_session(&mut server, STARTUP, ClientKind::WithoutCertificate).await.ok()
        };
        let (granted, notice) = (message(b'R', &AUTHENTICATION_OK), message(b'N', b"\0"));
        let behind = [message(b'v', &[0; 8]), notice.clone(), granted.clone()];
        assert_eq!(answer(&behind).await, Some(Answer::Unauthenticated));
        assert_eq!(answer(&[notice.repeat(MAX_NOTICES + 1), granted.clone()]).await, None);
        assert_eq!(answer(&[message(b'S', b"\0\0"), granted]).await, None);
        let challenge = message(b'R', b"\0\0\0\x0aSCRAM-SHA-256-PLUS\0\0");
        assert_eq!(answer(std::slice::from_ref(&challenge)).await, Some(Answer::Relay(challenge)));
    }
}
