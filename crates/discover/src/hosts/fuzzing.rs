//! For the targets in fuzz/.

use std::time::Duration;

use tokio::io::{AsyncReadExt, join, sink};

use super::probe::ProbeConnection;
use super::starttls::upgrade;
use super::target::AppProtocol;
use super::without_tls;

/// Asks a server for TLS, and to go on without it. It gives each of `answers` in a read of its own.
pub async fn starttls(scheme: &str, answers: [&[u8]; 4]) {
    let Some((service, _)) = AppProtocol::named(scheme) else { return };
    let [a, b, c, d] = answers;
    let connection = || {
        ProbeConnection::new(join(a.chain(b).chain(c).chain(d), sink()), Duration::from_secs(60))
    };
    let _ = upgrade(&mut connection(), service, "a.test").await;
    let _ = without_tls::is_accepted(&mut connection(), service, "a.test").await;
}
