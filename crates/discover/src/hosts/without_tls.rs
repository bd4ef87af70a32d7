//! Whether a server that offers STARTTLS also goes on without it. No password is ever sent.

use super::probe::{Miss, Stream, Talk};
use super::starttls::{asks, expect, is_last_reply, xmpp_features};
use super::target::Service;

/// Protocol 3.0, for a user that no server has.
pub(super) const POSTGRES_STARTUP: &[u8] =
    b"\0\0\0\x2e\0\x03\0\0user\0qshield-probe\0database\0postgres\0\0";

/// None if the answer doesn't tell. `host` is a checked name or an address.
pub(super) async fn is_accepted(
    talk: &mut Talk<impl Stream>,
    service: Service,
    host: &str,
) -> Result<Option<bool>, Miss> {
    Ok(match service {
        Service::Postgres => postgres(talk).await?,
        Service::Smtp => smtp(talk).await?,
        Service::Ftp => {
            expect(talk, b"", is_last_reply, b"220").await?;
            let wants_password =
                asks(talk, b"USER qshield-probe\r\n", is_last_reply, b"331").await?;
            verdict(wants_password, names_tls(talk))
        }
        Service::Imap => {
            expect(talk, b"", |_| true, b"* ").await?;
            expect(talk, b"q CAPABILITY\r\n", |line| !line.starts_with(b"* "), b"q OK").await?;
            Some(!says(talk, "logindisabled") || says(talk, "auth="))
        }
        Service::Pop3 => {
            expect(talk, b"", |_| true, b"+OK").await?;
            let is_last = |line: &[u8]| line.starts_with(b".") || line.starts_with(b"-ERR");
            expect(talk, b"CAPA\r\n", is_last, b".").await?;
            Some(says(talk, "\nuser") || says(talk, "\nsasl "))
        }
        Service::Xmpp | Service::XmppServer => {
            xmpp_features(talk, service, host).await?;
            Some(!says(talk, "<required"))
        }
        Service::Mysql | Service::Ldap | Service::Tls | Service::Ssh | Service::Http => None,
    })
}

/// These refuse cleartext only once they have checked a password, so a probe has nothing to ask.
pub(super) fn shows_only_at_login(service: Service) -> bool {
    matches!(service, Service::Mysql | Service::Ldap)
}

/// What a finding must add to the answer.
pub(super) fn note(service: Service, accepts: Option<bool>) -> Option<&'static str> {
    Some(match (service, accepts) {
        (Service::Postgres, Some(false)) => {
            "it refused cleartext from this host for a made-up user; pg_hba.conf may allow it for others"
        }
        (_, Some(_)) => return None,
        (Service::Postgres, None) => {
            "a probe can't tell whether it also takes cleartext without logging in; check pg_hba.conf for `host` lines"
        }
        (Service::Mysql, None) => {
            "a probe can't tell whether it also takes cleartext without logging in; check require_secure_transport"
        }
        (_, None) => {
            "a probe can't tell whether it also takes cleartext without logging in; check its settings"
        }
    })
}

async fn postgres(talk: &mut Talk<impl Stream>) -> Result<Option<bool>, Miss> {
    talk.say(POSTGRES_STARTUP).await;
    talk.hear(|heard| heard[0] != b'E' || heard.ends_with(b"\0\0")).await?;
    // A server's messages may be translated, but not the names of its files.
    let is_refused = says(talk, "pg_hba.conf") || names_tls(talk);
    Ok(verdict(talk.heard.starts_with(b"R"), talk.heard.starts_with(b"E") && is_refused))
}

async fn smtp(talk: &mut Talk<impl Stream>) -> Result<Option<bool>, Miss> {
    expect(talk, b"", is_last_reply, b"220").await?;
    expect(talk, b"EHLO qshield.invalid\r\n", is_last_reply, b"250").await?;
    let offers_login = says(talk, "\n250-auth ") || says(talk, "\n250 auth ");
    let takes_mail = asks(talk, b"MAIL FROM:<>\r\n", is_last_reply, b"250").await?;
    let wants_tls = names_tls(talk);
    // A server that wants a login, and offers none before TLS, takes nothing in the clear either.
    let wants_login = talk.heard.starts_with(b"530");
    talk.say(b"QUIT\r\n").await;
    Ok(verdict(takes_mail || offers_login, wants_tls || wants_login))
}

fn verdict(is_accepted: bool, is_refused: bool) -> Option<bool> {
    (is_accepted || is_refused).then_some(is_accepted)
}

fn names_tls(talk: &Talk<impl Stream>) -> bool {
    ["tls", "ssl", "encrypt"].iter().any(|word| says(talk, word))
}

fn says(talk: &Talk<impl Stream>, words: &str) -> bool {
    talk.heard.windows(words.len()).any(|part| part.eq_ignore_ascii_case(words.as_bytes()))
}
