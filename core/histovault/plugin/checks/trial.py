"""What the trials of all kinds share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from histovault.errors import InputError
from histovault.plugin.spec import Spec, merge_settings

if TYPE_CHECKING:
    from distributed import Client

SpecType = TypeVar("SpecType", bound=Spec)
Method = TypeVar("Method", bound=Callable[..., None])


class CheckFailed(AssertionError):
    """A plugin breaks the contract. The message says what to change."""


@dataclass(frozen=True)
class CheckOptions:
    """What a plugin needs to run at all.

    Attributes:
        settings: Values for the plugin's settings, in place of the defaults.
        weights: An encoder's local weights.
        trust_remote_code: Consent to run a publisher's code.
        scheduler: The cluster for the check on a worker. Default: one worker on this machine.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    trust_remote_code: bool = False
    scheduler: str | Client | None = None


def check(name: str, advice: str) -> Callable[[Method], Method]:
    """Mark a trial's method as a check. The advice goes with any error that the plugin raises in it."""

    def mark(method: Method) -> Method:
        vars(method).update(check_name=name, advice=advice)
        return method

    return mark


def require(condition: object, message: str) -> None:
    """Fail the check, unless the condition holds."""
    if not condition:
        raise CheckFailed(message)


def alike(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: float = 1e-3) -> bool:
    """Whether two sets of named arrays are equal but for rounding, relative to each array's largest value."""
    import numpy as np

    def close(one: np.ndarray, other: np.ndarray) -> bool:
        if one.shape != other.shape or one.dtype.kind != "f":
            return np.array_equal(one, other)
        largest = np.abs(one[np.isfinite(one)]).max(initial=0)
        return np.allclose(one, other, rtol=0, atol=tolerance * largest + 1e-6, equal_nan=True)

    return first.keys() == second.keys() and all(
        close(np.asarray(first[name]), np.asarray(second[name])) for name in first
    )


class Trial(Generic[SpecType]):
    """The checks of one plugin. A subclass's run first, in the order written, and the first is essential."""

    def __init__(self, spec: SpecType, options: CheckOptions) -> None:
        self.spec, self.options = spec, options
        self.settings = merge_settings(spec.name, spec.settings, options.settings)

    def answer(self) -> dict[str, Any]:
        """The plugin's output on a fixed input, as named arrays."""
        raise NotImplementedError

    def require_consent(self) -> None:
        """Stop before a publisher's code would run unasked."""
        if getattr(self.spec, "remote_code", False) and not self.options.trust_remote_code:
            raise InputError(
                f"'{self.spec.name}' runs its publisher's code. Allow it with --trust-remote-code."
            )

    @check("settings", "Give every setting a number, a bool or a text as its default.")
    def settings_can_be_stored(self) -> None:
        json.dumps(dict(self.spec.settings), allow_nan=False)

    @check(
        "use on a Dask worker",
        "Keep open files, locks and loaded models out of the spec and of the globals that its functions "
        "use, and install the plugin on the workers too.",
    )
    def works_on_a_worker(self) -> None:
        import cloudpickle

        from histovault.cluster import connect

        options = CheckOptions(self.options.settings, self.options.weights, self.options.trust_remote_code)
        parcel = cloudpickle.dumps(type(self)(self.spec, options))
        with connect(self.options.scheduler, [{}]) as client:
            there = client.submit(_answer, parcel, pure=False).result()
        require(
            alike(self.answer(), there),
            "A worker gets another result. Depend on nothing that was set in this process alone.",
        )


def _answer(parcel: bytes) -> dict[str, Any]:
    import cloudpickle

    # Opened inside the task, where a failure is the plugin's and leaves the scheduler alone.
    return cloudpickle.loads(parcel).answer()
