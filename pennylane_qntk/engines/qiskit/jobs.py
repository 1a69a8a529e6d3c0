"""Submits Runtime jobs and collects their counts, with every step on record."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qiskit_ibm_runtime.exceptions import RuntimeJobNotFound

from pennylane_qntk.engines.qiskit.record import JobRecord

# For each circuit of a job, how often each bit string was read. The first character is the first bit.
Tallies = list[dict[str, int]]

_FAILED = ("ERROR", "CANCELLED")

# A local job has no service to fetch it from, but it runs on in a thread after an interrupt.
_local_jobs: dict[str, Any] = {}


class Order(NamedTuple):
    """One job: its key in the record, how to submit it, and how to read its result."""

    key: str
    submit: Callable[[], Any]
    read: Callable[[Any], Tallies]


class Jobs:
    """Runs jobs and notes each step in `record`. `service` finds a job by its id, or is None if local."""

    def __init__(self, record: JobRecord, backend_name: str, service: Any) -> None:
        self._record, self._backend_name, self._service = record, backend_name, service

    def complete(self, orders: Sequence[Order]) -> Tallies:
        """Return the tallies of all orders, submitting only those that the record cannot answer."""
        entries = {order.key: self._record.read(order.key) or {} for order in orders}
        tallies = {key: entry.get("counts") for key, entry in entries.items()}
        missing = [order for order in orders if tallies[order.key] is None]
        # Remote jobs wait in the queue together. Local ones would compete for the same cores.
        for wave in [missing] if self._service is not None else [[order] for order in missing]:
            jobs = [self._start(order, entries[order.key].get("job_id")) for order in wave]
            failures = []
            for order, job in zip(wave, jobs, strict=True):
                try:
                    tallies[order.key] = self._collect(order, job)
                except Exception as error:
                    failures.append((job.job_id(), error))
            if failures:
                (job_id, cause), done = failures[0], sum(counts is not None for counts in tallies.values())
                raise RuntimeError(
                    f"Job {job_id} on {self._backend_name} gave no result: {cause}\n{done} of the "
                    f"{len(orders)} jobs of this batch, and all earlier batches, are recorded in "
                    f"{self._record.folder}. Repeat the same call to resume."
                ) from cause
        return [row for order in orders for row in tallies[order.key] or ()]

    def _start(self, order: Order, job_id: str | None) -> Any:
        job = None if job_id is None else self._find(job_id)
        if job is None:
            self._note(order, None)  # shows that the folder is writable before anything is spent
            job = order.submit()
            if self._service is None:
                _local_jobs[job.job_id()] = job
            self._note(order, job.job_id())
        return job

    def _find(self, job_id: str) -> Any:
        """Return an earlier job, unless it can give no result. Other errors must not cause a resubmission."""
        if self._service is None:
            return _local_jobs.get(job_id)
        try:
            job = self._service.job(job_id)
        except RuntimeJobNotFound:
            message = f"The service no longer knows job {job_id}, so it is submitted again."
            warnings.warn(message, stacklevel=2)
            return None
        return None if job.status() in _FAILED else job

    def _collect(self, order: Order, job: Any) -> Tallies:
        try:
            result = job.result()
        except Exception:  # after an interrupt a local job runs on, and stays
            _local_jobs.pop(job.job_id(), None)
            raise
        _local_jobs.pop(job.job_id(), None)
        if result is None:  # as for a private job that was already read
            self._note(order, None)
            raise ValueError("the service no longer holds its counts.")
        tallies = order.read(result)
        self._note(order, job.job_id(), tallies)
        return tallies

    def _note(self, order: Order, job_id: str | None, counts: Tallies | None = None) -> None:
        self._record.write(order.key, {"backend": self._backend_name, "job_id": job_id, "counts": counts})
