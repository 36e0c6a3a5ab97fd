"""Sets up the torch process group. With Ray's setup, the `TCPStore` listens on every interface."""

import os
import socket
from datetime import timedelta

import psutil
import ray
import ray.train.collective
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from raytrainer.storage.path import OUTAGE_TIMEOUT_SECONDS

# A collective must not time out while rank 0 retries during a storage outage. The driver's
# heartbeat timeout detects hangs.
_COLLECTIVE_TIMEOUT = timedelta(seconds=2 * OUTAGE_TIMEOUT_SECONDS)


class _NoProcessGroupBackend(Backend):
    share_cuda_visible_devices = True


class ManualProcessGroupConfig(TorchConfig):
    """Disables Ray Train's process group setup. Each worker calls `init_process_group` instead."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoProcessGroupBackend


def init_process_group(rank: int, world_size: int, device: torch.device) -> None:
    """Join the default process group as `rank`, on `device`. Do nothing if `world_size` is 1."""
    if world_size == 1:
        return
    node_ip = ray.util.get_node_ip_address()
    _select_gloo_interface(node_ip)
    store = _create_store(rank, world_size, node_ip)
    is_cuda = device.type == "cuda"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if is_cuda else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=_COLLECTIVE_TIMEOUT,
        # Otherwise NCCL takes the GPU from LOCAL_RANK, which only Ray's own backend sets, or else
        # from `rank % device_count`, which is wrong if nodes have different numbers of workers.
        device_id=device if is_cuda else None,
    )


def _select_gloo_interface(node_ip: str) -> None:
    """Use the interface of `node_ip`. Gloo would resolve the hostname, often to loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if node_ip in (entry.address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _create_store(rank: int, world_size: int, node_ip: str) -> dist.TCPStore:
    """Return the rendezvous store, which rank 0 serves on its `node_ip` only."""
    listener, listen_address = None, None
    if rank == 0:
        family = socket.AF_INET6 if ":" in node_ip else socket.AF_INET
        listener = socket.create_server((node_ip, 0), family=family)
        listen_address = listener.getsockname()[:2]
    host, port = ray.train.collective.broadcast_from_rank_zero(listen_address)
    listen_fd = listener.detach() if listener else None
    return dist.TCPStore(host, port, world_size, is_master=rank == 0, master_listen_fd=listen_fd)
