"""A bound on the memory that all requests and their answers hold together."""

from tensorbind.serving.failures import RequestError, Status


class Budget:
    """Bytes in use. Only the event loop's thread touches it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.used = 0
        self.unread: dict[str, int] = {}
        """The part of them that is answers, by the connection that is to read them."""

    def refusal(self) -> RequestError:
        return RequestError(
            f"The server holds max_pending_bytes, {self.most:,}, of requests and unread answers already. "
            "Try again.",
            Status.UNAVAILABLE,
        )


class Claim:
    """One request's part of a budget."""

    __slots__ = ("_budget", "_reader", "_size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0
        self._reader: str | None = None

    def add(self, size: int) -> None:
        budget = self._budget
        if budget.used + size > budget.most:
            raise budget.refusal()
        budget.used += size
        self._size += size

    def answer(self, size: int, *, reader: str = "", is_owed: bool = False) -> None:
        """Hold an answer in place of the request, until the client has it.

        One answer always fits. So does one that `is_owed`, because its request has changed a sequence.
        A `reader` that can have many answers waiting, as on a gRPC connection, gets half the budget.
        """
        self.release()
        budget = self._budget
        own = budget.unread.get(reader, 0)
        is_over = budget.used + size > budget.most or (reader and own and own + size > budget.most // 2)
        if is_over and budget.unread and not is_owed:
            raise budget.refusal()
        if size:
            budget.used += size
            budget.unread[reader] = own + size
            self._size, self._reader = size, reader

    def release(self) -> None:
        budget = self._budget
        budget.used -= self._size
        if self._reader is not None and (left := budget.unread.pop(self._reader) - self._size):
            budget.unread[self._reader] = left
        self._size, self._reader = 0, None
