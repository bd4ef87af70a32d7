"""A gRPC service whose messages are plain bytes, and a client that reports what it saw."""

import argparse
import contextlib
import json
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

DEADLINE = 20


def name_caller(request, context):
    return request + dict(context.invocation_metadata())["x-qshield-identity"].encode()


def reverse_each(requests, context):
    for request in requests:
        yield request[::-1]


def fail_midway(request, context):
    yield b"started"
    context.set_trailing_metadata([("job", "7")])
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "100% of |ψ⟩ is gone")


def run_service():
    methods = {
        "Name": grpc.unary_unary_rpc_method_handler(name_caller),
        "Reverse": grpc.stream_stream_rpc_method_handler(reverse_each),
        "Fail": grpc.unary_stream_rpc_method_handler(fail_midway),
    }
    services = [grpc.method_handlers_generic_handler(name, methods) for name in ("Jobs", "Admin")]
    server = grpc.server(ThreadPoolExecutor(4), services)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port} is open")
    server.wait_for_termination()


def unary(channel, service, **call):
    try:
        return channel.unary_unary(f"/{service}/Name")(b"you are ", **call).decode()
    except grpc.RpcError as error:
        return error.code().name


def both_ways(channel, **call):
    """Each message waits for the answer to the last, so a proxy that buffers would hang."""
    outbox = queue.SimpleQueue()
    answers = channel.stream_stream("/Jobs/Reverse")(iter(outbox.get, None), **call)
    intact = 0
    with contextlib.suppress(grpc.RpcError):
        for power in range(21):
            message = random.Random(power).randbytes(1 << power)
            outbox.put(message)
            intact += next(answers) == message[::-1]
    outbox.put(None)
    return {"intact": intact, "code": answers.code().name}


def failure(channel, **call):
    answers = channel.unary_stream("/Jobs/Fail")(b"", **call)
    messages = []
    with contextlib.suppress(grpc.RpcError):
        for message in answers:
            messages.append(message.decode())
    job = dict(answers.trailing_metadata()).get("job")
    status = {"code": answers.code().name, "details": answers.details()}
    return {"messages": messages, "job": job, **status}


def run_client(options):
    if options.ca:
        files = (options.ca, options.key, options.cert)
        tls = grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        channel = grpc.secure_channel(options.target, tls)
    else:
        channel = grpc.insecure_channel(options.target)
    metadata = [("authorization", f"Bearer {options.token}")] if options.token else []
    call = {"metadata": metadata, "timeout": DEADLINE}
    with channel:
        return {
            "unary": unary(channel, "Jobs", **call),
            "admin": unary(channel, "Admin", **call),
            "both_ways": both_ways(channel, **call),
            "failure": failure(channel, **call),
        }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", help="or `serve`")
for flag in ("--ca", "--cert", "--key", "--token"):
    parser.add_argument(flag)
options = parser.parse_args()
if options.target == "serve":
    run_service()
else:
    print(json.dumps(run_client(options)))
