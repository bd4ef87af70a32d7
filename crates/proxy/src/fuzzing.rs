//! For the targets in fuzz/.

use std::path::Path;
use std::time::Duration;

use hyper::Request;
use tokio::io::{join, sink};

use crate::auth::token::TokenIssuer;
use crate::auth::token_keys::Keys;
use crate::config::file;
use crate::io::postgres::{self, ClientKind};
use crate::io::proxy_protocol;
use crate::{http, link};

pub async fn proxy_header(bytes: &[u8]) {
    let mut unread = bytes;
    if proxy_protocol::read(&mut unread).await.is_ok() {
        let line_end = bytes.windows(2).position(|pair| pair == b"\r\n");
        let length = match line_end.filter(|_| bytes.starts_with(b"PROXY")) {
            Some(line) => line + 2,
            None => 16 + usize::from(u16::from_be_bytes([bytes[14], bytes[15]])),
        };
        assert_eq!(unread, &bytes[length..]);
    }
}

/// As a client's first words to either end, and as a server's.
pub async fn postgres_preamble(bytes: &[u8]) {
    let peer = || join(bytes, sink());
    let _ = postgres::accept_tls(&mut peer()).await;
    let _ = postgres::request_tls(&mut peer()).await;
    for kind in [ClientKind::Cleartext, ClientKind::WithoutCertificate, ClientKind::WithCertificate]
    {
        let _ = postgres::read_startup(&mut peer(), kind).await;
        let _ = postgres::start_session(&mut peer(), b"", kind).await;
    }
}

pub async fn link_notice(bytes: &[u8]) {
    link::fuzzing::notice(bytes).await;
}

/// As a service's first bytes.
pub fn interim_responses(bytes: &[u8]) {
    http::fuzzing::interim_responses(bytes);
}

pub fn request(request: Request<()>) {
    link::fuzzing::request(&request);
    http::fuzzing::request(request);
}

/// Only its text, and none of the files that it names.
pub fn configuration(path: &Path) {
    for is_joined in [false, true] {
        let _ = file::read(path, is_joined);
    }
}

pub fn token(keys: &Path, token: &str) {
    if let Ok(keys) = Keys::load(keys) {
        let token_issuer =
            TokenIssuer { keys: keys.into(), audience: String::new(), lifetime: Duration::ZERO };
        assert!(token_issuer.open(token).is_err());
    }
}
