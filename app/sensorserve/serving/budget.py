"""Counts the bytes that a worker's requests and connections hold, against MAX_QUEUED_BYTES."""

from dataclasses import dataclass

from sensorserve.errors import BusyError

REQUEST_BYTES = 16 * 1024  # About what a request holds beside its body.


@dataclass(slots=True)
class MemoryBudget:
    """The limit, and what all holders have taken. Only the event loop's thread may use it."""

    limit: int
    held: int = 0
    read_ahead: int = 0  # Pipelined bytes. They count, but a request beside them is still alone.


@dataclass(slots=True)
class Reservation:
    """One holder's share of the budget."""

    budget: MemoryBudget
    held: int = 0

    def add(self, size: int) -> None:
        """Takes more, and raises BusyError if that passes the limit. A lone holder always fits."""
        budget = self.budget
        budget.held += size
        self.held += size
        if budget.held + budget.read_ahead > budget.limit and budget.held > self.held:
            limit = budget.limit
            raise BusyError(f"Requests hold the limit of {limit:,} bytes. Try again shortly.")

    def add_body(self, chunk: bytes) -> None:
        """Takes room for part of a body and, with the first, for the request itself."""
        self.add(len(chunk) if self.held else len(chunk) + REQUEST_BYTES)

    def set(self, size: int) -> None:
        """Records what is held now, without a check. 0 gives everything back."""
        self.budget.held += size - self.held
        self.held = size
