import sys
import threading

import pytest

import qshield

KEM, SIGNER = qshield.KemKey.generate(), qshield.SigningKey.generate()
CIPHERTEXT, SIGNATURE = KEM.public_key.encapsulate()[0], SIGNER.sign(b"")
CALLS = {
    "generate": qshield.KemKey.generate,
    "encapsulate": KEM.public_key.encapsulate,
    "decapsulate": lambda: KEM.decapsulate(CIPHERTEXT),
    "seal": lambda: KEM.public_key.seal(b""),
    "sign": lambda: SIGNER.sign(b""),
    "verify": lambda: SIGNER.public_key.verify(b"", SIGNATURE),
    "encrypt": lambda: qshield.encrypt(b"", KEM.public_key),
}


@pytest.mark.parametrize("name", CALLS)
def test_another_thread_runs_during_the_call(name):
    """With switching all but off, the other thread runs only if the call lets go of the GIL."""
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(3600)
    try:
        other.start()
        gate.release()
        for _ in range(5000):
            if ran:
                break
            CALLS[name]()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
