"""scripts/ci/python-tests runs these under a Python with an old OpenSSL, and one with a new."""

import ssl
from datetime import datetime, timedelta, timezone

import pytest

import qshield

HAS_ML_KEM = ssl.OPENSSL_VERSION_INFO >= (3, 5)


@pytest.fixture
def ca(tmp_path):
    return qshield.CertificateAuthority.create(tmp_path / "ca", root_algorithm="ML-DSA-87")


def handshake(client, server):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [
        client.wrap_bio(down, up, server_hostname="api.example"),
        server.wrap_bio(up, down, server_side=True),
    ]
    done = set()
    for end in ends * 4:
        try:
            end.do_handshake()
            done.add(end)
        except ssl.SSLWantReadError:
            pass
    assert len(done) == 2
    return ends[0].version()


def test_a_ca_issues_and_opens_again(ca, tmp_path):
    again = qshield.CertificateAuthority(tmp_path / "ca")
    issued = again.issue(["api.example"], tmp_path / "api", lifetime=timedelta(days=2), roles=["a"])
    assert again.root_path == ca.root_path
    assert issued.cert_path.read_text().count("BEGIN CERTIFICATE") == 2
    assert qshield.SigningKey.load(issued.key_path.read_bytes()).algorithm == "ML-DSA-65"
    assert issued.key_path.stat().st_mode & 0o777 == 0o600
    assert timedelta(days=1) < issued.not_after - datetime.now(timezone.utc) <= timedelta(days=2)


def test_a_certificate_is_for_one_end_unless_both_are_asked_for(ca, tmp_path):
    def ends(name, **usage):
        chain = ca.issue([name], tmp_path / name, **usage).cert_path.read_text()
        leaf = ssl.PEM_cert_to_DER_cert(chain[: chain.index("-----BEGIN", 1)])
        # The OIDs of serverAuth and clientAuth.
        return [bytes.fromhex(f"06082b060105050703{last}") in leaf for last in ["01", "02"]]

    assert ends("a") == [True, False]
    assert ends("b", usage="client") == [False, True]
    assert ends("c", usage="both") == [True, True]


def test_a_ca_refuses_what_the_command_does(ca, tmp_path):
    ca.issue(["a"], tmp_path / "a")
    with pytest.raises(qshield.CertificateError, match="never overwritten"):
        ca.issue(["a"], tmp_path / "a")
    with pytest.raises(qshield.CertificateError, match="never overwritten"):
        qshield.CertificateAuthority.create(tmp_path / "ca")
    for names in [[], ["not a name"]]:
        with pytest.raises(qshield.Refused):
            ca.issue(names, tmp_path / "b")
    with pytest.raises(TypeError):
        ca.issue("a.example", tmp_path / "b")
    with pytest.warns(UserWarning, match="ends with its issuing CA"):
        ca.issue(["b"], tmp_path / "b", lifetime=timedelta(days=9999))


@pytest.mark.skipif(HAS_ML_KEM, reason="this OpenSSL has ML-KEM")
def test_an_old_openssl_is_named():
    with pytest.raises(qshield.PostQuantumUnavailable) as raised:
        qshield.require_post_quantum(ssl.create_default_context())
    assert f"uses {ssl.OPENSSL_VERSION}, and ML-KEM needs OpenSSL 3.5" in str(raised.value)


@pytest.mark.skipif(not HAS_ML_KEM, reason="this OpenSSL has no ML-KEM")
@pytest.mark.parametrize("strict_end", [0, 1])
def test_a_context_takes_hybrid_peers_and_refuses_classical_ones(ca, tmp_path, strict_end):
    issued = ca.issue(["api.example"], tmp_path / "api")

    def ends():
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.load_cert_chain(issued.cert_path, issued.key_path)
        return [ssl.create_default_context(cafile=ca.root_path), server]

    contexts = ends()
    qshield.require_post_quantum(contexts[strict_end])
    assert handshake(*contexts) == "TLSv1.3"

    contexts = ends()
    contexts[1 - strict_end].set_ecdh_curve("prime256v1")
    assert handshake(*contexts) == "TLSv1.3"
    qshield.require_post_quantum(contexts[strict_end])
    with pytest.raises(ssl.SSLError):
        handshake(*contexts)


@pytest.mark.skipif(not HAS_ML_KEM, reason="this OpenSSL has no ML-KEM")
def test_a_wrapper_of_another_context_is_refused():
    class Wrapper(ssl.SSLContext):
        def wrap_socket(self, *arguments, **options):
            return ssl.create_default_context().wrap_socket(*arguments, **options)

    with pytest.raises(qshield.PostQuantumUnavailable, match="wraps the real context"):
        qshield.require_post_quantum(Wrapper(ssl.PROTOCOL_TLS_CLIENT))
