"""The command line."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from enum import Enum
from typing import Annotated, NoReturn

import typer

from depinplace import pipeline
from depinplace.report import github, json_format, terminal
from depinplace.report.public import Report
from depinplace.sources import writing
from depinplace.targets.target import Request, parse_steps

app = typer.Typer(
    help="Finds, repairs and verifies the in-place writes that break PyTorch autograd. It runs your program.",
    epilog="Exit status: 0 no fault is left, 1 faults remain, 2 could not check.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Format(str, Enum):
    text = "text"
    json = "json"
    github = "github"
    sarif = "sarif"


TargetArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[TARGET] [-- COMMAND...]",
        show_default=False,
        help="A script, a notebook, or a file or module with --entry. Or, after --, any command. "
        "With neither, the targets in pyproject.toml.",
    ),
]
EntryOption = Annotated[str | None, typer.Option(metavar="NAME", help="A module class, factory or instance.")]
InitOption = Annotated[
    str | None, typer.Option(metavar="ARGS", help='Constructor arguments: "dim=8, heads=2".')
]
InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="SPEC", help="One per forward argument: 2x3x32x32, or [name=]expression."
    ),
]
ReferenceOption = Annotated[
    str | None, typer.Option(metavar="FILE[:NAME]", help="Also compare with a known-good implementation.")
]
FormatOption = Annotated[
    Format, typer.Option("--format", help="What goes to stdout. text is the diff alone.")
]
StepsOption = Annotated[
    str | None,
    typer.Option(
        metavar="N|all", help="Stop a training loop after N iterations, or never; call an entry N times."
    ),
]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="The seed for torch, numpy and random.")]
DeviceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Where an entry runs. cpu also redirects hard-coded CUDA calls."),
]
EvalOption = Annotated[bool | None, typer.Option("--eval/--no-eval", help="Put the entry in eval mode.")]
InputGradOption = Annotated[
    bool | None,
    typer.Option("--input-grad/--no-input-grad", help="Whether float inputs require grad. They do."),
]
TimeoutOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="The limit for each run: 600.")]
AlsoOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGS", help="Also run the target with these arguments added. May be repeated."),
]
PythonOption = Annotated[
    str | None, typer.Option(metavar="PATH", help="The Python, or the environment, that runs the target.")
]
SandboxOption = Annotated[
    bool | None,
    typer.Option("--sandbox/--no-sandbox", help="Whether runs are kept from the real files. They are."),
]
UseOption = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Prefer the repair of this rule. May be repeated.")
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show the program's output, and why repairs were rejected.")
]


@app.command()
def fix(
    context: typer.Context,
    target: TargetArgument = None,
    entry: EntryOption = None,
    init: InitOption = None,
    inputs: InputOption = None,
    reference: ReferenceOption = None,
    also: AlsoOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", "--diff", help="Write nothing.")] = False,
    unsafe_fixes: Annotated[
        bool | None,
        typer.Option(
            "--unsafe-fixes/--no-unsafe-fixes", help="Also apply repairs that change the mathematics."
        ),
    ] = None,
    use: UseOption = None,
    interactive: Annotated[bool, typer.Option("--interactive", help="Choose each repair yourself.")] = False,
    output_format: FormatOption = Format.text,
    steps: StepsOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    eval: EvalOption = None,
    input_grad: InputGradOption = None,
    timeout: TimeoutOption = None,
    python: PythonOption = None,
    sandbox: SandboxOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Diagnose, repair, verify, write, and show the diff."""
    job = pipeline.Job(
        _request(context),
        repair=True,
        dry_run=dry_run,
        unsafe_fixes=unsafe_fixes,
        verbose=verbose,
        use=tuple(use or ()),
        interactive=interactive,
    )
    _finish(job, output_format)


@app.command()
def check(
    context: typer.Context,
    target: TargetArgument = None,
    entry: EntryOption = None,
    init: InitOption = None,
    inputs: InputOption = None,
    reference: ReferenceOption = None,
    also: AlsoOption = None,
    output_format: FormatOption = Format.text,
    steps: StepsOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    eval: EvalOption = None,
    input_grad: InputGradOption = None,
    timeout: TimeoutOption = None,
    python: PythonOption = None,
    sandbox: SandboxOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Diagnose only. Writes nothing."""
    _finish(pipeline.Job(_request(context), repair=False, verbose=verbose), output_format)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"depinplace {version('depinplace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _request(context: typer.Context) -> Request:
    """The options that both commands share are read by their names, which are those of `Request`."""
    given, command = context.params, context.obj
    options = {name: given[name] for name in vars(Request()) if name in given}
    for repeated in ("inputs", "also"):
        options[repeated] = tuple(given[repeated] or ()) or None
    if given["steps"] is not None:
        options["steps"] = parse_steps(given["steps"])
    path = given["target"]
    is_script = path and path.endswith(".py") and not given["entry"]
    if is_script and command:  # `train.py -- --lr 1`
        return Request(path=path, arguments=command, **options)
    return Request(path=path, command=command or None, **options)


def _interrupt(number: int, frame: object) -> None:
    """Once files are written, only the report is left, and it has to say so."""
    if not writing.has_written.is_set():
        raise KeyboardInterrupt


def _finish(job: pipeline.Job, output_format: Format) -> NoReturn:
    for number in writing.SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        with terminal.progress(job.verbose, spinner=not job.interactive) as say:
            report = pipeline.perform(job, say)
    except KeyboardInterrupt:
        report = Report(error="Interrupted. Nothing was written.")
    except Exception:  # Python's own exit status would mean that faults remain
        terminal.log(traceback.format_exc())
        report = Report(error=_own_failure())
    terminal.explain(report)
    if output_format is Format.text:
        terminal.show_diff(report.diff)
    else:
        terminal.write(_rendered(report, output_format))
    raise typer.Exit(report.exit_code)


def _own_failure() -> str:
    failure = "depinplace itself failed, which is a bug in it. Its traceback is on stderr."
    if writing.has_written.is_set():
        return f"{failure} The verified repairs had been written."
    return f"{failure} Nothing was written."


def _rendered(report: Report, output_format: Format) -> str:
    if output_format is Format.json:
        return json_format.render(report)
    if output_format is Format.sarif:
        from depinplace.report import sarif

        return sarif.render(report)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write(github.summary(report))
    return github.render(report)


def main() -> None:
    """Click drops the `--`, which is what tells a command from a file, so the command is split off first."""
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    app(args=words[:split], prog_name="depinplace", obj=tuple(words[split + 1 :]))
