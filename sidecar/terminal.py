"""Messages for a person at a terminal. Users' text in them cannot drive it."""

from __future__ import annotations

import logging
import re
import sys

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class PrintableFormatter(logging.Formatter):
    """For a log, which ends up on a terminal even if it is written to a file first."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class CommandError(Exception):
    """A mistake that the user can mend. It is printed as one message, with no traceback, and the exit status is 1."""


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)
