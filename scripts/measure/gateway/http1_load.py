"""Keep-alive HTTP/1.1 requests from the load client, which checks every answer."""

from collections.abc import Sequence

from gateway import api
from gateway.rig import Load, Rig


def seconds_per_request(rig: Rig, tokens: Sequence[str], per_connection: int) -> float:
    """The proxy's CPU time, with each connection sending the tokens in turn."""
    start = [f"GET {api.PATH} HTTP/1.1", f"host: localhost:{rig.service.port}"]
    requests = ["\r\n".join([*start, *api.headers(token), "", ""]) for token in tokens]
    with rig.client(
        Load(api.IN_FLIGHT, api.IN_FLIGHT),
        *(f"--request={request}" for request in requests),
        f"--body={api.BODY}",
        f"--repeat={per_connection}",
    ) as client:
        client.wait_until_idle()
        with api.keeping_connections(rig):
            before = rig.proxy.cpu_seconds()
            client.resume()
            client.wait_until_idle()
            seconds = rig.proxy.cpu_seconds() - before
        client.resume()
    return seconds / (api.IN_FLIGHT * per_connection)
