"""A channel between the workers and the driver, which Ray Train does not provide.

Each launch starts a new actor, so this module must not import Ray Train, Ray Data or torch.
"""

import asyncio


class EventQueue:
    """A Ray actor, owned by the driver.

    It carries serialized events to the driver, and a stop request to the workers.
    """

    def __init__(self) -> None:
        self._payloads: list[bytes] = []
        self._stop_requested = asyncio.Event()

    async def put(self, payload: bytes) -> None:
        self._payloads.append(payload)

    async def drain(self) -> list[bytes]:
        """Remove and return all queued payloads, oldest first."""
        payloads, self._payloads = self._payloads, []
        return payloads

    async def request_stop(self) -> None:
        self._stop_requested.set()

    async def wait_for_stop(self) -> None:
        await self._stop_requested.wait()
