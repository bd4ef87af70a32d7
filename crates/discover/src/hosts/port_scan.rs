//! The open TCP ports in nmap's and masscan's output.

use std::net::{IpAddr, SocketAddr};

use crate::pattern::{Pattern, group};

static SIGN: Pattern = Pattern::new(concat!(
    r"(?m)^(?:<nmaprun|Nmap scan report for |# Nmap [\d.]+\w* scan initiated|#masscan|Discovered open port |open (?:tcp|udp) \d)",
    r#"|Host: .*\tPorts: |"ports": \["#,
));
/// Most forms name a host, and then its ports.
static HOST_OR_PORT: Pattern = Pattern::new(concat!(
    r#"(?m)(?:<address addr="|"ip": ?"|\bHost: |^Nmap scan report for (?:\S+ \()?)(?<host>[\da-fA-F.:]+)[")\s]"#,
    r#"|<port protocol="tcp" portid="(?<a>\d+)">\s*<state state="open""#,
    r#"|"port": ?(?<b>\d+), ?"proto": ?"tcp", ?"status": ?"open""#,
    r"|(?:Ports: |, )(?<c>\d+)/open/tcp/|^(?<d>\d+)/tcp +open ",
));
/// masscan's list and its screen.
static PORT_AND_HOST: Pattern = Pattern::new(
    r"(?m)^(?:open tcp |Discovered open port )(?<port>\d+)(?:/tcp on)? (?<host>[\da-fA-F.:]+)",
);
/// A service's banner may hold any text.
static BANNER: Pattern = Pattern::new(
    r#"(?m)^(?:\||banner ).*|"banner": ?"(?:[^"\\]|\\.)*"|<script (?s:.*?)(?:/>|</script>)"#,
);

/// Nothing if the text is no such output.
pub(super) fn open_ports(text: &str) -> Option<Vec<SocketAddr>> {
    SIGN.is_match(text.as_bytes()).then_some(())?;
    let text = BANNER.replace_all(text.as_bytes(), &b""[..]);
    let (mut all, mut host) = (Vec::new(), None::<IpAddr>);
    for found in HOST_OR_PORT.captures_iter(&text) {
        match ["a", "b", "c", "d"].iter().find_map(|name| group(&found, name).parse().ok()) {
            Some(port) => all.extend(host.map(|host| SocketAddr::new(host, port))),
            // XML gives a MAC address after the IP address.
            None => host = group(&found, "host").parse().ok().or(host),
        }
    }
    all.extend(PORT_AND_HOST.captures_iter(&text).filter_map(|found| {
        Some(SocketAddr::new(
            group(&found, "host").parse().ok()?,
            group(&found, "port").parse().ok()?,
        ))
    }));
    all.sort_unstable();
    all.dedup();
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_open_tcp_ports_and_no_others() {
        let expected =
            ["10.0.0.1:22", "10.0.0.1:443", "[2001:db8::1]:25"].map(|one| one.parse().unwrap());
        let xml = r#"<nmaprun scanner="nmap"><host><address addr="10.0.0.1" addrtype="ipv4"/>
            <address addr="02:00:00:00:00:01" addrtype="mac"/>
            <port protocol="tcp" portid="22"><state state="open"/><script id="a" output="Host: 10.9.9.9 "/></port>
            <port protocol="tcp" portid="23"><state state="closed"/></port><port protocol="udp" portid="53"><state state="open"/></port>
            <port protocol="tcp" portid="443"><state state="open"/></port></host>
            <host><address addr="2001:db8::1" addrtype="ipv6"/><port protocol="tcp" portid="25"><state state="open"/>"#;
        for text in [
            xml,
            "Host: 10.0.0.1 (a)\tPorts: 22/open/tcp//ssh///, 23/closed/tcp/////, 53/open/udp/////, 443/open/tcp/////\r\n\
             Host: 2001:db8::1 ()\tPorts: 25/open/tcp/////",
            "Nmap scan report for a.example (10.0.0.1)\nPORT STATE\n22/tcp open  ssh\n|_banner: Host: 10.9.9.9 \n23/tcp open|filtered a\n\
             443/tcp open  https\nNmap scan report for 2001:db8::1\n25/tcp open  smtp\n",
            "#masscan\nopen tcp 443 10.0.0.1 1\nopen udp 53 10.0.0.1 1\nopen tcp 22 10.0.0.1 1\nopen tcp 25 2001:db8::1 1\n",
            "Discovered open port 22/tcp on 10.0.0.1\nDiscovered open port 443/tcp on 10.0.0.1\nDiscovered open port 25/tcp on 2001:db8::1",
            r#"[{"ip": "10.0.0.1", "ports": [ {"port": 22, "proto": "tcp", "status": "open"}, {"port": 443, "proto": "tcp", "status": "open"} ] },
               {"ip": "2001:db8::1", "ports": [ {"port": 25, "proto": "tcp", "status": "open"} ] }]"#,
        ] {
            assert_eq!(open_ports(text).unwrap(), expected, "{text}");
        }
        assert_eq!(open_ports("host,port\n10.0.0.1,22"), None);
    }
}
