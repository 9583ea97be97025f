"""One call on all the workers at once, which talk to each other over Dask's own connections.

The request goes down a binary tree of workers, and the results are combined on their way up. So
the client sends one message and gets one, however many workers there are. Calls run on threads of
their own: as tasks, those of two clients could each hold a worker that the other waits for.
"""

import asyncio
import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from snugfit.memory.arrays import Array

_NUMBERS_AT_ONCE, _SECONDS_TO_LOOK = 2**18, 0.2


class Collective(NamedTuple):
    """A call that runs on all these workers at once."""

    name: str  # starts with the key of the client's data
    addresses: list[str]  # by rank
    work: Callable[["Peers", bytes], Any]
    request: bytes


class AbortedError(Exception):
    """The call has failed on another worker."""


class _Mailbox:
    """The messages that one worker has received in a collective call, or that call's error."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.messages: dict[int, deque[bytes]] = defaultdict(deque)  # by sender
        self.error: BaseException | None = None
        self.running: asyncio.Future[Any] | None = None
        self.worker: Any = None

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()

    def wait_for(self, has_come: Callable[[], object]) -> None:
        """Block until `has_come()`. It polls, since a closed worker gets no message or abort."""
        with self.changed:
            while not self.changed.wait_for(lambda: self.error or has_come(), _SECONDS_TO_LOOK):
                if self.worker.status.name in ("closed", "failed"):
                    self.fail(AbortedError())
        if self.error:
            raise self.error


# By call and address, since workers may be threads of one process.
_mailboxes: dict[tuple[str, str], _Mailbox] = defaultdict(_Mailbox)
_ended: deque[tuple[str, str]] = deque(maxlen=1000)  # a message may outlast its call


class Peers:
    """A worker's communicator in a collective call. Its methods block."""

    def __init__(self, worker: Any, call: Collective, rank: int) -> None:
        self.worker, self.rank, self._call = worker, rank, call
        self._mailbox = _mailboxes[call.name, worker.address]
        self._mailbox.worker = worker
        self._comms: dict[int, Any] = {}
        self._sending: Future[Any] | None = None
        children = range(2 * rank + 1, min(2 * rank + 3, len(call.addresses)))
        self._replies = [self._start(self._ask(child)) for child in children]

    def results_below(self) -> Iterator[Any]:
        """Yield the results of this worker's children in the tree."""
        while self._replies:
            self._mailbox.wait_for(self._replies[0].done)
            yield pickle.loads(self._replies.pop(0).result())

    def all_reduce(self, vector: Array) -> None:
        """Add up every worker's `vector`, by recursive doubling. All get the same bits."""
        count, rank = len(self._call.addresses), self.rank
        paired = 1 << count.bit_length() - 1  # those past a power of two go through a partner
        for start in range(0, vector.size, _NUMBERS_AT_ONCE):
            part = vector[start : start + _NUMBERS_AT_ONCE]
            if rank >= paired:
                self._send(rank - paired, part)
                part[:] = self._receive(rank - paired)
                continue
            if rank + paired < count:
                part += self._receive(rank + paired)
            for bit in range(paired.bit_length() - 1):
                self._send(rank ^ 1 << bit, part)
                part += self._receive(rank ^ 1 << bit)
            if rank + paired < count:
                self._send(rank + paired, part)
        self._await_sending()

    def close(self) -> None:
        for rank, comm in self._comms.items():
            self.worker.rpc.reuse(self._call.addresses[rank], comm)

    def _send(self, rank: int, numbers: Array) -> None:
        payload = {"name": self._call.name, "sender": self.rank, "numbers": numbers.tobytes()}
        self._await_sending()  # which keeps messages in order, and few of them in memory
        message = {"op": "snugfit_post", "reply": False, **payload}
        self._sending = self._start(self._write(rank, message))

    def _await_sending(self) -> None:
        if self._sending:
            self._mailbox.wait_for(self._sending.done)

    def _receive(self, rank: int) -> Array:
        messages = self._mailbox.messages[rank]
        self._mailbox.wait_for(messages.__len__)
        return np.frombuffer(messages.popleft())

    def _start(self, coroutine: Any) -> Future[Any]:
        mailbox = self._mailbox

        def tell(future: Future[Any]) -> None:
            with mailbox.changed:
                if error := AbortedError() if future.cancelled() else future.exception():
                    # A worker that is closing refuses to connect with a plain RuntimeError.
                    is_closing = self.worker.rpc.status.name != "running"
                    mailbox.fail(ConnectionError(error) if is_closing else error)
                mailbox.changed.notify_all()

        future = asyncio.run_coroutine_threadsafe(coroutine, self.worker.loop.asyncio_loop)
        future.add_done_callback(tell)
        return future

    async def _write(self, rank: int, message: dict[str, Any]) -> None:
        if rank not in self._comms:
            self._comms[rank] = await self._connect(rank)
        await self._comms[rank].write(message)

    async def _connect(self, rank: int) -> Any:
        try:
            return await self.worker.rpc.connect(self._call.addresses[rank])
        except OSError as error:  # Dask's timeout is a bare one
            raise ConnectionError(error) from None

    async def _ask(self, rank: int) -> bytes:
        self.worker.rpc.reuse(self._call.addresses[rank], await self._connect(rank))
        peer = self.worker.rpc(self._call.addresses[rank])
        return unwrap(await peer.snugfit_serve(call=pickle.dumps(self._call), rank=rank))


def listen(worker: Any) -> None:
    """Let this worker's peers reach it."""
    worker.handlers["snugfit_serve"] = lambda call, rank: serve(call, rank, worker)
    worker.handlers["snugfit_post"] = lambda **payload: _post(worker.address, **payload)


async def serve(call: bytes, rank: int, dask_worker: Any) -> tuple[bool, bytes]:
    """Whether it went well, and the pickled result or error. Dask would log a raised one."""
    asked: Collective = pickle.loads(call)
    del call
    if (place := (asked.name, dask_worker.address)) in _ended:
        return False, pickle.dumps(AbortedError())
    peers, done = Peers(dask_worker, asked, rank), Future[Any]()

    def work() -> None:
        try:
            done.set_result((True, cloudpickle.dumps(asked.work(peers, asked.request))))
        except Exception as error:
            done.set_result((False, _pickled(error)))

    _mailboxes[place].running = running = asyncio.wrap_future(done)
    threading.Thread(target=work, name="snugfit", daemon=True).start()
    try:
        return await asyncio.shield(running)
    finally:
        peers.close()
        _ended.append(place)
        _mailboxes.pop(place, None)


def unwrap(reply: tuple[bool, bytes]) -> bytes:
    if not reply[0]:
        raise pickle.loads(reply[1])
    return reply[1]


async def abort(name: str, dask_worker: Any) -> None:
    """Stop a call's work on this worker, and wait until it has ended."""
    _ended.append(place := (name, dask_worker.address))
    if mailbox := _mailboxes.pop(place, None):
        mailbox.fail(AbortedError())
        if mailbox.running:
            await mailbox.running


def abort_all(key: str) -> None:
    for (name, _), mailbox in list(_mailboxes.items()):
        if name.startswith(key):
            mailbox.fail(AbortedError())


def _post(address: str, name: str, sender: int, numbers: bytes) -> None:
    if (name, address) in _mailboxes or (name, address) not in _ended:
        mailbox = _mailboxes[name, address]
        with mailbox.changed:
            mailbox.messages[sender].append(numbers)
            mailbox.changed.notify_all()


def _pickled(error: Exception) -> bytes:
    with suppress(Exception):
        return cloudpickle.dumps(error)
    return pickle.dumps(RuntimeError(repr(error)))
