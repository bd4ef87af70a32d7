//! Which client a request is from, when trusted proxies stand in front of the gateway.

use std::net::{IpAddr, SocketAddr};

use hyper::header::HeaderValue;

use crate::config::settings::IpNet;

const MAX_HOPS: usize = 16;

/// The part of `X-Forwarded-For` that trusted proxies wrote.
pub(crate) struct ForwardedFor {
    pub(crate) client: IpAddr,
    /// The client, and then each proxy.
    pub(crate) header: HeaderValue,
}

impl ForwardedFor {
    /// Reads from the right, for as long as the hop that wrote each address is trusted. Gives nothing
    /// if the client is `peer` itself.
    pub(crate) fn read<'a>(
        peer: IpAddr,
        values: impl DoubleEndedIterator<Item = &'a HeaderValue>,
        trusted: &[IpNet],
    ) -> Option<Self> {
        let is_trusted = |hop: &IpAddr| trusted.iter().any(|network| network.contains(hop));
        if !is_trusted(&peer) {
            return None;
        }
        let items = values.rev().flat_map(|value| value.as_bytes().rsplit(|byte| *byte == b','));
        let mut hops = vec![peer];
        for hop in items.take(MAX_HOPS).map_while(address) {
            hops.push(hop);
            if !is_trusted(&hop) {
                break;
            }
        }
        let client = *hops[1..].last()?;
        let header = Vec::from_iter(hops.iter().rev().map(IpAddr::to_string)).join(", ");
        Some(Self { client, header: header.try_into().ok()? })
    }
}

/// Some proxies add the port.
fn address(item: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(item.trim_ascii()).ok()?;
    let with_port = || text.parse().ok().map(|address: SocketAddr| address.ip());
    Some(text.parse().ok().or_else(with_port)?.to_canonical())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(peer: &str, values: &[&[u8]]) -> Option<String> {
        let values = Vec::from_iter(values.iter().map(|one| HeaderValue::from_bytes(one).unwrap()));
        let trusted = ["10.0.0.0/8".parse().unwrap()];
        let read = ForwardedFor::read(peer.parse().unwrap(), values.iter(), &trusted)?;
        let header = read.header.to_str().unwrap();
        assert!(header.starts_with(&format!("{}, ", read.client)));
        Some(header.to_owned())
    }

    #[test]
    fn only_what_trusted_proxies_wrote_is_believed() {
        assert_eq!(read("192.0.2.9", &[b"192.0.2.1"]), None);
        assert_eq!(read("10.0.0.1", &[]), None);
        assert_eq!(read("10.0.0.1", &[b"192.0.2.1, unknown"]), None);
        for (values, believed) in [
            (&[&b"10.0.0.7, 192.0.2.1,10.0.0.2"[..]][..], "192.0.2.1, 10.0.0.2"),
            (&[b"192.0.2.6", b"192.0.2.1:4711"], "192.0.2.1"),
            (&[b"[2001:DB8::1]:1, ::ffff:10.0.0.2"], "2001:db8::1, 10.0.0.2"),
            (&[b"192.0.2.6, , 10.0.0.2"], "10.0.0.2"),
        ] {
            assert_eq!(read("10.0.0.1", values), Some(format!("{believed}, 10.0.0.1")));
        }
    }

    #[test]
    fn at_most_16_hops_are_read() {
        for (proxies, client) in [(15, "192.0.2.1,"), (16, "10.0.0.2,")] {
            let chain = format!("192.0.2.1{}", ", 10.0.0.2".repeat(proxies));
            assert!(read("10.0.0.1", &[chain.as_bytes()]).unwrap().starts_with(client));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_that_a_client_sends_changes_the_result(forged in r#"(10\.0\.0\.3|1\.1\.1\.1|,| |"|é|\[|::){0,9}"#) {
            let appended = format!("{forged}, 192.0.2.1");
            for values in [&[appended.as_bytes()][..], &[forged.as_bytes(), b"192.0.2.1"]] {
                prop_assert_eq!(read("10.0.0.1", values).unwrap(), "192.0.2.1, 10.0.0.1");
            }
        }
    }
}
