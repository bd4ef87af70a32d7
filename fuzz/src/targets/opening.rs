//! What a stranger sends before a handshake: a PROXY header, PostgreSQL's preamble, a TLS hello.

use std::sync::LazyLock;

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use qshield_proxy::fuzzing;
use qshield_tls::{Hello, Policy};

use crate::block_on;

static POLICIES: LazyLock<[Policy; 6]> = LazyLock::new(Policy::built_in);

pub fn run(bytes: &[u8]) {
    block_on(async {
        fuzzing::proxy_header(bytes).await;
        fuzzing::interim_responses(bytes);
        fuzzing::postgres_preamble(bytes).await;
        if let Ok(hello) = Hello::read(tokio::io::join(bytes, tokio::io::sink()), &[]).await {
            let offer = hello.offer();
            let _ = (offer.version_names(), offer.group_names(), offer.signature_names());
            let _ = (offer.admitted_by(), hello.asks_for_link());
            // A preview judges the essence, and must agree with the gateway.
            for (policy, keys) in POLICIES.iter().zip(std::iter::repeat([&ML_DSA_65, &ECDSA_P256]))
            {
                assert_eq!(
                    offer.check(policy, &keys).is_ok(),
                    offer.essence().check(policy, &keys).is_ok()
                );
            }
        }
    })
}
