"""What is made of a stored study: its JSON, its launch script and its report."""

from dataclasses import asdict
from pathlib import Path

from tuner.api.options import ExportOptions, ReportOptions
from tuner.errors import InputError, Notify, TuneError
from tuner.results.formats import imported_to_json, to_json
from tuner.results.ranking import Ranking, read_ranking
from tuner.store.folder import StudyFolder
from tuner.study.changes import changes_of


def status_json(folder: StudyFolder, ranking: Ranking | None = None) -> str:
    """The study as JSON. Its ranking is read if none is given."""
    if folder.has_only_imports():
        return imported_to_json(folder)
    ranking = ranking or read_ranking(folder)
    return to_json(ranking, folder, [asdict(each) for each in changes_of(ranking)])


def export(study: Path, options: ExportOptions, notify: Notify) -> str:
    """Returns the launch script of a trial, or of the best, and writes it to any `output`."""
    from tuner.adapters.pinning import on_resuming
    from tuner.export.script import launch_script
    from tuner.export.transfer import for_command

    folder, trial, launcher = StudyFolder(study), options.trial, options.launcher
    ranking = read_ranking(folder)
    if trial is None:
        if ranking.best is None:
            raise TuneError(
                f"no layout has run at the full batch in {folder.path} yet. "
                "Continue it with `tune resume`, or name a trial with --trial."
            )
        if ranking.verdict is None:
            notify("This is the best so far. `tune resume` will confirm a winner.")
        trial = ranking.best.number
    chosen = next((each for each in ranking.trials if each.number == trial), None)
    if chosen is None:
        raise InputError(f"--trial: {folder.path} has no trial {trial}. `tune status` lists them.")
    if chosen.measurement is None:
        raise InputError(
            f"--trial: trial {trial} has no measurement ({chosen.outcome or 'running'}). "
            f"Choose a complete one; {folder.trial(trial) / 'trial.sh'} repeats this one."
        )
    other = for_command(ranking.job, chosen.layout, options.command) if options.command else None
    script = launch_script(ranking, chosen, launcher, other)
    if launcher == "flags":  # they have no header to say it
        job = other or ranking.job
        for note in on_resuming(job.spec, job.gpus, chosen.layout):
            notify(note)
    if output := options.output:
        write_over(output, script, folder, notify, executable=launcher not in ("flags", "json"))
        notify(f"Wrote {output}: trial {trial}, {chosen.layout}")
    return script


def report(study: Path, options: ReportOptions, notify: Notify) -> Path:
    """Writes the study's page, and returns its path."""
    from tuner.report.page import report_of

    folder, output = StudyFolder(study), options.output or study / "report.html"
    write_over(output, report_of(folder, options.tokens), folder, notify)
    notify(f"Wrote {output}")
    return output


def write_over(
    path: Path, text: str, study: StudyFolder, notify: Notify, *, executable: bool = False
) -> None:
    """Writes a file, keeping a copy of an old one that is not the study's own output.

    It refuses to replace the study's records, or anything but a regular file.
    """
    target = path.resolve()
    if study.is_own_record(target) or (target.exists() and not target.is_file()):
        raise InputError(f"-o: {path} is not a file that may be replaced. Give another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if copy := study.write_output(target, text, executable=executable):
        notify(f"{path} was not this study's unedited output; it is now {copy}")
