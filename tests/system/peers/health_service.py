"""gRPC's health service on a port. Only the service named `up` is serving."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

UP, SERVING, NOT_SERVING = b"\x0a\x02up", b"\x08\x01", b"\x08\x02"


def check(request, context):
    return SERVING if request == UP else NOT_SERVING


methods = {"Check": grpc.unary_unary_rpc_method_handler(check)}
health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
server = grpc.server(ThreadPoolExecutor(2), [health])
server.add_insecure_port(f"0.0.0.0:{sys.argv[1]}")
server.start()
server.wait_for_termination()
