"""Which of a script's values are plainly harmless. Any other may be a secret, and is not stored."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.command.outputs import FLAG, settings_in
from tuner.command.secrets import SHORTEST, is_secret, new_variable

_NUMBERS = re.compile(r"([-+]?(\d{1,7}+0*+(\.\d{1,12})?(e[-+]?\d+)?)([ ,x]+|$))+")
_USUAL = re.compile(r"(localhost[\s,]*)+(:\d+)?|(\d{1,3}\.){3}\d{1,3}(:\d+)?|bfloat16|disabled")
# A word, or a piece that is too short to be a key, as in `mlx5` or `A100`.
_PIECE = re.compile(
    r"([a-z]{,16}|[A-Z]{,12}|([A-Z][a-z]{2,12}){1,3})|[A-Za-z]{,8}\d{,4}[A-Za-z]?|\d{,6}|\d+[a-z]+"
    r"|20\d{6}"
)
_SETTING = re.compile(
    r"(TORCH|PYTORCH|TORCHINDUCTOR|TRITON|CUDA|CUDNN|CUBLAS|NCCL|RCCL|NVTE|NVSHMEM|FI|UCX|GLOO|OMP"
    r"|OMPI|MKL|KMP|XLA|HSA|HIP|DS|ACCELERATE|FSDP|TRANSFORMERS|CONDA|LC)_\w+|LANG|TZ|PYTHON\w+"
    r"|(?i:no_proxy|\w*flags|(\w+_)?(dir|path|file|home|root|name|project|entity|group|tags|mode|type"
    r"|level|model|dataset|config|backend|host|addr|region|version|size|seed))"
)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "MANPATH")
_URL = re.compile(r"""[A-Za-z][\w+.:-]{,30}://[^\s"']+""")
# A server alone, or a place in a store. A path on the web may be all that a webhook needs.
_ADDRESS = re.compile(r"\w+://([\w.-]+(?::\d+)?)/?|(?:s3|gs|hf|hdfs|file)://([\w./-]*)")
_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z]{2})[\w+=-]*[A-Za-z0-9]{20}[\w+=-]*")


def is_harmless(name: str, value: str, directory: str, *, is_an_argument: bool = False) -> bool:
    """True for a short value, numbers, a path, or plain words that are known to be a setting."""
    if is_secret(name, value):
        return False
    if len(value) < SHORTEST or _NUMBERS.fullmatch(value) or _USUAL.fullmatch(value):
        return True
    if "://" in value:
        address = _ADDRESS.fullmatch(value)
        return address is not None and _is_plain(address[1] or address[2] or "")
    if name in _SEARCH_PATHS:
        return True
    unknown = " ".join(_not_on_disk(part, directory) for part in value.split(os.pathsep))
    is_a_setting = _SETTING.fullmatch(name) is not None
    if is_a_setting and re.fullmatch(r"\d{,12}", value):
        return True
    is_a_path = value.startswith(("/", "./", "../", "~/")) or unknown != value.replace(":", " ")
    return _is_plain(unknown) and (is_a_setting or is_a_path or is_an_argument)


def doubtful(
    variables: Mapping[str, str], words: Sequence[str], others: Mapping[str, str], directory: str
) -> dict[str, str]:
    """The values that may be secrets, by a variable's name: the script's own, and its arguments.

    `others` are all the script's variables, exported or not, from which an argument may come.
    """
    found = {
        name: value
        for name, value in variables.items()
        if not is_harmless(name, value, directory, is_an_argument=any(value in w for w in words))
    }
    for flag, text in settings_in(words):
        is_a_flag = not flag and FLAG.match(text)
        if is_a_flag or is_harmless("", text, directory, is_an_argument=True):
            continue
        is_a_key = _KEY.fullmatch(text) and not re.search("revision|commit|hash", flag)
        for value in [text] if is_a_key else _URL.findall(text):
            if is_harmless("", value, directory) or any(value in each for each in found.values()):
                continue
            holders = (name for name, each in others.items() if each == value)
            found[next(holders, None) or new_variable(flag, found)] = value
    return found


def _not_on_disk(text: str, directory: str) -> str:
    """The text without its longest start that is a file or a folder."""
    parts = text.split("/")
    for length in range(len(parts), 0, -1):
        start = "/".join(parts[:length])
        if start and os.access(Path(directory, start), os.F_OK):
            return "/".join(parts[length:])
    return text


def _is_plain(text: str) -> bool:
    pieces = re.split(r"[-_/.,:=^+~%() ]", text)
    return all(len(piece) <= 24 and _PIECE.fullmatch(piece) for piece in pieces)
