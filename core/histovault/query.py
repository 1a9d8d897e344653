"""Chooses the rows of a table by an expression such as `grade >= 2 and site not in ('05', 'A2')`.

The expression is parsed, never executed. Text is compared without regard to letter case or spaces at its
ends, and as a number where the other side is one. As in SQL, a comparison with a missing value is neither
true nor false, so neither it nor its `not` chooses the row.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from histovault.cohort.columns import find_column, matching_columns
from histovault.errors import InputError, unknown_name

MOST_CHARACTERS = 100_000
MOST_NESTING = 50
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
KEYWORDS = {"and", "or", "not", "in", "is", "true", "false"}
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NAME = r"(?:`(?:[^`]|``)*`|\w+)"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<date>\d{{4}}-\d\d-\d\d)
      | (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
      | (?P<text>'(?:[^']|'')*'|"(?:[^"]|"")*")
      | (?P<field>{_NAME}(?:\.{_NAME})*)
      | (?P<sign>[=!<>]=|[=<>(),\[\]])
      | (?P<stray>\S))""",
    re.VERBOSE,
)

Extra = Callable[[str], pd.Series | None]
Choices = Mapping[str, Collection[str]]
Operand: TypeAlias = pd.Series | str | float


class Clause(NamedTuple):
    """One test in an expression: its text, its truth in each row, and the fields that it reads."""

    text: str
    truth: pd.Series
    fields: dict[str, pd.Series]


def select(
    table: pd.DataFrame, expression: str, extra: Extra | None = None, choices: Choices | None = None
) -> pd.Series:
    """Whether each row meets the expression.

    Args:
        table: Its columns are the fields. A cell may be a list, which equals each of its items.
        expression: Comparisons, `in`, `is missing`, `and`, `or`, `not` and brackets. Text stands in
            quotes, and a field with an odd name in backticks.
        extra: Gives the values of a field that is no column, or `None` if there is no such field.
        choices: All the values that a field can have, so that a misspelt one is refused.
    """
    return evaluate(table, expression, extra, choices, "--where")[0]


def evaluate(
    table: pd.DataFrame, expression: str, extra: Extra | None, choices: Choices | None, option: str
) -> tuple[pd.Series, list[Clause]]:
    """As `select`, and with each test by itself. Messages name the `option` that gave the expression."""
    try:
        if len(expression) > MOST_CHARACTERS:
            raise InputError(f"the expression is longer than {MOST_CHARACTERS:,} characters. Shorten it.")
        parser = _Parser(table, expression, extra, choices or {})
        return parser.whole().fillna(False).astype(bool).set_axis(table.index), parser.clauses
    except InputError as error:
        raise InputError(f"In {option}: {error}") from None


def field_values(table: pd.DataFrame, name: str, extra: Extra | None = None) -> pd.Series:
    """The column that a name means, as for every other option, or else the extra field."""
    if matching_columns(table.columns, name):
        return table[find_column(table, name)]
    values = extra(name) if extra else None
    if values is None:
        raise unknown_name("field", name, map(str, table.columns))
    return values


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    start: int


def _tokens(expression: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(expression.rstrip()):
        kind = str(match.lastgroup)
        text = match[kind]
        keyword = kind == "sign" or (kind == "field" and text.lower() in KEYWORDS)
        yield _Token(text.lower() if keyword else kind, text, match.start(kind))
    yield _Token("end", "", len(expression))


class _Parser:
    """Recursive descent. Each rule gives its value for all rows at once."""

    def __init__(self, table: pd.DataFrame, expression: str, extra: Extra | None, choices: Choices) -> None:
        self.choices = choices
        self.table, self.expression, self.extra = table, expression, extra
        self.tokens = list(_tokens(expression))[::-1]
        self.depth = 0
        self.clauses: list[Clause] = []
        self.fields: dict[str, pd.Series] = {}

    def whole(self) -> pd.Series:
        result = self.either()
        self.expect("end", "'and', 'or' or the end")
        return result

    def either(self) -> pd.Series:
        result = self.both()
        while self.take("or"):
            result = result | self.both()
        return result

    def both(self) -> pd.Series:
        result = self.negation()
        while self.take("and"):
            result = result & self.negation()
        return result

    def negation(self) -> pd.Series:
        negated, start = False, self.tokens[-1].start
        while self.take("not"):
            negated = not negated
        if self.take("("):
            return ~self.brackets() if negated else self.brackets()
        self.fields = {}
        result = ~self.condition() if negated else self.condition()
        self.clauses.append(
            Clause(self.expression[start : self.tokens[-1].start].strip(), result, self.fields)
        )
        return result

    def brackets(self) -> pd.Series:
        self.depth += 1
        if self.depth > MOST_NESTING:
            raise InputError(f"the expression nests more than {MOST_NESTING} brackets. Simplify it.")
        result = self.either()
        self.expect(")", "')'")
        self.depth -= 1
        return result

    def condition(self) -> pd.Series:
        left = self.operand()
        if self.take("is"):
            negated = bool(self.take("not"))
            if self.tokens[-1].text.lower() != "missing" or not isinstance(left, pd.Series):
                raise self.confusion("'FIELD is missing' or 'FIELD is not missing'")
            self.tokens.pop()
            return _items(left).notna().groupby(level=0).any().astype("boolean") == negated
        if self.take("not"):
            self.expect("in", "'in'")
            return ~self.membership(left)
        if self.take("in"):
            return self.membership(left)
        links = []
        while sign := self.take(*COMPARISONS):  # a chain, as in 40 <= age < 60
            right = self.operand(after_sign=True)
            links.append(self.compare(left, sign.kind, right))
            left = right
        return reduce(operator.and_, links) if links else self.truth(left)

    def membership(self, left: Operand) -> pd.Series:
        opening = self.take("(", "[")
        if not opening:
            right = self.operand()
            if not (isinstance(right, pd.Series) and (right.empty or _holds_lists(right))):
                raise InputError("'in' takes a list in brackets, as in: site in ('A1', 'B2').")
            return self.compare(left, "==", right)
        closing = ")" if opening.kind == "(" else "]"
        choices = [self.operand(after_sign=True)]
        while self.take(",") and self.tokens[-1].kind != closing:
            choices.append(self.operand(after_sign=True))
        self.expect(closing, f"',' or '{closing}'")
        self.check_spelling(left, choices)
        texts = [_fold(choice) for choice in choices if isinstance(choice, str)]
        if isinstance(left, pd.Series) and len(texts) == len(choices) and not _is_numeric(left):
            cells = _texts(_items(left))  # in one pass, for a list of thousands of ids
            return _by_row(cells.isin(texts).astype("boolean").mask(cells.isna()), left)
        return reduce(operator.or_, (self.compare(left, "==", choice) for choice in choices))

    def compare(self, left: Operand, sign: str, right: Operand) -> pd.Series:
        if sign == "!=":
            return ~self.compare(left, "==", right)
        fields = [side for side in (left, right) if isinstance(side, pd.Series)]
        if not fields or sum(map(_holds_lists, fields)) + len(fields) > 2:
            raise InputError(f"'{sign}' needs a field on one side and a value on the other.")
        self.check_spelling(fields[0], [left, right])
        ordering = sign not in ("=", "==")
        sides = [_items(side) if isinstance(side, pd.Series) else side for side in (left, right)]
        if any(map(_is_numeric, sides)) or (ordering and all(map(_reads_as_numbers, sides))):
            values = [_numbers(side, strict=ordering) for side in sides]
        else:
            values = [_texts(side) if isinstance(side, pd.Series) else _fold(side) for side in sides]
        return _by_row(COMPARISONS[sign](*values).astype("boolean"), fields[0])

    def check_spelling(self, field: Operand, values: list[Operand]) -> None:
        name = _fold(field.name).partition(".")[0] if isinstance(field, pd.Series) else ""
        for value in values:
            if name in self.choices and isinstance(value, str) and _fold(value) not in self.choices[name]:
                raise unknown_name(name, value, self.choices[name])

    def truth(self, value: Operand) -> pd.Series:
        if not isinstance(value, pd.Series):
            raise self.confusion("a comparison such as '=='")
        if _holds_lists(value):
            return value.map(bool).astype("boolean")
        numbers = _numbers(value, strict=False)
        if not numbers.dropna().isin([0, 1]).all():
            raise self.confusion(f"a comparison such as '==' ('{value.name}' is not just true or false)")
        return numbers == 1

    def operand(self, after_sign: bool = False) -> Operand:
        token = self.take("field", "text", "date", "number", "true", "false")
        if token is None:
            raise self.confusion("a field, a number or text in quotes")
        if token.kind == "field":
            name = ".".join(
                _unquote(part) if part[0] == "`" else part for part in re.findall(_NAME, token.text)
            )
            try:
                self.fields[name] = (
                    field_values(self.table, name, self.extra).reset_index(drop=True).rename(name)
                )
                return self.fields[name]
            except InputError as error:
                hint = f"Text goes in quotes: '{name}'." if after_sign else "An odd name goes in `backticks`."
                raise InputError(f"{error} {hint}") from None
        if token.kind in ("text", "date"):
            return _unquote(token.text) if token.kind == "text" else token.text
        return float(TRUTH.get(token.kind, token.text))

    def take(self, *kinds: str) -> _Token | None:
        return self.tokens.pop() if self.tokens[-1].kind in kinds else None

    def expect(self, kind: str, words: str) -> None:
        if not self.take(kind):
            raise self.confusion(words)

    def confusion(self, expected: str) -> InputError:
        rest = self.expression[self.tokens[-1].start :]
        place = f"at {rest[:40]!r}" if rest else "at its end"
        return InputError(
            f"the expression cannot be read {place}: expected {expected}. "
            "Put text in quotes and an odd field name in backticks, as in: `ER+` == 'yes' and age > 50."
        )


def _unquote(quoted: str) -> str:
    return quoted[1:-1].replace(quoted[0] * 2, quoted[0])


def _fold(value: object) -> str:
    return str(value).strip().casefold()


def _holds_lists(values: pd.Series) -> bool:
    return values.dtype == object and len(values) > 0 and isinstance(values.iloc[0], list)


def _items(values: pd.Series) -> pd.Series:
    """One entry for each item of a list. Blank text is missing."""
    values = values.explode() if _holds_lists(values) else values
    return values if _is_numeric(values) else values.mask(_texts(values).fillna("") == "")


def _by_row(matches: pd.Series, field: pd.Series) -> pd.Series:
    return matches.fillna(False).groupby(level=0).any() if _holds_lists(field) else matches


def _is_numeric(side: Operand) -> bool:
    return pd.api.types.is_numeric_dtype(side) if isinstance(side, pd.Series) else isinstance(side, float)


def _reads_as_numbers(side: Operand) -> bool:
    cells = side.dropna() if isinstance(side, pd.Series) else pd.Series([side])
    return bool(pd.to_numeric(cells.astype(object), errors="coerce").notna().all())


def _texts(values: pd.Series) -> pd.Series:
    return values.astype("string").str.strip().str.casefold()


def _numbers(side: Operand, strict: bool) -> Any:
    """Numbers. Other text cannot be ordered among them, and equals none of them."""
    if isinstance(side, float):
        return side
    if isinstance(side, str):
        if not _reads_as_numbers(side):
            raise InputError(f"'{side}' is compared with numbers. Give a number.")
        return float(side)
    if _is_numeric(side):
        return side.astype("Float64").mask(side.isna())
    texts = _texts(_items(side))
    numbers = pd.to_numeric(texts.astype(object).replace(TRUTH), errors="coerce").astype(float)
    words = numbers.isna() & texts.notna()
    if words.any() and (strict or words.sum() == texts.notna().sum()):
        raise InputError(
            f"'{side.name}' is used as a number, but holds '{side[words].iloc[0]}'. "
            f"Compare it with text, as in: `{side.name}` in ('{side[words].iloc[0]}', ...)."
        )
    return numbers.mask(words, float("inf")).astype("Float64")
