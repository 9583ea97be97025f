"""Tasks on a Dask cluster, under each worker's limit, with their bytes counted."""

import pickle
import threading
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import dask
import distributed

from snugfit.data.distributed import peers, worker
from snugfit.errors import InputError
from snugfit.runtime.job import Job
from snugfit.runtime.progress import WARNING

_RESTART_SECONDS = 5  # that a nanny gets to replace a lost worker
_POLL_SECONDS = 1  # a call to a worker that is gone would wait for Dask's far longer timeout


class Submission(NamedTuple):
    """The arguments of one task. Dask runs it elsewhere if its worker is gone or busy."""

    address: str | None  # None: wherever its inputs are
    given: tuple[Any, ...] = ()
    inputs: tuple[Any, ...] = ()  # Dask computes these


class TaskResult(NamedTuple):
    """What a task returned, and the address of the worker that ran it."""

    address: str
    result: Any


class Cluster:
    """One job's connection to a Dask cluster, which runs tasks and collective calls on it."""

    def __init__(self, client: Any, job: Job, stack: ExitStack) -> None:
        """`stack` ends what was begun on the cluster."""
        self._job = job
        self._client = stack.enter_context(_connect(client)) if isinstance(client, str) else client
        if not isinstance(self._client, distributed.Client) or self._client.status != "running":
            raise InputError(f"The client is {client!r}. Give an open Dask client, or an address.")
        self.key = f"{self._client.id} {uuid.uuid4().hex}"
        self.settings = worker.JobSettings(self.key, job.budget.limit.setting)
        self.bytes_sent = self.bytes_returned = 0
        self._noted: set[str] = set()
        self._size = len(self.addresses())
        stack.callback(self._release, self.key)
        self.least_limit = self._inspect_workers()

    def addresses(self) -> list[str]:
        while not (found := self._client.nthreads()):
            self.note("The cluster has no worker. Waiting for one.")
            self._client.wait_for_workers(1)
        return sorted(found)

    def await_replacements(self) -> None:
        with suppress(TimeoutError):
            self._client.wait_for_workers(self._size, _RESTART_SECONDS)
        self._size = len(self.addresses())

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            progress, warning = self._job.progress, text.removeprefix(WARNING)
            (progress.note if warning == text else progress.warn)(warning)

    def run(self, work: Callable[..., Any], submissions: list[Submission]) -> Generator[TaskResult]:
        """`work(*given, *inputs, job)` for each order. Results come over one at a time."""
        client, pickled = self._client, cloudpickle.dumps(work)
        self.bytes_sent += len(pickled) * len({task.address for task in submissions})
        # As a task's result it goes from worker to worker, and Dask makes it again if it is lost.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
            shared = client.submit(bytes, pickled, key=f"snugfit-question-{uuid.uuid4().hex}")
        del pickled
        futures = self._submit(shared, submissions)
        try:
            while futures:
                reply = self._await(futures[0])
                futures.pop(0).release()
                for text in reply.notes:
                    self.note(text)
                self.bytes_returned += len(reply.result)
                yield TaskResult(reply.address, pickle.loads(reply.result))
                del reply
                self._job.advance(1 - len(futures) / len(submissions))
        finally:
            for future in (*futures, shared):
                future.release()

    def call(self, work: Callable[[peers.Peers, bytes], Any], request: Any, on: list[str]) -> Any:
        """`work` on all these workers at once. Returns the first one's result.

        Raises `worker.LostError` if one of them is gone, once the others have stopped.
        """
        name, reply = f"{self.key} {uuid.uuid4().hex}", Future[Any]()
        call = pickle.dumps(peers.Collective(name, on, work, cloudpickle.dumps(request)))
        self.bytes_sent += len(call)

        def ask() -> None:
            try:
                reply.set_result(self._client.run(peers.serve, call, 0, workers=on[:1])[on[0]])
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=ask, name="snugfit", daemon=True).start()
        try:
            with self._job.timeline.phase("waiting"), self._job.budget.awaiting_others():
                while not wait([reply], _POLL_SECONDS).done:
                    if not self._client.nthreads().keys() >= set(on):
                        raise worker.LostError
            self.bytes_returned += len(result := peers.unwrap(reply.result()))
            return pickle.loads(result)
        except BaseException as error:  # after Ctrl-C too, the workers must stop
            with self._job.budget.awaiting_others():
                self._client.run(peers.abort, name, on_error="ignore")
            if isinstance(error, distributed.comm.CommClosedError | ConnectionError):
                raise worker.LostError from error
            raise

    def parts_by_worker(self) -> dict[str, list[object]]:
        return self._client.run(worker.parts_of, self.key, on_error="ignore")

    def reset(self) -> None:
        """Drop what passes have left on the workers, but for their parts."""
        self._client.run(worker.reset, self.key, on_error="ignore")

    def _submit(self, shared: Any, submissions: list[Submission]) -> list[Any]:
        def arguments(task: Submission) -> list[Any]:
            return [self.settings, shared, *map(cloudpickle.dumps, task.given), *task.inputs]

        def key() -> str:
            return f"snugfit-{uuid.uuid4().hex}"

        if any(task.inputs for task in submissions):  # in one graph, as they may share sources
            serve = dask.delayed(worker.serve)
            calls = [serve(*arguments(task), dask_key_name=key()) for task in submissions]
            return self._client.compute(calls)
        submit = partial(self._client.submit, worker.serve, allow_other_workers=True)
        return [submit(*arguments(task), key=key(), workers=task.address) for task in submissions]

    def _await(self, future: Any) -> worker.WorkerReply:
        try:
            with self._job.timeline.phase("waiting"), self._job.budget.awaiting_others():
                return future.result()
        except distributed.KilledWorker as error:
            raise InputError(f"One task keeps killing its workers: {error}") from None
        except distributed.client.FutureCancelledError as error:
            raise InputError(f"The cluster gave up the work: {error}") from None

    def _inspect_workers(self) -> int:
        try:
            found = self._client.run(worker.describe, self.settings, on_error="return")
        except ModuleNotFoundError as error:
            found = {"the cluster": error}
        limits, keys = [], set()
        for address, answer in found.items():
            if isinstance(answer, OSError):  # it has just been lost
                continue
            if isinstance(answer, Exception) or answer[0] != worker.VERSION:
                cause = repr(answer) if isinstance(answer, Exception) else f"it has {answer[0]}"
                raise InputError(
                    f"snugfit {worker.VERSION} does not run on {address}: {cause}. "
                    "Install it on the scheduler and on every worker."
                )
            limits.append(answer[1])
            keys.update(answer[2])
        if others := keys - {self.key}:  # a client that was killed has left its parts behind
            alive = self._client.run_on_scheduler(_clients)
            for key in others:
                if key.split()[0] not in alive:
                    self._release(key)
        return min(limits, default=0)

    def _release(self, key: str) -> None:
        if self._client.status == "running":
            with suppress(OSError, ModuleNotFoundError):
                self._client.run(worker.release, key, on_error="ignore")


def _clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no Dask scheduler at {address!r}: {error}. Check the address, "
            "which looks like tcp://host:8786."
        ) from None
