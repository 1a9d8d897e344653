"""Finds the installed plugins. One that is broken is reported by name and stops nothing else."""

import logging
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, cast

import pluggy

from histovault.errors import InputError, unknown_name
from histovault.plugin import hooks
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.analysis import AnalysisSpec
from histovault.plugin.encoder import EncoderFamily, EncoderSpec
from histovault.plugin.spec import Spec
from histovault.plugin.tissue import TissueFinderSpec

log = logging.getLogger(__name__)

KINDS: dict[str, tuple[str, tuple[type[Spec], ...]]] = {
    "encoder": ("register_encoders", (EncoderSpec, EncoderFamily)),
    "aggregator": ("register_aggregators", (AggregatorSpec,)),
    "analysis": ("register_analyses", (AnalysisSpec,)),
    "tissue finder": ("register_tissue_finders", (TissueFinderSpec,)),
}
NAME = re.compile(r"\w[\w.+-]*")


def kind_of(spec: object) -> str:
    """Which of the four kinds a spec is."""
    for kind, (_, types) in KINDS.items():
        if isinstance(spec, types):
            return kind
    raise InputError(f"A {type(spec).__name__} is no plugin. Give a spec, such as an AggregatorSpec.")


@dataclass(frozen=True)
class Origin:
    """The package that a plugin came from."""

    package: str
    version: str = ""
    licence: str = ""


UNPACKAGED = Origin("(not packaged)")


@dataclass(frozen=True)
class Entry:
    """One usable encoder, aggregator, analysis or tissue finder."""

    kind: str
    spec: Spec
    origin: Origin


@dataclass(frozen=True)
class Problem:
    """Why a plugin, or a part of it, is left out."""

    plugin: str
    origin: Origin
    reason: str


class Catalogue:
    """The installed plugins, and any that were passed in as specs, modules or objects with hooks."""

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}
        self.problems: list[Problem] = []
        points = [(_origin(point), point) for point in metadata.entry_points(group=hooks.GROUP)]
        # Built-ins go first, so that nobody takes their names.
        points.sort(key=lambda pair: (pair[0].package != "histovault", pair[0].package, pair[1].name))
        for origin, point in points:
            self._load(point.name, origin, point.load)
        for plugin in plugins:
            if isinstance(plugin, Spec):
                self._add(plugin.name, UNPACKAGED, plugin)
            else:
                name = getattr(plugin, "__name__", type(plugin).__name__)
                self._load(name, UNPACKAGED, lambda: plugin)  # noqa: B023 (called at once)

    def entry(self, kind: str, name: str) -> Entry:
        """Look up a name, in any letter case."""
        if entry := self.entries.get((kind, name.casefold())):
            return entry
        error = unknown_name(kind, name, [key[1] for key in self.entries if key[0] == kind])
        broken = "".join(f" The plugin '{item.plugin}' did not load: {item.reason}" for item in self.problems)
        raise InputError(f"{error}{broken}")

    def origin(self, kind: str, name: str) -> Origin:
        """The package behind a name; an encoder family stands for its members."""
        entry = self.entries.get((kind, name.partition(":")[0].casefold()))
        return entry.origin if entry else UNPACKAGED

    def encoder(self, name: str | EncoderSpec) -> EncoderSpec:
        """The encoder `NAME` or `FAMILY:MEMBER`."""
        if isinstance(name, EncoderSpec):
            return name
        family, _, member = name.partition(":")
        spec = self.entry("encoder", family).spec
        if not isinstance(spec, EncoderFamily):
            return cast(EncoderSpec, self.entry("encoder", name).spec)
        if not member:
            raise InputError(f"'{family}' is a family of encoders. Name one as {family}:NAME.")
        return replace(spec.member(member), name=f"{spec.name}:{member}")

    def aggregator(self, name: str | AggregatorSpec) -> AggregatorSpec:
        """The aggregator of that name."""
        return cast(AggregatorSpec, self.entry("aggregator", name).spec) if isinstance(name, str) else name

    def tissue_finder(self, name: str | TissueFinderSpec) -> TissueFinderSpec:
        """The tissue finder of that name."""
        return (
            cast(TissueFinderSpec, self.entry("tissue finder", name).spec) if isinstance(name, str) else name
        )

    def analyses(self) -> list[AnalysisSpec]:
        """Every analysis, the built-in ones first."""
        return [entry.spec for entry in self.entries.values() if isinstance(entry.spec, AnalysisSpec)]

    def _load(self, plugin: str, origin: Origin, load: Callable[[], object]) -> None:
        try:
            # What a plugin prints must not end up inside a command's JSON.
            with redirect_stdout(sys.stderr):
                specs = specs_of(load())
        except (Exception, SystemExit) as error:
            self._report(plugin, origin, why_unloaded(error))
            return
        for spec in specs:
            self._add(plugin, origin, spec)

    def _add(self, plugin: str, origin: Origin, spec: Spec) -> None:
        kind = kind_of(spec)
        if not isinstance(spec.name, str) or not NAME.fullmatch(spec.name):
            reason = f"{spec.name!r} cannot be typed as a name. Use letters, digits and . _ + - only."
            self._report(plugin, origin, reason)
            return
        taken = self.entries.setdefault((kind, spec.name.casefold()), Entry(kind, spec, origin))
        if taken.spec is not spec:
            reason = f"the {kind} name '{spec.name}' belongs to {taken.origin.package}. Choose another name."
            self._report(plugin, origin, reason)

    def _report(self, plugin: str, origin: Origin, reason: str) -> None:
        self.problems.append(Problem(plugin, origin, reason))
        log.warning("Plugin '%s' of %s is left out: %s", plugin, origin.package, reason)


def _origin(point: metadata.EntryPoint) -> Origin:
    if point.dist is None:
        return UNPACKAGED
    facts: Any = point.dist.metadata
    licence = facts.get("License-Expression") or facts.get("License") or ""
    return Origin(facts["Name"], facts["Version"], licence.partition("\n")[0])


def why_unloaded(error: BaseException) -> str:
    """The cause and the remedy, for an error that a plugin raised while it was loaded."""
    if isinstance(error, InputError):
        return str(error)
    reason = f"{type(error).__name__}: {str(error).rstrip('.')}."
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "histovault":
        return f"{reason} It may need a newer histovault."
    return f"{reason} Repair or uninstall it."


def specs_of(plugin: object) -> list[Spec]:
    """What a module or an object with hooks offers."""
    needed = getattr(plugin, "NEEDS_CONTRACT", 1)
    if needed > hooks.CONTRACT_VERSION:
        raise InputError(
            f"it needs plugin contract {needed}, and this is {hooks.CONTRACT_VERSION}. Upgrade histovault."
        )
    # A manager for each plugin, because one that raises would abort the hook call for all.
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    known = [hook for hook, _ in KINDS.values()]
    used = [caller.name for caller in manager.get_hookcallers(plugin) or []]
    for hook in used:
        if hook not in known:
            raise unknown_name("hook", hook, known)
    for hook in known:
        if hook not in used and hasattr(plugin, hook):
            raise InputError(f"{hook} is not marked as a hook. Put @hookimpl above it.")
    if not used:
        raise InputError(f"it implements no hook. Put @hookimpl on one of: {', '.join(known)}.")
    specs = []
    for hook, types in KINDS.values():
        if hook not in used:
            continue
        # pluggy leaves out a result of None, which here is a forgotten `return`.
        for offered in getattr(manager.hook, hook)() or [None]:
            for spec in offered if isinstance(offered, Iterable) else [offered]:
                if not isinstance(spec, types):
                    raise InputError(
                        f"{hook} gave a {type(spec).__name__}. Return a list of {types[0].__name__}."
                    )
                specs.append(spec)
    return specs
