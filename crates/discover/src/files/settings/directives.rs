//! How each program writes the settings that are classified.

use crate::files::{LazyRegex, compile};

/// `Groups =` and `Protocol =` are keys in many other files.
pub(super) static OPENSSL_SECTION: LazyRegex =
    LazyRegex::new(|| compile("openssl_conf|system_default"));
pub(super) static SSH_1: LazyRegex =
    LazyRegex::new(|| compile(r"(?m)^[ \t]*Protocol[ \t]+(?:1|1,2|2,1)[ \t]*$"));
pub(super) static HAPROXY_OPTION: LazyRegex = LazyRegex::new(|| {
    compile(
        r"[\s\[](?<name>curves|ecdhe|ssl-m(?:in|ax)-ver)[ \t]+(?<value>\S+)|[\s\[](?<flag>force-(?:ssl|tls)v\d+|no-tlsv13)\b",
    )
});
pub(super) static HAPROXY_LINE: LazyRegex = LazyRegex::new(|| {
    compile(
        r"(?m)^[ \t]*(?:(?:bind|server|server-template|default-server|ssl-f-use|ssl-default-(?:bind|server)-options)[ \t]|\S+\.(?:pem|crt)[ \t]+\[).*$",
    )
});
/// Each has the groups `name` and `value`.
pub(super) static DIRECTIVES: [(&str, LazyRegex); 11] = [
    (
        "nginx",
        LazyRegex::new(|| {
            compile(
                r#"(?m)(?:^|[{};])[ \t]*(?<name>ssl_ecdh_curve|(?:proxy_|grpc_|uwsgi_)?ssl_(?:protocols|conf_command[ \t]+["']?(?i:groups|curves|(?:min|max)?protocol)))["']?\s+(?<value>(?:\$?\{\{?[^{};]*\}\}?|[^;{}])+)"#,
            )
        }),
    ),
    (
        "Apache",
        LazyRegex::new(|| {
            compile(
                r"(?mi)^[ \t]*(?<name>SSL(?:Proxy)?Protocol|SSLOpenSSLConfCmd[ \t]+(?:groups|ecdhparameters|curves|(?:min|max)?protocol))[ \t]+(?<value>(?:.*\\\r?\n)*.+)",
            )
        }),
    ),
    (
        "HAProxy",
        LazyRegex::new(|| {
            compile(r"(?m)^[ \t]*(?<name>ssl-default-(?:bind|server)-curves)[ \t]+(?<value>.+)")
        }),
    ),
    (
        "Envoy",
        LazyRegex::new(|| {
            compile(
                r#"(?<name>ecdh(?:_c|C)urves|tls(?:_m|M)(?:ax|in)imum(?:_p|P)rotocol(?:_v|V)ersion)["']?[ \t]*:(?<value>\s*\[[^\]]*|(?:\s+- +["']?[\w-]+["']?[ \t]*(?m:$))+|[ \t]*[^\s,}]+)"#,
            )
        }),
    ),
    (
        "OpenSSH",
        LazyRegex::new(|| {
            compile(
                r#"(?mi)(?:^[ \t]*|[ \t"']-o ?["']?)(?<name>KexAlgorithms)(?:[ \t]*=[ \t]*|[ \t]+)(?<value>[^\s{]*(?:\{.*|, .*)?)"#,
            )
        }),
    ),
    (
        "OpenSSL",
        LazyRegex::new(|| {
            compile(
                r"(?mi)^[ \t]*(?:D?TLS\.)?(?<name>groups|curves|(?:min|max)?protocol)[ \t]*=[ \t]*(?<value>(?:[^#\n]*\\\r?\n)*[^#\r\n]+)",
            )
        }),
    ),
    (
        "PostgreSQL",
        LazyRegex::new(|| {
            compile(
                r#"(?mi)(?:^[ \t]*|[ \t"']-c ?["']?)(?<name>ssl_ecdh_curve|ssl_groups|ssl_m(?:in|ax)_protocol_version)[ \t]*=[ \t]*(?<value>'[^'\n]*|\S+)"#,
            )
        }),
    ),
    (
        "Postfix",
        LazyRegex::new(|| {
            compile(
                r"(?m)(?:^|[ \t]-o[ \t]*\{?[ \t]*)(?<name>(?:smtpd?|lmtp|tlsproxy)_tls_(?:mandatory_)?protocols|tls_eecdh_auto_curves)[ \t]*=(?<value>.*(?:\r?\n[ \t]+[^-\s].*)*)",
            )
        }),
    ),
    (
        "Caddy",
        LazyRegex::new(|| {
            compile(
                r"(?m)^[ \t]*(?<name>protocols|curves)[ \t]+(?<value>(?:tls1\.\d|x25519|secp\d)[\w. \t]*)$",
            )
        }),
    ),
    (
        "Java",
        LazyRegex::new(|| {
            compile(
                r#"(?m)(?:^[ \t]*|-D)(?<name>jdk\.tls\.(?:namedGroups|(?:client|server)\.protocols)|https\.protocols)[ \t]*=[ \t]*(?<value>["'][^"'\n]*|(?:, +|[^\s"'<])+)"#,
            )
        }),
    ),
    (
        "strongSwan",
        LazyRegex::new(|| {
            compile(
                r"(?m)(?:^|[ \t{])(?<name>(?:esp_|ah_)?proposals|ike|esp)[ \t]*=[ \t]*(?<value>(?:, +|[^\s}])+)",
            )
        }),
    ),
];
