//! For the targets in fuzz/.

use std::time::Duration;

use tokio::io::{AsyncReadExt, join, sink};

use super::probe::Talk;
use super::starttls::upgrade;
use super::target::Service;
use super::without_tls;

/// Asks a server for TLS, and to go on without it. It gives each of `answers` in a read of its own.
pub async fn starttls(scheme: &str, answers: [&[u8]; 4]) {
    let Some((service, _)) = Service::named(scheme) else { return };
    let [a, b, c, d] = answers;
    let talk = || Talk::new(join(a.chain(b).chain(c).chain(d), sink()), Duration::from_secs(60));
    let _ = upgrade(&mut talk(), service, "a.test").await;
    let _ = without_tls::is_accepted(&mut talk(), service, "a.test").await;
}
