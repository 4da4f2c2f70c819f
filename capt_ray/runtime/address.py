"""Validates RAY_ADDRESS before `ray.init`, which retries a bad address for minutes without reporting the cause."""

import socket
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
from ray._private import gcs_utils, services
from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest
from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub
from ray.exceptions import AuthenticationError

TIMEOUT_SECONDS = 8
ADDRESS_HINT = "give the head's HOST:PORT (port 6379 by default) or auto"
TOKEN_HINT = "put the output of `ray get-auth-token` on the head in ~/.ray/auth_token or RAY_AUTH_TOKEN"


class Head(NamedTuple):
    address: str
    """HOST:PORT of the GCS server."""
    is_loopback_only: bool


def find_head(address: str) -> Head:
    """Raise ConnectionError unless `address` is a cluster that this process can join as a driver."""
    if address == "auto":
        address = _find_local_address()
    host, port = _parse_address(address)
    try:
        socket.create_connection((host, port), TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConnectionError(f"cannot connect to {address}: {error}; start the cluster or unset RAY_ADDRESS") from None
    node_ips = _fetch_node_ips(address)
    # Without any node the head is still starting, which `ray.init` waits for.
    if node_ips and node_ips.keys().isdisjoint(services.find_node_ids()):
        raise ConnectionError(
            "no node of the cluster runs on this host; run the command on a node, or use `ray job submit`"
        )
    return Head(address, is_loopback_only=not {"127.0.0.1", "::1"}.isdisjoint(node_ips.values()))


def _find_local_address() -> str:
    try:
        return str(services.get_ray_address_from_environment("auto", temp_dir=None))
    except ConnectionError:
        raise ConnectionError("no Ray cluster is running on this host") from None


def _parse_address(address: str) -> tuple[str, int]:
    if address.startswith(("http://", "https://")):
        raise ConnectionError(f"a URL is for `ray job submit --address`; {ADDRESS_HINT}")
    if address.startswith("ray://"):
        raise ConnectionError(f"Ray Client is not supported; use `ray job submit`, or {ADDRESS_HINT}")
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port and parts.username is None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConnectionError(f"malformed address; {ADDRESS_HINT}")


def _fetch_node_ips(address: str) -> dict[str, str]:
    """Return the IP address of each live node by node ID. The channel applies Ray's token and TLS configuration."""
    try:
        with gcs_utils.create_gcs_channel(address) as channel:
            reply = NodeInfoGcsServiceStub(channel).GetAllNodeInfo(GetAllNodeInfoRequest(), timeout=TIMEOUT_SECONDS)
    except AuthenticationError:
        raise ConnectionError(
            f"no authentication token found; {TOKEN_HINT}, or set RAY_AUTH_MODE=disabled if the cluster has none"
        ) from None
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            cause = f"the cluster rejected the authentication token; {TOKEN_HINT}, with RAY_AUTH_MODE=token"
        elif error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            cause = f"the server at {address} did not respond within {TIMEOUT_SECONDS} s"
        else:
            cause = f"the server at {address} is not a Ray head (gRPC status {error.code().name}); {ADDRESS_HINT}"
        raise ConnectionError(cause) from None
    return {node.node_id.hex(): node.node_manager_address for node in reply.node_info_list if node.state == node.ALIVE}
