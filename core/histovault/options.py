"""Checks the options that users pass from Python against their annotated types."""

import builtins
import inspect
import os
import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cache, wraps
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from histovault.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MISFIT = object()
_IN_WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Mapping: "a dictionary",
    Sequence: "a list",
    Iterable: "a list",
}


class _Unimported:
    """Stands for a type that is imported only for type checkers. Anything but a number may be one."""


def check_fields(options: Any) -> None:
    """Check a dataclass of options, from its `__post_init__`. `None` stands for a field's default."""
    for field in fields(options):
        value = getattr(options, field.name)
        if value is None and field.default is not MISSING:
            value = field.default
        object.__setattr__(options, field.name, _checked(field.name, value, field.type, options.__module__))


def check_arguments(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function check its arguments, as `check_fields` does."""

    @wraps(verb)
    def checking(*positional: Arguments.args, **named: Arguments.kwargs) -> Result:
        call = inspect.signature(verb).bind(*positional, **named)
        for name, value in call.arguments.items():
            parameter = call.signature.parameters[name]
            if value is None and parameter.default is not parameter.empty:
                call.arguments[name] = parameter.default
            elif parameter.annotation is not parameter.empty:
                call.arguments[name] = _checked(name, value, parameter.annotation, verb.__module__)
        return verb(*call.args, **call.kwargs)

    return checking


def _checked(name: str, value: Any, annotation: Any, module: str) -> Any:
    hint = _resolved(annotation, module)
    if (fitted := _fitted(value, hint)) is _MISFIT:
        kinds = [get_origin(choice) or choice for choice in _choices(hint)]
        wanted = dict.fromkeys(
            _IN_WORDS.get(kind) or (f"one of {get_args(choice)}" if kind is Literal else f"a {kind.__name__}")
            for kind, choice in zip(kinds, _choices(hint), strict=True)
            if kind not in (NoneType, _Unimported)
        )
        raise InputError(
            f"The option '{name}' cannot be {value!r:.60}. Give {' or '.join(wanted) or 'a path or a table'}."
        )
    return fitted


@cache
def _resolved(annotation: Any, module: str) -> Any:
    names = ChainMap(vars(sys.modules[module]), vars(builtins), defaultdict(lambda: _Unimported))
    return get_type_hints(SimpleNamespace(__annotations__={"option": annotation}), {}, names)["option"]


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _fitted(value: Any, hint: Any) -> Any:
    """The value as one of the hint's types, if it is one or plainly means one: 4.0 for 4, or 1 for "1"."""
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar
        value = value.item()
    choices = _choices(hint)
    if any(_is_a(value, choice) for choice in choices):
        return value
    if bool in choices and type(value) is int and value in (0, 1):
        return bool(value)
    if int in choices and isinstance(value, float) and value.is_integer():
        return int(value)
    if str in choices and isinstance(value, int | float):
        return str(value)
    for choice in choices:
        if get_origin(choice) in (Sequence, Iterable) and not isinstance(value, Mapping):
            item_hint = get_args(choice)[0]
            if isinstance(value, str | bytes) or not isinstance(value, Iterable):
                return _fitted(value, item_hint)
            items = [_fitted(item, item_hint) for item in value]
            if all(item is not _MISFIT for item in items):
                return tuple(items) if isinstance(value, tuple) else items
    return _MISFIT


def _is_a(value: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is Literal:
        return isinstance(value, str) and value in get_args(hint)
    if kind is _Unimported:
        return not isinstance(value, int | float)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    return kind is Any or (kind not in (Sequence, Iterable) and isinstance(value, kind))
