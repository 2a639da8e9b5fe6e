"""The command line. The only code that prints or exits."""

import time

STARTED = time.monotonic()  # a budget counts imports and reading the spec too
