"""Seeds for what a browser, an OpenID provider and a Kubernetes cluster send."""

import json
from collections.abc import Iterator
from typing import Any

ISSUER = "https://id.test"
METADATA = {"name": "a", "namespace": "shop", "labels": {"kubernetes.io/service-name": "a"}}


def joined(parser: str, *parts: Any) -> bytes:
    texts = (part if isinstance(part, str) else json.dumps(part) for part in parts)
    return (parser + "\n" + "\n--\n".join(texts)).encode()


def dashboard() -> Iterator[bytes]:
    yield joined("page", "period=7d&tenant=a&q=b+c&sort=-name&page=2&state=ok&format=csv")
    yield joined("page", "policy=hybrid&labels=a%3Db,c%3Dd&keep=on")
    yield joined("page", "text=extends+%3D+%22hybrid%22%0Adrain+%3D+%221m%22")
    yield joined(
        "page", "token=a&form_token=b&next=%2Fnodes%3Fq%3Da", "a=b; __Host-qshield-session=c"
    )
    endpoints = ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")
    provider = dict.fromkeys(endpoints, f"{ISSUER}:8443/a?b") | {"issuer": ISSUER}
    says_issuer = {"authorization_response_iss_parameter_supported": True}
    yield joined("provider", provider | says_issuer, f"state=a&code=b&iss={ISSUER}")
    claims = {"iss": ISSUER, "aud": ["qshield", "a"], "azp": "qshield", "nonce": "n", "sub": "a"}
    others = {"iat": 1000, "nbf": 1, "exp": 2000, "email": "a@b", "realm": {"roles": ["staff"]}}
    keys = [
        {"kty": "RSA", "kid": "a", "use": "sig", "n": "w" * 342, "e": "AQAB"},
        {"kty": "EC", "kid": "a", "crv": "P-256", "x": "A" * 43, "y": "A" * 43},
    ]
    for header in ({"alg": "EdDSA"}, {"alg": "RS256", "kid": "a"}, {"alg": "ES256", "kid": "a"}):
        yield joined("id-token", header, claims | others, {"keys": keys})
    yield joined("body", {"policy": "hybrid", "labels": {"a": "b"}, "now": True, "since": "1h"})
    yield joined("body", {"name": "a", "expires": "1h", "max_uses": 1, "networks": ["10.0.0.0/8"]})
    yield joined("body", {"name": "a", "role": "enroller", "names": ["*.a.test"]})


def kubernetes() -> Iterator[bytes]:
    get = {"port": "web", "path": "/a?b", "httpHeaders": [{"name": "Host", "value": "a"}]}
    container = {
        "name": "a",
        "ports": [{"name": "web", "containerPort": 80}],
        "readinessProbe": {"httpGet": get, "timeoutSeconds": 1},
        "livenessProbe": {"tcpSocket": {"port": 80}},
        "startupProbe": {"grpc": {"port": 81, "service": "a"}},
        "lifecycle": {"preStop": {"httpGet": {"port": 80, "scheme": "HTTPS"}}},
        "securityContext": {"runAsUser": 1, "capabilities": {"add": ["CHOWN"]}},
    }
    sidecar = {"name": "qshield-sidecar", "args": ["--allow=spiffe://example.org/ns/a/sa/*"]}
    spec = {"serviceAccountName": "a", "terminationGracePeriodSeconds": 30, "hostNetwork": False}
    lists = {"containers": [container], "initContainers": [sidecar], "volumes": [{"name": "a"}]}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "a-1", "uid": "1"}
    pod = {
        "metadata": METADATA | {"ownerReferences": [owner | {"controller": True}]},
        "spec": spec | lists,
        "status": {"phase": "Running", "podIPs": [{"ip": "10.1.0.1"}]},
    }
    yield joined("review", {"request": {"uid": "a", "namespace": "shop", "object": pod}})
    yield joined("annotations", "shop/a, web/*, spiffe://example.org/a", "8080, 9090")

    ports = [{"name": "web", "port": 80, "protocol": "TCP"}]
    service = {"clusterIPs": ["10.0.0.1"], "ports": ports, "internalTrafficPolicy": "Local"}
    endpoint = {
        "addresses": ["10.1.0.1"],
        "conditions": {"ready": False, "serving": True, "terminating": True},
        "nodeName": "a",
        "targetRef": {"kind": "Pod", "uid": "0"},
    }
    slices = [
        {"metadata": METADATA, "addressType": "IPv4", "ports": ports, "endpoints": [endpoint]}
    ]
    yield joined("mesh", [pod], [{"metadata": METADATA, "spec": service}], slices)
    policy = {"policy": "hybrid", "keyExchange": ["X25519MLKEM768"], "drain": "1m", "force": True}
    selector = {"selector": {"matchLabels": {"a": "b"}}}
    yield joined("policy", {"metadata": METADATA, "spec": policy | selector})
    annotations = {"annotations": {"nginx.ingress.kubernetes.io/ssl-protocols": "TLSv1 TLSv1.2"}}
    hosts = {"rules": [{"host": "a.test"}], "tls": [{"hosts": ["*.test"]}], "defaultBackend": {}}
    listeners = {"listeners": [{"name": "a", "protocol": "HTTPS", "port": 443}]}
    yield joined("ingress", {"metadata": METADATA | annotations, "spec": hosts | listeners})
