"""What the gate must know of a model API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from killcord._gate.reading import Reading
from killcord._gate.values import Json

Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Api:
    path: str
    """A pattern for the end of the URL's path."""
    needs: Sequence[str]
    """A request has one of these fields. Other services have paths such as /messages too."""
    provider: str
    operation: str
    read: Callable[[Reading, Json], None]
    """Takes in a whole reply, or one event of a stream."""
    caps: Sequence[Path] = ()
    """Where the output cap goes, in each spelling. Empty if the API takes none."""
    least_cap: Callable[[Json], int] = lambda body: 16
    choices: Sequence[Path] = ()
    makes_output: bool = True
    usage_on_request: bool = False
    """A stream reports usage only with `stream_options.include_usage`."""
    tool_overhead: int = 30
    """The tokens of the instructions that the provider adds when a request has tools."""
