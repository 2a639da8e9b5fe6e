"""`tuner.profile`: where a step's time goes, and what would fix it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.api.options import ProfileOptions, shown_by
from tuner.errors import InputError, Notify
from tuner.profiling.fixes import described


@dataclass(frozen=True)
class Finding:
    """A cause of slowness."""

    cause: str
    share: float  # of the step
    most_speedup: float  # that a fix could give
    evidence: str
    fix: str


class Profile:
    """A step by its parts, and the findings, the largest first."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._content = content
        self.step_s: float = content["step_s"]
        self.shares: dict[str, float] = content["shares"]
        self.findings = [Finding(**each) for each in content["findings"]]
        self.untraced: str | None = content["untraced"]

    def __repr__(self) -> str:
        causes = ", ".join(each.cause for each in self.findings) or "no finding"
        return f"<Profile of a step of {self.step_s:.4g} s: {causes}>"

    def as_dict(self) -> dict[str, Any]:
        """What `tune profile --json` prints."""
        return dict(self._content)


def profile(
    *traces: str | os.PathLike[str],
    command: str | Sequence[object] | None = None,
    progress: Notify | bool | None = None,
    **options: Any,
) -> Profile:
    """Profiles as `tune profile` does, whose other options it takes as keywords."""
    asked = ProfileOptions(traces=traces, command=command, **options)
    if not asked.command:
        return profile_of(asked, shown_by(progress))
    from tuner.api.driver import apart

    found: Profile = apart(asked, None, shown_by(progress))
    return found


def profile_of(options: ProfileOptions, notify: Notify) -> Profile:
    """Reads the traces, or runs the command from this process."""
    if bool(options.traces) == bool(options.command):
        raise InputError("give either traces, or --gpus N and your command after `--`.")
    if options.traces:
        from tuner.profiling import traces

        return Profile(described(traces.profile_of(options.traces), {}))
    if options.gpus is None:
        raise InputError("--gpus: give the number of devices that the command trains on.")
    from tuner.study.profiling import profile_command

    asked = {k: getattr(options, k) for k in ("gpus", "device", "gpus_per_node", "address")}
    return Profile(
        described(*profile_command(options.command, asked, not options.no_sandbox, notify))
    )
