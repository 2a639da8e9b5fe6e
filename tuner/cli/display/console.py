"""How every command prints."""

from pathlib import Path

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from tuner.errors import InputError
from tuner.store.folder import StudyFolder


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: no markup, and no breaks put into a path or a command."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def table(*headings: str, title: str | None = None) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, title=title, title_justify="left")
    for heading in headings:
        is_text = heading in ("layout", "sweep", "case", "build")
        justify: JustifyMethod = "left" if is_text else "right"
        made.add_column(heading, justify=justify, no_wrap=not is_text, overflow="fold")
    return made


def printable(text: str) -> str:
    """A file's text must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def seconds(value: float) -> str:
    """Four digits, and no exponent."""
    return f"{value:,.0f}" if value >= 999.95 else f"{value:#.4g}"


def write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"-o: {path} exists. Give another name, or remove it.") from None


def write_over(path: Path, text: str, study: StudyFolder, *, executable: bool = False) -> None:
    target = path.resolve()
    if study.is_own_record(target) or (target.exists() and not target.is_file()):
        raise InputError(f"-o: {path} is not a file that may be replaced. Give another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if copy := study.write_output(target, text, executable=executable):
        console(stderr=True).print(f"{path} was not this study's unedited output; it is now {copy}")
