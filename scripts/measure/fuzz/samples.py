"""Seeds that no file of the project has. Parts of one input are parted by a line of two dashes."""

import json
from collections.abc import Iterator
from typing import Any

SERVER_HELLO = (
    b"\x16\x03\x03\x00\x3a\x02\x00\x00\x36\x03\x03" + bytes(33) + b"\x13\x01\x00\x00\x0e"
    b"\x00\x2b\x00\x02\x03\x04\x00\x33\x00\x04\x11\xec\x00\x00"
)
CLIENT_HELLO = (
    b"\x16\x03\x01\x00\x4d\x01\x00\x00\x49\x03\x03"
    + bytes(33)
    + b"\x00\x02\x13\x01\x01\x00\x00\x1e"
    b"\x00\x00\x00\x0b\x00\x09\x00\x00\x06a.test\x00\x2b\x00\x03\x02\x03\x04"
    b"\x00\x0a\x00\x04\x00\x02\x11\xec"
)
SCENARIO = b"""[defaults]
cpus = 2
capacity = "1Gbit/s"
calibration = "calibration.toml"
[topology]
file = "topology"
capacity_unit = "Mbit/s"
[[demand]]
from = "a"
to = "b"
suite = "hybrid"
rate = 100
"""
TOPOLOGIES = [
    (
        b'graph [ node [ id 0 label "a" lon 1 lat 2 ] node [ id 1 label "b" ]'
        b" edge [ source 0 target 1 dist 90 capacity 5 ] ]"
    ),
    (
        b'{"graph":{"demands":{"0":{"1":3}}},"nodes":[{"id":0,"name":"a","pos":[1,2]},'
        b'{"id":1,"name":"b"}],"edges":[{"source":0,"target":1,"delay":"5ms","loss":0.01}]}'
    ),
]
PROXY = b"\r\n\r\n\0\r\nQUIT\n"
KEXINIT = b"\0\0\0\x50\x04\x14" + bytes(16) + b"\0\0\0\x11curve25519-sha256\0\0\0\x0bssh-ed25519"
KEXINIT += bytes(40)
QUESTION = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01"
DTLS_HELLO = b"\x16\xfe\xfd" + bytes(8) + b"\0\x36\x01\0\0\x2a" + bytes(7) + b"\x2a\xfe\xfd"
DTLS_HELLO += bytes(34) + b"\0\x02\xc0\x2b\x01\0"
STARTUP = b"\0\0\0\x10\0\x03\0\0user\0a\0\0"
MYSQL = b"\x18\0\0\0\x0a8.0\0" + bytes(13) + b"\xff\xff\0\0\0\0"
PRELOGIN = b"\x01\0\x1a\0\0\0\0\0\0\x0b\0\x06\x01\0\x11\0\x01\xff\x10\0\0\0\0\0\x01"
RDP_REQUEST = b"\x03\0\0\x13\x0e\xe0\0\0\0\0\0\x01\0\x08\0\x03\0\0\0"
RDP_CONFIRM = b"\x03\0\0\x13\x0e\xd0\0\0\0\0\0\x02\0\x08\0\0\0\0\0"
RDP_SECURITY = b"McDn\x14\x01\x0c\x08\0\0\0\0\0\x02\x0c\x0c\0\x02\0\0\0\x03\0\0\0"
OPENVPN_RESET = b"\x38" + bytes(13)
OPENVPN_HELLO = b"\x20" + bytes(12) + b"\x01" + SERVER_HELLO
# Each lacks the initiator's SPI, which the target puts in front.
IKE_COOKIE = bytes(8) + b"\x29\x20\x22\x20\0\0\0\0\0\0\0\x25\0\0\0\x09\0\0\x40\x06a"
IKE_OTHER_GROUP = bytes(8) + b"\x29\x20\x22\x20\0\0\0\0\0\0\0\x26\0\0\0\x0a\0\0\0\x11\0\x13"

WRITTEN = {
    "capture": [b"\xd4\xc3\xb2\xa1\x02\0\x04\0" + bytes(8) + b"\0\0\x04\0\x01\0\0\0"],
    "certificate": [b"pkcs11:token=a%20b;id=%01?module-path=/m&pin-source=file:/p\n"],
    "conversation": [
        (
            b"tcp 80\nPOST /a?password=b HTTP/1.1\r\nAuthorization: Basic YTpi\r\n\r\n4111111111111111"
            b"\n--\nHTTP/1.1 200 OK\r\n\r\n"
        ),
        b"tcp 22\nSSH-2.0-a\r\n%s\n--\nSSH-2.0-b\r\n%s" % (KEXINIT, KEXINIT),
        b"tcp 25\n\n--\n220 a ESMTP\r\n\n--\nSTARTTLS\r\n\n--\n220 go\r\n\n--\n\x16\x03\x01",
        b"tcp 5432\n%s\n--\nR\0\0\0\x08\0\0\0\x03\n--\np\0\0\0\x06a\0" % STARTUP,
        b"tcp 443\n%s\n--\n%s" % (CLIENT_HELLO, SERVER_HELLO),
        b"tcp 3306\n\n--\n" + MYSQL,
        b"tcp 6379\n*2\r\n$4\r\nAUTH\r\n$1\r\na\r\n\n--\n+OK\r\n",
        b"tcp 443\n%s\x21\x11\0\x0c%s\x16\x03\x01" % (PROXY, bytes(12)),
        b"udp 53\n%s\n--\n%s" % (QUESTION, QUESTION),
        b"udp 4433\n" + DTLS_HELLO,
        b"udp 443\n\xc0\0\0\0\x01\x01a\0\0\x20" + bytes(32),
        b"udp 1194\n%s\n--\n%s" % (OPENVPN_RESET, OPENVPN_HELLO),
        b"tcp 1194\n\0\x0e%s\n--\n\0\x4d%s" % (OPENVPN_RESET, OPENVPN_HELLO),
        b"tcp 3389\n%s\n--\n%s" % (RDP_REQUEST, RDP_CONFIRM + RDP_SECURITY),
        b"tcp 1433\n\x12%s\n--\n\x04%s\x12\x01\0\x47\0\0\0\0%s"
        % (PRELOGIN, PRELOGIN, SERVER_HELLO),
        b"probe ike\n%s\n--\n%s" % (IKE_COOKIE, IKE_OTHER_GROUP),
        b"probe quic\n\xf0\0\0\0\x01\x01a\x01btoken" + bytes(16),
        b"starttls rdp\n%s\n--\n%s" % (RDP_CONFIRM, RDP_SECURITY),
        b"starttls tds\n\x04" + PRELOGIN,
        b"starttls smtp\n220 a\r\n\n--\n250-a\r\n250 STARTTLS\r\n\n--\n220 go\r\n",
        b"starttls imap\n* OK\r\n\n--\nq OK\r\n",
        b"starttls pop3\n+OK\r\n\n--\n+OK\r\n",
        b"starttls postgres\nS",
        b"starttls ldap\n\x30\x0c\x02\x01\x01\x78\x07\x0a\x01\0\x04\0\x04\0",
        b"starttls mysql\n" + MYSQL,
        b"starttls xmpp\n<stream:features><starttls/></stream:features>\n--\n<proceed/>",
    ],
    "library": [
        b'claims\n{"alg":"ML-DSA-44"}\n--\n{"iss":"issuer","aud":["audience"],"nbf":1,"exp":9e9}'
    ],
    "message": [
        (
            b'acme\n{"payload":"e30","signature":"","protected":"eyJhbGciOiJFZERTQSIsInVybCI6IiIsImp3ayI6'
            b'eyJrdHkiOiJPS1AiLCJjcnYiOiJFZDI1NTE5IiwieCI6IiJ9fQ"}'
        ),
        b'qkd\n{"keys":[{"key_ID":"bc490419-7d60-487f-adc1-4ddcc177c139","key":"%s="}]}'
        % (b"A" * 43),
        (
            b'acme-answer\n200\n--\n60\n--\n{"newNonce":"https://a.test/b","suggestedWindow":'
            b'{"start":"2027-01-15T09:00:00Z","end":"2027-01-15T10:00:00.5+01:00"}}'
        ),
        b'acme-answer\n429\n--\nTue, 01 Jan 2030 00:01:00 GMT\n--\n{"type":"a","detail":"b"}',
        b'qkd\n{"message":"no","details":[{"a":"b"}],"key_size":256,"stored_key_count":1}',
        b'evidence\n{"schema":1,"key":"%s","signature":"AAAA","report":{}}' % (b"07" * 32),
        b'frames\n\0\0\0\x06"pong"\0\0\0\x07"rekey"',
    ],
    "opening": [
        CLIENT_HELLO,
        PROXY + b"\x21\x11\0\x10" + bytes(12) + b"\x04\0\x01a",
        PROXY + b"\x21\x21\0\x24" + bytes(36),
        PROXY + b"\x21\x11\0\x13" + bytes(12) + b"\x03\0\x04" + bytes(4),
        b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n",
        b"PROXY TCP6 ::1 2001:db8::1 1 2\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x30\0\0\0\x08\x04\xd2\x16\x2f" + STARTUP,
        b"R\0\0\0\x2a\0\0\0\x0aSCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0",
    ],
    "request": [
        (
            b"GET /a/%C3%A9;b?c\nhost: [::1]:1\nconnection: upgrade\nupgrade: websocket\ncookie: a\n"
            b"cookie: b\nauthorization: Bearer qs1.a\ntransfer-encoding: chunked\nx_qshield_a: b"
        ),
        b"GET /a/..%2F%252e//b\\%c0%ae%u002e.\nx-forwarded-for: 192.0.2.1:1, [::1]:2, 10.0.0.2",
        b"CONNECT upstream:0\nqshield-source: 10.0.0.1:1\nqshield-destination: [::1]:2",
        b"POST https://link/rekey\nqshield-epoch: 1\nqshield-key-id: a\n--\n" + bytes(9),
        b"GET /api/v1/keys/b/enc_keys?number=1&size=256",
        b'POST /api/v1/keys/b/dec_keys\n\n--\n{"key_IDs":[{"key_ID":"a"}]}',
    ],
    "scan_input": [
        (
            b'log\n{"server_addr":"10.0.0.1","server_port":443,"ssl_protocol":"TLSv1.3",'
            b'"ssl_curve":"0x11ec","time":1700000000.5}'
        ),
        b'log\na:1 ::1 - - [01/Jan/2024:00:00:00 +0100] "GET /" 200 1 "-" "b" TLSv1.3 X25519',
        b"log\n::1:2 [01/Jan/2024:00:00:00.1] a~ b/c 0/0/1 2 0/0/0/0/0 d/TLSv1.2/AES128-SHA",
        b'log\nhttps 2024-01-01T00:00:00Z a ::1:2 - 0 0 0 1 1 1 1 "GET https://a:1/" "b" c TLSv1.2',
        b"log\ntls 2.0 2024-01-01T00:00:00 a b 10.0.0.1:2 10.0.0.2:3 1 1 1 1 - c - d tlsv13 x25519 e",
        b"log\n#fields\tts\tid.resp_h\tid.resp_p\tcurve\testablished\n1.5\t::1\t443\tx25519\tT",
        b'log\n{"logger":"http.log.access","ts":1,"request":{"host":"a","tls":{"version":772}}}',
        b'log\n{"RequestScheme":"https","RequestHost":"a","RequestPort":"1","TLSVersion":"1.3"}',
        b"targets\nNmap scan report for a (10.0.0.1)\n443/tcp open https\nopen tcp 1 ::1",
        b'targets\n<nmaprun><address addr="::1"/><port protocol="tcp" portid="1"><state state="open"',
        b"targets\nHosts\nhost;port\na.test;443\n[::1];1-9\n",
        b"targets\nsmtp://a.test:25 # mail\n10.0.0.0/30:443,8443\n",
    ],
    "scanned_file": [
        b"A.class\n\xca\xfe\xba\xbe\0\0\0\x3d\0\3\1\0\3MD5\x08\0\1",
        b"a\n\x7fELF" + bytes(64) + b"libssl.so.3\0ssl/ssl_lib.c\0",
        b"a.py\nfrom cryptography.hazmat.primitives.asymmetric import rsa as r\nr.a('ES256')",
        b'a.go\npackage a\nimport e "crypto/ecdsa"\nvar _ = e.Sign // qshield: ignore',
        b'a.java\nimport java.security.*;\nclass A { Object a = Signature.getInstance("RSA"); }',
        b'a.ts\nimport { a as b } from "crypto";\nconst c = require("jose");\nb(`md5${c}`);',
        b'a.js\nconst { createECDH } = require("crypto");\ncreateECDH("prime256v1");',
        b"a.rs\nuse ring::{signature::{self as s, *}};\nfn a() { b!(s::ED25519); }",
        b"a.c\n#include <openssl/evp.h>\n#if 0\n#endif\n#define A EVP_md5()\nint a = RSA_new();",
        b"a.cs\nusing A = B.MD5;\nusing static C;\nnamespace D { var e = RSA.Create().GetRSAKey(); }",
        b'a.kt\nimport java.security.* \nimport a.RSA as B\n@C(1) fun d(e: B) = f("EC", "$g")',
        b'a.tf\nresource "tls_private_key" "a" {\nalgorithm = "RSA" // b\nrsa_bits = 1024\n}',
        b"a.yml\napiVersion: cert-manager.io/v1\nkind: Certificate\nsecretName: a\nsize: 256\n---",
        b'a.xml\n<Connector protocols="all-TLSv1" groups="x25519"/><!-- a -->',
        b"my.cnf\ntls_version=TLSv1.2 --tls-groups X448\ncurvePreferences: [CurveP256]",
        b"nginx.conf\nssl_protocols TLSv1 TLSv1.2;\nssl_ecdh_curve X25519:P-256;",
        b"a.cfg\nbind :1 ssl curves X25519 ssl-max-ver TLSv1.2\nSSLProtocol all -TLSv1.3",
        b"sshd_config\nKexAlgorithms -mlkem*,curve25519-sha256\nGroups = *X25519/?P-256",
        b"a.yaml\ntls_params:\n  ecdh_curves:\n  - X25519\n",
        b"requirements.txt\ncryptography==3.4 ; a\n",
        b'Cargo.lock\n[[package]]\nname = "rustls"\nversion = "0.20.1"\n',
        b'package-lock.json\n{"packages":{"node_modules/jose":{"version":"1.0.0"}}}',
        b"go.mod\ngo 1.20\nrequire golang.org/x/crypto v0.1.0\n",
        b"a.pub\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + b"A" * 43,
    ],
    "settings": [
        b"flag\n" + value.encode()
        for value in (
            *("[::1]:443", "unix:/a", "https://a.test:1/b", "spiffe://a/b", "*.a.test", "1h 30m"),
            *("10.0.0.0/8:1-9", "1.5 Gbit/s", "4GiB", "5%", "a=b", "0A:1B", "lan,loss=1%,rtt=5ms"),
            *("X25519MLKEM768+ML-DSA-65", "qshield1_e30aaaaaaaa", "shop/deployment/a"),
        )
    ]
    + [b"database\npostgres://a:b@c:1,[::1]/d?sslmode=verify-full&sslrootcert=/e"],
}


def messages(policy: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
    rules = {"fleet": policy, "labelled": [{"labels": {"a": "b"}, "policy": policy}]}
    numbers = dict.fromkeys(("format", "number", "issued_at", "rollout", "decided_at"), 1)
    revision = numbers | dict.fromkeys(("actor", "action", "summary"), "a")
    counts = ("run", "sequence", "revision", "length_ms", "age_ms", "unlisted")
    place = ["10.0.0.1", 80]
    examples: tuple[dict[str, Any], ...] = (
        {"enrol": {"name": "a", "secret": "b", "key": {"algorithm": "c", "public": "AAAA"}}},
        {"certify": {"keys": [], "proof": {"certificate": "a", "signature": "AAAA"}}},
        {"changes": [[{"service": [place, place]}, {"identity": "a"}], [{"pod": "::1"}, None]]},
        {"ping": ["a.test:1", "[::1]:2"]},
        {"report": dict.fromkeys(counts, 1) | {"uses": [], "sightings": [], "trouble": {}}},
        revision
        | {"rules": rules, "from": [], "first_step": "accept", "at_once": False}
        | {"roots": [], "removed": {}},
    )
    key = {"algorithm": "ML-DSA-44", "public": "AAAA"}
    key_set = {"root": key, "revision_keys": ["BwcH" * 10 + "Bwc="], "follows_theft": False}
    key_set |= {"control_key": "AAAA", "control_roots": "a", "node_roots": [], "files": "a"}
    signed = {"format": 1, "body": json.dumps(key_set), "root_signature": "", "own_signature": ""}
    update = {"sets": [signed], "control_roots": "", "node_roots": ""}
    yield "message", b"keys\n" + json.dumps(update).encode()
    for message in examples:
        yield "message", b"fleet\n" + json.dumps(message, separators=(",", ":")).encode()
