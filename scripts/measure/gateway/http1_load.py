"""Keep-alive HTTP/1.1 requests from the load client, which checks every answer."""

from collections.abc import Sequence
from contextlib import nullcontext

from gateway import api
from gateway.rig import Load, Rig


def get(rig: Rig, token: str) -> str:
    return "\r\n".join([*_head(rig, f"GET {api.PATH}", token), "", ""])


def post(rig: Rig, token: str) -> str:
    about_body = ["content-type: application/json", f"content-length: {len(api.POST_BODY)}"]
    head = _head(rig, f"POST {api.POST_PATH}", token)
    return "\r\n".join([*head, *about_body, "", api.POST_BODY])


def _head(rig: Rig, asked: str, token: str) -> list[str]:
    return [f"{asked} HTTP/1.1", f"host: localhost:{rig.service.port}", *api.headers(token)]


def seconds_per_request(
    rig: Rig, requests: Sequence[str], per_connection: int, *, reuses_upstream: bool = True
) -> float:
    """The proxy's CPU time, with each connection sending the requests in turn."""
    with rig.client(
        Load(api.IN_FLIGHT, api.IN_FLIGHT),
        *(f"--request={request}" for request in requests),
        f"--body={api.BODY}",
        f"--repeat={per_connection}",
    ) as client:
        client.wait_until_idle()
        with api.keeping_connections(rig) if reuses_upstream else nullcontext():
            before = rig.proxy.cpu_seconds()
            client.resume()
            client.wait_until_idle()
            seconds = rig.proxy.cpu_seconds() - before
        client.resume()
    return seconds / (api.IN_FLIGHT * per_connection)
