"""What a server accepts, and how it says no."""

from dataclasses import dataclass, fields

from runner.errors import RunnerError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a server refuses.

    Attributes:
        max_body: The bytes of a request.
        max_length: The characters of a text, or the length of an array's first axis.
        max_queue: The examples that wait or are being computed, those of all requests together.
    """

    max_body: int = 8 << 20
    max_length: int = 2000
    max_queue: int = 2048

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) < 1:
                raise RunnerError(f"{field.name} must be at least 1")


class Refusal(Exception):
    """A request's fault. `field` is a series, an example of it such as "text[2]", or "body"."""

    def __init__(self, field: str, message: str, status: int = 400) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.status = field, status


def require_short(field: str, length: int, limit: int) -> None:
    if length > limit:
        raise Refusal(field, f"its length is {length:,}, and the limit is {limit:,}", 413)
