"""The base of our dispatch modes."""

from typing import Any

from torchnnx._base import internals_capture


class DispatchMode(internals_capture.DispatchMode):
    """Entering torch's own also sets flags that all threads share."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports Dynamo, which takes seconds

    def __enter__(self) -> None:
        internals_capture.push_dispatch_mode(self)

    def __exit__(self, *_: Any) -> None:
        internals_capture.pop_dispatch_mode(None)
