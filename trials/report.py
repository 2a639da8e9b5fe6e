"""What the trainer prints: `[trials] ` and one JSON object on each line."""

import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from trials.config import ConfigError


def emit(event: str, **fields: object) -> None:
    for name, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):
            fields[name] = None  # JSON has no infinity
    sys.stdout.write(f"[trials] {json.dumps({'event': event, **fields})}\n")
    sys.stdout.flush()


def run_to_exit(main: Callable[[], None]) -> None:
    """A failing rank leaves at once: an orderly exit can wait for peers that wait for it."""
    try:
        main()
    except ConfigError as error:
        _die(f"python -m trials: error: {error}\n", status=2)
    except Exception:
        _die(traceback.format_exc(), status=1)


def _die(message: str, status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.write(message)
    sys.stderr.flush()
    os._exit(status)
