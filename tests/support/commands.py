"""A user's command, read as `tune run` reads it, and what its layouts would launch."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from tests.support.jobs import gpu_job
from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.adapters.specs import cautions, load_spec
from tuner.command.flags import Flags
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.spec.job import Job
from tuner.study.asking import with_answer


@dataclass
class Reading:
    job: Job

    @classmethod
    def of(cls, command, gpus=8, device="H100", asking=None, switches="none", source=None):
        # In place, so that a test sees any file that a script should never have come to write.
        asking = asking and partial(with_answer, notify=asking, sandbox=False)
        spec = load_spec(source, shlex.split(command), gpus, asking=asking, switches=switches)
        return cls(gpu_job(spec, gpus, device))

    @property
    def spec(self):
        return self.job.spec

    @property
    def baseline(self):
        return baseline_of(problem_of_job(self.job))

    @property
    def said(self):
        return "\n".join(cautions(self.spec, self.job.gpus))

    def layouts(self, **values):
        """Those with these values. There must be one, or a test over them would check nothing."""
        space = enumerate_layouts(problem_of_job(self.job))
        found = [x for x in space if all(getattr(x, k) == v for k, v in values.items())]
        assert found, f"no layout has {values}"
        return found

    def launch(self, purpose="export", **values):
        """That of the first layout with these values; without any, the baseline's."""
        layout = self.layouts(**values)[0] if values else self.baseline
        return trainer_of(self.spec).launch(self.job, layout, purpose)

    def command(self, layout):
        return (
            trainer_of(self.spec).launch(self.job, layout, "export").spelled(PurePath(), "python")
        )

    def flags(self, purpose="export", **values):
        return flags_in(self.launch(purpose, **values))

    def every(self, purpose="search", **values):
        """Each layout with these values, and its flags."""
        trainer = trainer_of(self.spec)
        launches = ((x, trainer.launch(self.job, x, purpose)) for x in self.layouts(**values))
        return [(layout, flags_in(launch)) for layout, launch in launches]

    def with_spec(self, spec):
        return replace(self, job=self.job.model_copy(update={"spec": spec}))


def flags_in(launch):
    return Flags(tuple(launch.spelled(PurePath("SCRATCH"), "python")))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
