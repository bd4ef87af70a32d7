//! What each protocol says in the clear before TLS.

use super::probe::{Miss, Stream, Talk};
use super::target::Service;

/// Message 1: an extended request for 1.3.6.1.4.1.1466.20037.
const LDAP_REQUEST: &[u8] = b"\x30\x1d\x02\x01\x01\x77\x18\x80\x161.3.6.1.4.1.1466.20037";
const POSTGRES_REQUEST: &[u8] = b"\x00\x00\x00\x08\x04\xd2\x16\x2f";
const MYSQL_TLS: u16 = 0x0800;

/// `host` is a checked name or an address.
pub(super) async fn upgrade(
    talk: &mut Talk<impl Stream>,
    service: Service,
    host: &str,
) -> Result<(), Miss> {
    let agreed = match service {
        Service::Tls | Service::Ssh | Service::Http => true,
        Service::Smtp => {
            expect(talk, b"", is_last_reply, b"220").await?;
            expect(talk, b"EHLO qshield.invalid\r\n", is_last_reply, b"250").await?;
            asks(talk, b"STARTTLS\r\n", is_last_reply, b"220").await?
        }
        Service::Ftp => {
            expect(talk, b"", is_last_reply, b"220").await?;
            asks(talk, b"AUTH TLS\r\n", is_last_reply, b"234").await?
        }
        Service::Imap => {
            expect(talk, b"", |_| true, b"* ").await?;
            asks(talk, b"q STARTTLS\r\n", |line| !line.starts_with(b"* "), b"q OK").await?
        }
        Service::Pop3 => {
            expect(talk, b"", |_| true, b"+OK").await?;
            asks(talk, b"STLS\r\n", |_| true, b"+OK").await?
        }
        Service::Postgres => {
            talk.say(POSTGRES_REQUEST).await;
            talk.hear(|_| true).await?;
            matches!(&talk.heard[..], b"S" | b"N")
                .then(|| talk.heard == b"S")
                .ok_or_else(|| talk.unexpected())?
        }
        Service::Ldap => ldap(talk).await?,
        Service::Mysql => mysql(talk).await?,
        Service::Xmpp | Service::XmppServer => xmpp(talk, service, host).await?,
    };
    agreed.then_some(()).ok_or(Miss::NoTls)
}

/// An SMTP or FTP reply ends with a line whose code has no hyphen after it.
pub(super) fn is_last_reply(line: &[u8]) -> bool {
    line.starts_with(b"SSH-")
        || matches!(line, [b'1'..=b'5', b'0'..=b'9', b'0'..=b'9', b' ' | b'\r' | b'\n', ..])
}

/// Says whether the reply's last line begins with `good`.
pub(super) async fn asks(
    talk: &mut Talk<impl Stream>,
    request: &[u8],
    is_last: fn(&[u8]) -> bool,
    good: &[u8],
) -> Result<bool, Miss> {
    let last = |heard: &[u8]| {
        let mut lines = heard.split_inclusive(|byte| *byte == b'\n');
        lines.find(|line| line.ends_with(b"\n") && is_last(line)).map(|line| line.starts_with(good))
    };
    talk.say(request).await;
    talk.hear(|heard| last(heard).is_some() || heard.contains(&0)).await?;
    last(&talk.heard).ok_or_else(|| talk.unexpected())
}

pub(super) async fn expect(
    talk: &mut Talk<impl Stream>,
    request: &[u8],
    is_last: fn(&[u8]) -> bool,
    good: &[u8],
) -> Result<(), Miss> {
    asks(talk, request, is_last, good).await?.then_some(()).ok_or_else(|| talk.unexpected())
}

async fn ldap(talk: &mut Talk<impl Stream>) -> Result<bool, Miss> {
    let length = |heard: &[u8]| match *heard {
        [0x30, short @ 0..=0x7f, ..] => Some(2 + usize::from(short)),
        [0x30, 0x81, low, ..] => Some(3 + usize::from(low)),
        [0x30, 0x82, high, low, ..] => Some(4 + usize::from(u16::from_be_bytes([high, low]))),
        [0x30, 0x84, 0, 0, high, low, ..] => Some(6 + usize::from(u16::from_be_bytes([high, low]))),
        _ => None,
    };
    talk.say(LDAP_REQUEST).await;
    talk.hear(|heard| {
        heard[0] != 0x30 || length(heard).is_some_and(|length| heard.len() >= length)
    })
    .await?;
    // The result is the first ENUMERATED in the extended response.
    let response = talk.heard.windows(4).position(|four| four == b"\x02\x01\x01\x78");
    let result = response
        .and_then(|at| talk.heard[at..].windows(3).find(|three| three.starts_with(b"\x0a\x01")));
    result.map(|result| result[2] == 0).ok_or_else(|| talk.unexpected())
}

async fn mysql(talk: &mut Talk<impl Stream>) -> Result<bool, Miss> {
    talk.hear(|heard| match *heard {
        [low, high, 0, 0, ..] => heard.len() >= 4 + usize::from(u16::from_le_bytes([low, high])),
        _ => heard.len() >= 4,
    })
    .await?;
    // After the version come a connection's number, eight bytes of salt and a zero.
    let greeting = talk.heard.get(2..).and_then(|rest| rest.strip_prefix(b"\0\0\x0a"));
    let abilities = greeting.and_then(|rest| {
        rest.splitn(2, |byte| *byte == 0).nth(1)?.get(13..)?.first_chunk().copied()
    });
    if u16::from_le_bytes(abilities.ok_or_else(|| talk.unexpected())?) & MYSQL_TLS == 0 {
        return Ok(false);
    }
    // Protocol 4.1 with TLS, packets of up to 16 MiB, and UTF-8.
    talk.say(&[&[32, 0, 0, 1, 0x01, 0x8a, 0, 0, 0, 0, 0, 1, 33][..], &[0; 23]].concat()).await;
    Ok(true)
}

fn has(heard: &[u8], part: &str) -> bool {
    heard.windows(part.len()).any(|window| window == part.as_bytes())
}

/// Leaves the server's list of features in `talk.heard`.
pub(super) async fn xmpp_features(
    talk: &mut Talk<impl Stream>,
    service: Service,
    host: &str,
) -> Result<(), Miss> {
    let role = if service == Service::XmppServer { "server" } else { "client" };
    let streams = "xmlns:stream='http://etherx.jabber.org/streams'";
    talk.say(format!("<?xml version='1.0'?><stream:stream xmlns='jabber:{role}' {streams} to='{host}' version='1.0'>\r\n").as_bytes()).await;
    talk.hear(|heard| {
        heard[0] != b'<'
            || ["</stream:features>", "<stream:features/>", "</stream:stream>"]
                .iter()
                .any(|end| has(heard, end))
    })
    .await?;
    has(&talk.heard, "<stream:features").then_some(()).ok_or_else(|| talk.unexpected())
}

async fn xmpp(talk: &mut Talk<impl Stream>, service: Service, host: &str) -> Result<bool, Miss> {
    xmpp_features(talk, service, host).await?;
    if !has(&talk.heard, "<starttls") {
        return Ok(false);
    }
    talk.say(b"<starttls xmlns='urn:ietf:params:xml:ns:xmpp-tls'/>").await;
    talk.hear(|heard| has(heard, "/>") || has(heard, "</")).await?;
    Ok(has(&talk.heard, "<proceed"))
}
