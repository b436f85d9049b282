"""Shares a limited amount, such as memory, among requests, and always leaves small ones room."""

from dataclasses import dataclass

from sensorserve.errors import BusyError

REQUEST_BYTES = 16 * 1024  # About what a request holds beside its body.

_SMALL, _ROOM_FOR_SMALL = 64, 4  # The limit is divided by these.


class Budget:
    """What is held against one limit. Only the event loop's thread may use it."""

    __slots__ = "held", "in_large", "limit", "read_ahead", "refusal", "small"

    def __init__(self, limit: int, refusal: str) -> None:
        self.limit, self.refusal = limit, f"{refusal} Try again shortly."
        self.small = limit // _SMALL  # A reservation of up to this much is small.
        self.held = self.in_large = 0
        self.read_ahead = 0  # Pipelined bytes. They count, but never keep out a lone request.

    @property
    def is_full(self) -> bool:
        """Whether more than the limit is held."""
        return self.held + self.read_ahead > self.limit

    def has_room_for(self, held: int) -> bool:
        """Returns whether a reservation, which is counted already, may stay though it is full.

        Small ones may always share a quarter of the limit, and a large one fits if it is alone.
        """
        if held > self.small:
            return self.in_large == held
        return self.held - self.in_large <= self.limit // _ROOM_FOR_SMALL


@dataclass(slots=True)
class Reservation:
    """One request's or connection's share of a budget."""

    budget: Budget
    held: int = 0

    def add(self, size: int) -> None:
        """Reserves more, and raises BusyError if there is no room. It is held even then."""
        budget = self.budget
        if (held := self.held + size) > budget.small:
            self.set(held)
        else:  # The same, without the cost of a call.
            self.held = held
            budget.held += size
        if budget.held + budget.read_ahead > budget.limit and not budget.has_room_for(held):
            raise BusyError(budget.refusal)

    def add_body(self, chunk: bytes) -> None:
        """Reserves a chunk of the body and, with the first chunk, the request's own overhead."""
        self.add(len(chunk) if self.held else len(chunk) + REQUEST_BYTES)

    def set(self, size: int) -> None:
        """Records what is held now, without a check. 0 gives everything back."""
        budget, before, self.held = self.budget, self.held, size
        budget.held += size - before
        if before > budget.small:
            budget.in_large -= before
        if size > budget.small:
            budget.in_large += size
