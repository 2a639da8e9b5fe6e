"""Reads torch profiler traces from files."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import InputError
from tuner.probe.profile.trace import Trace
from tuner.profiling.findings import Summary, of_traces
from tuner.records import StepProfile
from tuner.spec.document import decoder

MOST_MIB = 512  # of one trace, unpacked
_GZIP = b"\x1f\x8b"


def profile_of(paths: Sequence[Path]) -> StepProfile:
    """The profile of one job from its ranks' traces. A folder stands for the traces in it."""
    files = [each for path in paths for each in _files_in(path)]
    return of_traces([_summary_of(each) for each in files])


def _files_in(path: Path) -> list[Path]:
    found = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path} holds no .json or .json.gz file. Name a trace.")
    return found


def _summary_of(path: Path) -> Summary:
    try:
        return Trace(_text_of(path)).summary()
    except (ValueError, TypeError, KeyError, AttributeError, EOFError, RecursionError) as error:
        is_ours = type(error) is ValueError and str(error).startswith("it ")
        why = error if is_ours else "it is cut short, or no trace that export_chrome_trace wrote"
        raise InputError(f"{path}: {why}.") from None
    except (gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path}: its gzip data is damaged. Copy it again.") from None


def _text_of(path: Path) -> str:
    most = MOST_MIB * 2**20
    with path.open("rb") as file:
        is_packed = file.peek(2).startswith(_GZIP)
    with (gzip.open if is_packed else open)(path, "rb") as file:
        data = b"" if path.stat().st_size > most else file.read(most + 1)
    if max(path.stat().st_size, len(data)) > most:
        raise ValueError(f"it is over {MOST_MIB} MiB unpacked. Trace fewer steps, without stacks")
    return decoder("replace")(data, True)
