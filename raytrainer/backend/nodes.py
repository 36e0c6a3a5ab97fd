"""Detects unreachable nodes with TCP probes. Ray takes from 15 s to over a minute to detect one."""

import socket
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

type NodeInfo = dict[str, Any]
"""An entry of `ray.nodes()`."""

_CONNECT_TIMEOUT_SECONDS = 2.0
_PROBE_INTERVAL_SECONDS = 0.5
_MAX_CONSECUTIVE_FAILURES = 3
_MAX_CONCURRENT_PROBES = 32


def get_alive_nodes() -> list[NodeInfo]:
    """Return the nodes that Ray has not marked as dead."""
    return [node for node in ray.nodes() if node["Alive"]]


def find_unreachable_nodes(nodes: Collection[NodeInfo]) -> set[str]:
    """Return the IDs of the `nodes` that do not accept a TCP connection."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_PROBES) as pool:
        probe_results = zip(nodes, pool.map(_is_reachable, nodes), strict=True)
        return {node["NodeID"] for node, is_reachable in probe_results if not is_reachable}


def get_node_address(node: NodeInfo) -> tuple[str, int]:
    """Return the host and port of the raylet on `node`."""
    return node["NodeManagerAddress"], node["NodeManagerPort"]


def _is_reachable(node: NodeInfo) -> bool:
    try:
        socket.create_connection(get_node_address(node), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


class NodeMonitor:
    """Probes nodes in a background thread, until one fails several consecutive probes.

    Attributes:
        node_ids: The nodes to probe. Another thread may replace the set at any time.
        unreachable_host: The host of the node that failed, or None.
    """

    def __init__(self) -> None:
        self.node_ids: frozenset[str] = frozenset()
        self.unreachable_host: str | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._probe_nodes, name="raytrainer-nodes", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _probe_nodes(self) -> None:
        nodes_by_id: dict[str, NodeInfo] = {}
        failure_counts: Counter[str] = Counter()
        while not self._closed.wait(_PROBE_INTERVAL_SECONDS):
            if nodes_by_id.keys() != self.node_ids:
                nodes_by_id = {
                    node["NodeID"]: node for node in ray.nodes() if node["NodeID"] in self.node_ids
                }
            unreachable_ids = find_unreachable_nodes(nodes_by_id.values())
            # A successful probe resets a node's count.
            failure_counts = Counter(
                {node_id: failure_counts[node_id] + 1 for node_id in unreachable_ids}
            )
            for node_id, failure_count in failure_counts.items():
                if failure_count >= _MAX_CONSECUTIVE_FAILURES:
                    self.unreachable_host, _ = get_node_address(nodes_by_id[node_id])
                    return
