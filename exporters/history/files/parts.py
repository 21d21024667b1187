"""What a history file's name says, and which files count.

A file holds a range of one stream's batches, for one table and one day of arrival. Compaction adds a file with a wider
range and deletes nothing until later, so any listing, at any moment, shows which files to read.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

NAME = r"([a-z_]+)/(\d{4}-\d\d-\d\d)/([0-9a-f]+)-(\d+)-(\d+)-(\d+)\.(parquet|expired)$"
_NAME = re.compile(NAME)


class Part(NamedTuple):
    table: str
    day: str
    stream: str
    first: int
    last: int
    generation: int = 0
    """One more than the highest generation among the files that were merged into it."""
    kind: str = "parquet"
    """An `expired` file is empty, and hides the files in its range."""

    @property
    def path(self) -> str:
        return f"{self.table}/{self.day}/{self.stream}-{self.first}-{self.last}-{self.generation}.{self.kind}"

    def covers(self, other: "Part") -> bool:
        return self.first <= other.first and other.last <= self.last and _precedence(self) < _precedence(other)


@lru_cache(maxsize=8192)
def parse(path: str) -> Part | None:
    if not (found := _NAME.fullmatch(path)):
        return None
    table, day, stream, first, last, generation, kind = found.groups()
    return Part(table, day, stream, int(first), int(last), int(generation), kind)


def spanning(parts: list[Part], kind: str = "parquet") -> Part:
    """The file that takes the place of these consecutive ones."""
    return parts[0]._replace(last=parts[-1].last, generation=max(part.generation for part in parts) + 1, kind=kind)


def series(paths: Iterable[str]) -> list[list[Part]]:
    """The files of each table, day and stream, in order of precedence."""
    found: dict[tuple[str, str, str], list[Part]] = defaultdict(list)
    for part in filter(None, map(parse, paths)):
        found[part[:3]].append(part)
    return [sorted(found[key], key=_precedence) for key in sorted(found)]


def live(parts: list[Part]) -> list[Part]:
    """Of one series, the files that count: each batch is in exactly one of them.

    Two sidecars that both believe they lead may write overlapping ranges. The earlier range stands, and the rest of
    the later one is read from the files that it was made from.
    """
    chosen: list[Part] = []
    for part in parts:
        if not chosen or part.first > chosen[-1].last:
            chosen.append(part)
    return chosen


def readable(paths: Iterable[str]) -> list[Part]:
    return [part for parts in series(paths) for part in live(parts) if part.kind == "parquet"]


def _precedence(part: Part) -> tuple[int, int, int, str]:
    return part.first, -part.last, -part.generation, part.kind
