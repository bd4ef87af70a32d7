import os
import signal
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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_callers_all_get_their_turn_and_so_does_a_forked_child():
    stop, served = threading.Event(), threading.Barrier(101)

    def call():
        KEM.decapsulate(CIPHERTEXT)
        served.wait()
        while not stop.is_set():
            KEM.decapsulate(CIPHERTEXT)

    callers = [threading.Thread(target=call) for _ in range(100)]
    for caller in callers:
        caller.start()
    try:
        served.wait(timeout=60)
        child = os.fork()
        if not child:
            # With the turns of its parent's threads still counted, each call would wait 30 s.
            signal.alarm(60)
            secrets = {bytes(KEM.decapsulate(CIPHERTEXT)) for _ in range(100)}
            os._exit(len(secrets))
    finally:
        stop.set()
        for caller in callers:
            caller.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
