"""The fine-tuning tools' own launchers, each as the torchrun or accelerate that it starts."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.command.config_files import CONFIG_SUFFIXES, read_config
from tuner.command.flags import Flags
from tuner.command.launchers import accelerate
from tuner.errors import InputError
from tuner.sandbox.hold import output_of

_FIND_TRL = "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])"
# Prints the files of a recipe and a config. Importing the package itself would load torch.
_ASK_TORCHTUNE = """
import importlib.util, runpy, sys
from pathlib import Path
package = Path(importlib.util.find_spec("torchtune").origin).parent
recipes = runpy.run_path(str(package / "_recipe_registry.py"))["get_all_recipes"]()
own = [each for each in recipes if each.name == sys.argv[1]]
configs = [one for each in own + recipes for one in each.configs if one.name == sys.argv[2]]
print(package.parent / "recipes" / own[0].file_path if own else "")
print(package.parent / "recipes/configs" / configs[0].file_path if configs else sys.argv[2])
"""


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool's launcher, and where it runs."""

    action: str  # such as `sft`
    words: Sequence[str]  # after the action
    env: dict[str, str]  # the command's variables, to which the tool's own are added
    located: Callable[[str], Path]
    python: Callable[[], Sequence[str]]  # the command that starts the tool's Python


FrontEnd = Callable[[ToolCall], list[str]]  # gives the torchrun or accelerate that a tool starts


def front_end_of(words: Sequence[str]) -> FrontEnd | None:
    """The tool whose launcher the words start with, if one of its training actions follows."""
    front_end, actions = FRONT_ENDS.get(Path(words[0]).name, (None, ()))
    return front_end if any(word in actions for word in words[1:2]) else None


def _trl(call: ToolCall) -> list[str]:
    """TRL hands the options that are not the Trainer's to accelerate, from its YAML too."""
    flags, theirs = Flags(tuple(call.words)), (*accelerate.OPTIONS, "accelerate_config")
    config = read_config(call.located(name)) if (name := flags.value("config")) else {}
    options = Flags((*Flags.of(config).words, *flags.words)).only(*theirs)
    if name := options.value("accelerate_config"):
        path = name if call.located(name).is_file() else _trls_own_config(name, call)
        options = options.without("accelerate_config").setting([("config_file", path)])
    rank = ["-m", f"trl.scripts.{call.action}", *flags.without(*theirs).words]
    return list(map(str, ["accelerate", "launch", *options.words, *rank]))


def _trls_own_config(name: str, call: ToolCall) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = [*call.python(), "-c", _FIND_TRL]
        folder = output_of(command, 60)  # a prefix is the user's own code
        if (path := Path(folder.strip(), f"accelerate_configs/{name}.yaml")).is_file():
            return str(path)
    raise InputError(
        f"--accelerate_config: {name} is no file, nor a config of a TRL that is installed here. "
        "Activate TRL's environment, or give the file's path."
    )


def _torchrun(env: Mapping[str, str]) -> list[str]:
    """torchrun with the sizes that LLaMA-Factory and ms-swift take from variables."""
    env = {**os.environ, **env}
    sizes = (name for name in ("NNODES", "NPROC_PER_NODE") if name in env)
    return ["torchrun", *(f"--{name.lower()}={env[name]}" for name in sizes)]


def _llama_factory(call: ToolCall) -> list[str]:
    if {**os.environ, **call.env}.get("OPTIM_TORCH", "1").lower() in ("true", "y", "1"):
        call.env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        call.env["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"
    return [*_torchrun(call.env), "-m", "llamafactory.launcher", *call.words]


def _swift(call: ToolCall, package: str = "swift.cli") -> list[str]:
    """It is ms-swift's launcher that turns a leading YAML into flags, so a rank gets them."""
    words, flags = list(call.words), list[str]()
    if words and words[0].endswith(CONFIG_SUFFIXES):
        config = read_config(call.located(words.pop(0)))
        variables = config.pop("ENV", None)
        for name, value in variables.items() if isinstance(variables, dict) else ():
            call.env.setdefault(str(name), os.environ.get(str(name), str(value)))
        for name, value in config.items():
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [text])]
    env = {**os.environ, **call.env}
    ranks, visible = env.get("NPROC_PER_NODE", "1"), call.env.get("CUDA_VISIBLE_DEVICES", "")
    if ranks.isdecimal() and visible.count(",") >= int(ranks[:9]) and "megatron" not in package:
        raise InputError(
            f"with NPROC_PER_NODE {ranks} on the GPUs {visible}, ms-swift spreads one rank's model "
            "over several. Trials give each rank one GPU: set NPROC_PER_NODE to their number."
        )
    launcher = _torchrun({"NPROC_PER_NODE": ranks, **call.env})
    return [*launcher, "-m", f"{package}.{call.action}", *flags, *words]


def _axolotl(call: ToolCall) -> list[str]:
    """The words after a `--` are for the launcher that `--launcher` names."""
    end = call.words.index("--") if "--" in call.words else len(call.words)
    flags, options = Flags(tuple(call.words[:end])), call.words[end + 1 :]
    if flags.has("cloud", "sweep"):
        raise InputError("axolotl's --cloud and --sweep start other jobs. Give one job's command.")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & {*os.environ, *call.env}:
        call.env["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    start = {"torchrun": ["torchrun"], "python": ["torchrun", "--nproc_per_node=1"]}
    launcher = start.get(flags.value("launcher") or "", ["accelerate", "launch"])
    rank = ["-m", "axolotl.cli.train", *map(str, flags.without("launcher").words)]
    return [*launcher, *options, *rank]


def _torchtune(call: ToolCall) -> list[str]:
    """Its words are torchrun's options, a recipe and `--config`. With no option, it has no rank."""
    if "--config" not in call.words[1:-1]:
        raise InputError("torchtune's `tune run` needs RECIPE --config CONFIG.")
    place = call.words.index("--config", 1)
    (*options, recipe), (config, *rest) = call.words[:place], call.words[place + 1 :]
    command = [*call.python(), "-c", _ASK_TORCHTUNE, recipe, config]
    try:
        path, config = output_of(command, 60).splitlines()[-2:]
    except (OSError, ValueError, subprocess.SubprocessError):
        raise InputError(
            f"{command[-5]} has no torchtune. Its command is named `tune` too, so give that one's "
            "path, as in `-- VENV/bin/tune run`."
        ) from None
    program = [path] if path else ["-m", recipe.removesuffix(".py").replace("/", ".")]
    return [
        *(["torchrun", *options] if options else ["python"]),
        *program,
        "--config",
        config,
        *rest,
    ]


FRONT_ENDS: dict[str, tuple[FrontEnd, tuple[str, ...]]] = {
    "trl": (_trl, ("sft", "dpo", "kto", "reward", "grpo", "rloo")),
    "llamafactory-cli": (_llama_factory, ("train",)),
    "lmf": (_llama_factory, ("train",)),
    "swift": (_swift, ("sft", "pt", "rlhf")),
    "megatron": (lambda call: _swift(call, "swift.cli._megatron"), ("sft", "pt", "rlhf")),
    "axolotl": (_axolotl, ("train",)),
    "tune": (_torchtune, ("run",)),
}
