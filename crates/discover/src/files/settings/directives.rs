//! How each program writes the settings that are classified.

use crate::pattern::Pattern;

/// `Groups =` and `Protocol =` are keys in many other files.
pub(super) static OPENSSL_SECTION: Pattern = Pattern::new("openssl_conf|system_default");
pub(super) static SSH_1: Pattern = Pattern::new(r"(?m)^[ \t]*Protocol[ \t]+(?:1|1,2|2,1)[ \t]*$");
pub(super) static HAPROXY_OPTION: Pattern = Pattern::new(
    r"[\s\[](?<name>curves|ecdhe|ssl-m(?:in|ax)-ver)[ \t]+(?<value>\S+)|[\s\[](?<flag>force-(?:ssl|tls)v\d+|no-tlsv13)\b",
);
pub(super) static HAPROXY_LINE: Pattern = Pattern::new(
    r"(?m)^[ \t]*(?:(?:bind|server|server-template|default-server|ssl-f-use|ssl-default-(?:bind|server)-options)[ \t]|\S+\.(?:pem|crt)[ \t]+\[).*$",
);
/// Each has the groups `name` and `value`.
pub(super) static DIRECTIVES: [(&str, Pattern); 11] = [
    (
        "nginx",
        Pattern::new(
            r#"(?m)(?:^|[{};])[ \t]*(?<name>ssl_ecdh_curve|(?:proxy_|grpc_|uwsgi_)?ssl_(?:protocols|conf_command[ \t]+["']?(?i:groups|curves|(?:min|max)?protocol)))["']?\s+(?<value>(?:\$?\{\{?[^{};]*\}\}?|[^;{}])+)"#,
        ),
    ),
    (
        "Apache",
        Pattern::new(
            r"(?mi)^[ \t]*(?<name>SSL(?:Proxy)?Protocol|SSLOpenSSLConfCmd[ \t]+(?:groups|ecdhparameters|curves|(?:min|max)?protocol))[ \t]+(?<value>(?:.*\\\r?\n)*.+)",
        ),
    ),
    (
        "HAProxy",
        Pattern::new(r"(?m)^[ \t]*(?<name>ssl-default-(?:bind|server)-curves)[ \t]+(?<value>.+)"),
    ),
    (
        "Envoy",
        Pattern::new(
            r#"(?<name>ecdh(?:_c|C)urves|tls(?:_m|M)(?:ax|in)imum(?:_p|P)rotocol(?:_v|V)ersion)["']?[ \t]*:(?<value>\s*\[[^\]]*|(?:\s+- +["']?[\w-]+["']?[ \t]*(?m:$))+|[ \t]*[^\s,}]+)"#,
        ),
    ),
    (
        "OpenSSH",
        Pattern::new(
            r#"(?mi)(?:^[ \t]*|[ \t"']-o ?["']?)(?<name>KexAlgorithms)(?:[ \t]*=[ \t]*|[ \t]+)(?<value>[^\s{]*(?:\{.*|, .*)?)"#,
        ),
    ),
    (
        "OpenSSL",
        Pattern::new(
            r"(?mi)^[ \t]*(?:D?TLS\.)?(?<name>groups|curves|(?:min|max)?protocol)[ \t]*=[ \t]*(?<value>(?:[^#\n]*\\\r?\n)*[^#\r\n]+)",
        ),
    ),
    (
        "PostgreSQL",
        Pattern::new(
            r#"(?mi)(?:^[ \t]*|[ \t"']-c ?["']?)(?<name>ssl_ecdh_curve|ssl_groups|ssl_m(?:in|ax)_protocol_version)[ \t]*=[ \t]*(?<value>'[^'\n]*|\S+)"#,
        ),
    ),
    (
        "Postfix",
        Pattern::new(
            r"(?m)(?:^|[ \t]-o[ \t]*\{?[ \t]*)(?<name>(?:smtpd?|lmtp|tlsproxy)_tls_(?:mandatory_)?protocols|tls_eecdh_auto_curves)[ \t]*=(?<value>.*(?:\r?\n[ \t]+[^-\s].*)*)",
        ),
    ),
    (
        "Caddy",
        Pattern::new(
            r"(?m)^[ \t]*(?<name>protocols|curves)[ \t]+(?<value>(?:tls1\.\d|x25519|secp\d)[\w. \t]*)$",
        ),
    ),
    (
        "Java",
        Pattern::new(
            r#"(?m)(?:^[ \t]*|-D)(?<name>jdk\.tls\.(?:namedGroups|(?:client|server)\.protocols)|https\.protocols)[ \t]*=[ \t]*(?<value>["'][^"'\n]*|(?:, +|[^\s"'<])+)"#,
        ),
    ),
    (
        "strongSwan",
        Pattern::new(
            r"(?m)(?:^|[ \t{])(?<name>(?:esp_|ah_)?proposals|ike|esp)[ \t]*=[ \t]*(?<value>(?:, +|[^\s}])+)",
        ),
    ),
];
