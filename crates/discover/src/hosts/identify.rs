//! NetworkFinding out what a port speaks.

use std::collections::VecDeque;

use qshield_findings::algorithms::{self};
use qshield_findings::{NetworkFinding, Status, Support};

use super::hello::{Hello, ssl2_hello};
use super::probe::{Closed, Miss, Prober};
use super::survey::{FirstAnswer, Survey};
use super::target::Service;
use crate::passive::cleartext::{is_text, recognise};
use crate::wire::names::{self, TLS12};
use crate::wire::ssh::{Lists, Opening, ssh_finding};
use crate::wire::tls::Said;

/// What to try on a port that hangs up without a word that tells its protocol.
const UNGREETING: [Service; 5] =
    [Service::Tls, Service::Postgres, Service::Ldap, Service::Http, Service::Xmpp];

/// OpenSSH 10's, in its order.
const SSH_EXCHANGES: [&str; 8] = [
    "mlkem768x25519-sha256",
    "sntrup761x25519-sha512",
    "sntrup761x25519-sha512@openssh.com",
    "curve25519-sha256",
    "curve25519-sha256@libssh.org",
    "ecdh-sha2-nistp256",
    "ecdh-sha2-nistp384",
    "ecdh-sha2-nistp521",
];
const SSH_HOST_KEYS: [&str; 5] =
    ["ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "rsa-sha2-512", "rsa-sha2-256"];

pub(super) async fn examine(prober: Prober) -> Result<NetworkFinding, Closed> {
    let first = prober.given.unwrap_or_else(|| Service::usual_at(prober.address.port()));
    let (mut due, mut tried, mut said_first) = (VecDeque::from([first]), Vec::new(), None);
    while let Some(service) = due.pop_front() {
        if tried.contains(&service) {
            continue;
        }
        tried.push(service);
        let attempt = match service {
            Service::Ssh => ssh(&prober).await,
            Service::Http => http(&prober).await,
            _ => tls(&prober, service).await,
        };
        let heard = match attempt {
            Ok(finding) => return Ok(finding),
            Err(Miss::NoTls) => {
                let mut finding = NetworkFinding::cleartext(Some(service.name()));
                finding.note("it refused to start TLS");
                return Ok(finding);
            }
            Err(Miss::Closed(closed)) if tried.len() == 1 => return Err(closed),
            Err(Miss::Other(heard) | Miss::Unready(heard)) => heard,
            Err(miss) => return Ok(said_first.unwrap_or_else(|| unjudged(service, &miss))),
        };
        let spoken = if heard.starts_with(b"SSH-") {
            Some("ssh")
        } else {
            recognise([&[], &heard]).map(|found| found.name)
        };
        match spoken.map(|name| (name, Service::named(name))) {
            // Their greetings look alike.
            Some(("smtp" | "ftp", _)) => due = [Service::Smtp, Service::Ftp].into(),
            Some((name, Some((Service::Http, _)) | None)) => {
                return Ok(NetworkFinding::cleartext(Some(name)));
            }
            Some((_, Some((other, _)))) => due = [other].into(),
            // One that answers in text would wait for ever for the end of a binary probe's line.
            None if prober.given.is_none()
                && tried.len() == 1
                && !heard.is_empty()
                && is_text(&heard) =>
            {
                due = [Service::Http, Service::Xmpp].into();
            }
            None if prober.given.is_none() && tried.len() == 1 => due = UNGREETING.into(),
            None => {}
        }
        said_first.get_or_insert_with(|| unjudged(service, &Miss::Other(heard)));
    }
    Ok(said_first.unwrap_or_default())
}

fn unjudged(service: Service, miss: &Miss) -> NetworkFinding {
    let name = service.name();
    let mut finding = NetworkFinding::unknown(match miss {
        Miss::Closed(Closed { why, .. }) => format!("it stopped taking connections: {why}"),
        Miss::Local(error) => format!("this machine couldn't make a connection: {error}"),
        Miss::Other(heard) if heard.is_empty() => format!("it hung up when spoken to in {name}"),
        Miss::Other(_) | Miss::Unready(_) | Miss::NoTls => {
            format!("its answer wasn't that of a {name} server that is ready to talk")
        }
        Miss::Alert(code) => format!(
            "it refused every hello, the first with {}; it may need --server-name",
            names::alert(*code)
        ),
        Miss::Silent => {
            format!("it took the connection and stayed silent when spoken to in {name}")
        }
        Miss::Endless => "its answer was too slow or too long".to_owned(),
    });
    finding.protocol = matches!(miss, Miss::Alert(_)).then(|| "tls".to_owned());
    finding
}

/// Offers less and less that is modern, until one hello is taken.
async fn tls(prober: &Prober, service: Service) -> Result<NetworkFinding, Miss> {
    let survey = |said, answered| Survey::new(prober, service).complete(said, answered);
    let refusal = match prober.ask(service, &Hello::modern()).await {
        Ok(said) => return Ok(survey(said, FirstAnswer::Modern).await),
        Err(miss) => miss,
    };
    let may_be_tls = |miss: &Miss| {
        matches!(miss, Miss::Alert(_)) || matches!(miss, Miss::Other(heard) if heard.is_empty())
    };
    // Silence is what a path that loses large hellos looks like.
    if !may_be_tls(&refusal) && !matches!(refusal, Miss::Silent if service == Service::Tls) {
        return Err(refusal);
    }
    let sni = prober.sni.as_deref();
    let others = [
        (Hello::small().encode(sni), FirstAnswer::Small),
        (Hello::everything().encode(sni), FirstAnswer::Other),
        (Hello::legacy(TLS12).encode(sni), FirstAnswer::Other),
        (ssl2_hello(), FirstAnswer::Other),
    ];
    for (hello, answered) in others {
        match prober.send(service, &[&hello]).await {
            Ok(said) => return Ok(survey(said, answered).await),
            Err(miss) if may_be_tls(&miss) => {}
            Err(_) => break,
        }
    }
    Err(refusal)
}

async fn http(prober: &Prober) -> Result<NetworkFinding, Miss> {
    // A TLS server may answer a cleartext request with a cleartext error.
    if prober.given == Some(Service::Http)
        && let Ok(said) = prober.ask(Service::Tls, &Hello::modern()).await
    {
        return Ok(Survey::new(prober, Service::Tls).complete(said, FirstAnswer::Modern).await);
    }
    let mut talk = prober.open(Service::Http).await?;
    let host = prober.sni.clone().unwrap_or_else(|| prober.address.to_string());
    talk.say(
        format!(
            "HEAD / HTTP/1.1\r\nHost: {host}\r\nUser-Agent: qshield\r\nConnection: close\r\n\r\n"
        )
        .as_bytes(),
    )
    .await;
    talk.hear(|heard| heard.len() >= 12 || Said::in_stream(heard).alert.is_some()).await?;
    Err(talk.unexpected())
}

async fn ssh(prober: &Prober) -> Result<NetworkFinding, Miss> {
    let mut talk = prober.open(Service::Ssh).await?;
    talk.say(b"SSH-2.0-qshield\r\n").await;
    let is_enough = |heard: &[u8]| match Opening::in_stream(heard) {
        Some(opening) => opening.lists.is_some() || opening.is_version_1(),
        None => recognise([&[], heard]).is_some() || heard.contains(&0),
    };
    talk.hear(is_enough).await?;
    let server = Opening::in_stream(&talk.heard).ok_or_else(|| talk.unexpected())?;
    let Some(theirs) = &server.lists else { return Ok(ssh_finding(None, Some(&server))) };
    // A modern client's order, and then whatever else the server has.
    let after = |ours: &[&str], theirs: &[String]| {
        ours.iter().map(ToString::to_string).chain(theirs.to_vec()).collect()
    };
    let lists = Lists {
        exchanges: after(&SSH_EXCHANGES, &theirs.exchanges),
        host_keys: after(&SSH_HOST_KEYS, &theirs.host_keys),
        ciphers: after(
            &["chacha20-poly1305@openssh.com", "aes128-gcm@openssh.com"],
            &theirs.ciphers,
        ),
    };
    let mut finding =
        ssh_finding(Some(&Opening { banner: String::new(), lists: Some(lists) }), Some(&server));
    finding.supported = Some(Box::new(Support {
        versions: ["SSH-2.0"]
            .into_iter()
            .chain(server.banner.starts_with("SSH-1.99").then_some("SSH-1.5"))
            .map(str::to_owned)
            .collect(),
        key_exchanges: theirs.exchanges.clone(),
        signatures: theirs.host_keys.clone(),
        ciphers: theirs.ciphers.clone(),
        accepts_classical: Some(
            theirs
                .exchanges
                .iter()
                .any(|name| algorithms::exchange_status(name) == Status::Classical),
        ),
        complete: true,
        ..Support::default()
    }));
    Ok(finding)
}
