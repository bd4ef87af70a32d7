import base64
import json
from datetime import timedelta

import pytest

import qshield

KEY = qshield.SigningKey.generate("ML-DSA-65")
PARTIES = {"issuer": "https://login.example", "audience": "billing"}


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def test_claims_come_back_through_a_published_key_set():
    given = {"sub": "é", "roles": ["a"], "quota": 1.5}
    token = qshield.sign_token(KEY, **PARTIES, lifetime=timedelta(hours=1), claims=given)
    keys = qshield.KeySet.load(qshield.KeySet(KEY).to_jwks())
    claims = qshield.verify_token(token, keys, **PARTIES)
    assert claims.items() >= given.items()
    assert claims["exp"] - claims["iat"] == 3600
    with pytest.raises(qshield.InvalidToken, match="another audience"):
        qshield.verify_token(token, KEY.public_key, **{**PARTIES, "audience": "other"})


def test_an_expired_token_has_its_own_exception():
    claims = {"iss": PARTIES["issuer"], "aud": PARTIES["audience"], "exp": 1}
    signed = b".".join(encoded(json.dumps(one).encode()) for one in [{"alg": "ML-DSA-65"}, claims])
    token = (signed + b"." + encoded(KEY.sign(signed))).decode()
    with pytest.raises(qshield.ExpiredToken):
        qshield.verify_token(token, KEY.public_key, **PARTIES)
    assert qshield.verify_token(token, KEY, **PARTIES, leeway=timedelta(days=99_999)) == claims


def test_a_key_that_jose_lacks_is_named():
    with pytest.raises(qshield.WrongKeyType, match="takes an ML-DSA key"):
        qshield.sign_token(qshield.SigningKey.generate(), **PARTIES)
