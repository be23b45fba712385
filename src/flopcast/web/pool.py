"""Worker processes, one request each at a time. A search cannot be interrupted, but its process can be killed."""

import asyncio
import multiprocessing
from collections.abc import Awaitable, Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException

from flopcast.studies.workers import ProcessPool
from flopcast.web.worker import Flags, Reply, reply_to, start

MOST_WAITING = 64
MOST_IDLE = 3  # after a rush, the other workers give their memory back
LINGER_S = 1.0  # a search whose client has left may run this much longer, which spares most workers and their caches


class _Worker(ProcessPool):
    client: object = None  # for whom it last searched, and so whose layouts it keeps

    async def ask(self, question: str, body: bytes, flags: Flags, limit_s: float) -> Reply:
        return await asyncio.wrap_future(self.submit(reply_to, question, body, flags, limit_s))

    def is_alive(self) -> bool:
        with suppress(BrokenProcessPool):
            return bool(self.submit(int))
        return False


class Pool:
    def __init__(self, size: int, limit_s: float, flags: Flags) -> None:
        # Forked from a process that has imported and tried everything, a new worker is warm in milliseconds.
        self._start_method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        if self._start_method == "forkserver":
            multiprocessing.set_forkserver_preload(["flopcast.web.warm"])
        self._size, self._limit_s, self.flags = size, limit_s, flags
        self._slots, self._requests, self._is_closed = asyncio.Semaphore(size), 0, False
        self._idle = [self._new_worker()]
        self._busy: set[_Worker] = set()

    async def ask(
        self, question: str, body: bytes, client: object, client_left: Callable[[], Awaitable[object]]
    ) -> Reply:
        """`client` tells those who search apart. It is None for a question that any worker answers as quickly."""
        if self._requests >= self._size + MOST_WAITING:
            raise HTTPException(503, f"{MOST_WAITING} requests are waiting already; try again.", {"Retry-After": "5"})
        self._requests += 1
        left = asyncio.ensure_future(client_left())
        try:
            async with self._slots:
                if left.done() or self._is_closed:
                    raise HTTPException(503, "The server is stopping, or the client has left.")
                return await self._answer(question, body, client, left)
        finally:
            self._requests -= 1
            left.cancel()

    async def _answer(self, question: str, body: bytes, client: object, left: "asyncio.Future[Any]") -> Reply:
        worker = self._idle_worker(client) or await asyncio.to_thread(self._new_worker)
        worker.client = client or worker.client
        self._busy.add(worker)
        asked, reply = asyncio.ensure_future(worker.ask(question, body, self.flags, self._limit_s)), None
        try:
            async with asyncio.timeout(self._limit_s):
                await asyncio.wait([asked, left], return_when=asyncio.FIRST_COMPLETED)
                reply = await asyncio.wait_for(asked, LINGER_S)
                return reply
        except TimeoutError:
            way_out = "fix part of the layout, such as its tp, or use the command line, which has no limit"
            raise HTTPException(504, f"Stopped at this server's limit of {self._limit_s:g} s; {way_out}.") from None
        except BrokenProcessPool:
            raise HTTPException(500, "The worker process ended without an answer; try again.") from None
        finally:
            asked.cancel()
            self._busy.remove(worker)
            if reply:
                self._idle.append(worker)
            else:
                await asyncio.to_thread(worker.kill)
            if len(self._idle) > MOST_IDLE and self._requests <= self._size:
                self._idle.pop(0).kill()

    def _idle_worker(self, client: object) -> _Worker | None:
        """The one that last searched for this client, or else the one that has been idle longest."""
        self._idle = [each for each in self._idle if each.is_alive()]
        own = [index for index, each in enumerate(self._idle) if client and each.client == client]
        return self._idle.pop(own[-1] if own else 0) if self._idle else None

    def close(self) -> None:
        self._is_closed = True
        for worker in (*self._idle, *self._busy):
            worker.kill()

    def _new_worker(self) -> _Worker:
        worker = _Worker(1, self._start_method)
        worker.submit(start).result()
        return worker
