"""The commands of `burnish`. Each parses its arguments, calls the function of its name in `run/verbs.py`, and prints.

`terminal.py` writes for them, and `exiting.py` ends them. Each command imports what it needs only when it runs, so that
`--help` does not wait for JAX.
"""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import burnish
from burnish.cli.exiting import Command
from burnish.cli.terminal import claim_output, notify
from burnish.lazy import without_collecting
from burnish.training.allocator import use_one_arena

app = typer.Typer(
    help="Fine-tune sequence models from labels or from rewards.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)]
Recipe = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [key=value ...]", show_default=False)]
RecipeOrRun = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE | RUN] [key=value ...]", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that the output folder holds.")]
Resume = Annotated[bool, typer.Option("--resume", help="Start the run, or continue it if it is there.")]
AllowCodeChange = Annotated[
    bool, typer.Option("--allow-code-change", help="Resume although a reward or other Python file has changed.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"burnish {burnish.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass  # Typer takes the options that come before any command from this function's signature.


@app.command()
def demo(settings: Settings = None, resume: Resume = False, overwrite: Overwrite = False) -> None:
    """Reward-tune DistilGPT-2 toward positive text."""
    use_one_arena()  # Before the imports below start threads.
    from burnish.cli.demo import run_demo

    run_demo(claim_output(), settings or [], resume, overwrite)


@app.command()
def init(task: Annotated[str, typer.Argument(metavar="TASK")]) -> None:
    """Print a commented recipe to start from."""
    from burnish.recipe.template import recipe_template

    claim_output().print(recipe_template(task).removesuffix("\n"))


@app.command()
def plan(
    words: Recipe = None,
    examples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each training example, as JSON Lines.")
    ] = None,
) -> None:
    """Show what a run would do, and train nothing."""
    from burnish.run import verbs

    recipe, overrides = _recipe_and_overrides(words)
    results = claim_output()
    results.print(verbs.plan(recipe, overrides, examples=examples and results.resolve(examples)))


@app.command()
def train(
    words: Recipe = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    allow_code_change: AllowCodeChange = False,
) -> None:
    """Train, and write a run folder."""
    use_one_arena()  # Before the imports below start threads.
    from burnish.cli.display import ProgressDisplay, print_summary
    from burnish.run import verbs

    recipe, overrides = _recipe_and_overrides(words)
    results = claim_output()
    with ProgressDisplay() as progress:
        result = verbs.train(
            recipe,
            overrides,
            resume=resume,
            overwrite=overwrite,
            allow_code_change=allow_code_change,
            callbacks=[progress],
        )
    if _is_first_host():
        print_summary(results, result.folder)


@app.command()
def sweep(
    words: Recipe = None,
    over: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=V1,V2,...", help="A key and its values to try. Repeat it for a grid."),
    ] = None,
) -> None:
    """Train a run for each combination of values, and compare them."""
    use_one_arena()  # Before the imports below start threads.
    from burnish.cli.display import print_sweep, showing_progress
    from burnish.errors import BurnishError
    from burnish.recipe.keys import parse_alternatives
    from burnish.run.sweep import run_sweep

    recipe, overrides = _recipe_and_overrides(words)
    alternatives: dict[str, list[object]] = {}
    for key, values in map(parse_alternatives, over or ()):
        alternatives.setdefault(key, []).extend(values)
    results = claim_output()
    finished = run_sweep(recipe, overrides, alternatives, showing_progress)
    if _is_first_host():
        print_sweep(results, finished)
    if finished.report is None:
        raise BurnishError("Every run of the sweep failed.")


@app.command()
def evaluate(
    words: RecipeOrRun = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each generated text or episode, as JSON Lines.")
    ] = None,
    mistakes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the figures by class and the worst rows, as JSON.")
    ] = None,
) -> None:
    """Score a run's trained model, or a recipe's starting model, on data.eval or in its environment."""
    from burnish.cli.display import print_metrics, show_mistakes
    from burnish.run import verbs
    from burnish.training.logs import json_line

    source, overrides = _recipe_and_overrides(words)
    results = claim_output()
    files = [file and results.resolve(file) for file in (samples, mistakes)]
    evaluation = verbs.whole_evaluation(source, overrides, *files)
    if not _is_first_host():
        return
    if as_json:
        results.print_json(json_line(evaluation.metrics))
    else:
        print_metrics(results, evaluation.metrics)
        show_mistakes(evaluation.mistakes)


@app.command()
def predict(
    input: Annotated[Path, typer.Option(metavar="FILE", help="The rows to predict for.")],
    words: RecipeOrRun = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .csv or .parquet file has the input's columns too. Default: standard output."
        ),
    ] = None,
) -> None:
    """Write one line of JSON for each input row."""
    from burnish.run import verbs
    from burnish.run.output_files import check_output
    from burnish.run.prediction_files import TABLE_FORMATS
    from burnish.training.files import write_lines
    from burnish.training.logs import json_line

    source, overrides = _recipe_and_overrides(words)
    if output is not None:
        check_output(output, "--output", source, overrides, inputs=[input])

    results = claim_output()
    if output is not None and output.suffix.lower() in TABLE_FORMATS:
        verbs.predict_into_table(source, overrides, input, output)
        return
    lines = map(json_line, verbs.predict(source, overrides, input=input))
    if not _is_first_host():  # Every host must compute every prediction, but only one writes.
        output = Path(os.devnull)
    if output is None:
        for line in lines:
            results.print_json(line)
    else:
        write_lines(lines, results.resolve(output))


@app.command()
def chat(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RUN | model.name=NAME [key=value ...]", show_default=False)
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the starting model's reply too.")] = False,
) -> None:
    """Talk to a model. Each line, typed or piped, is a turn."""
    with without_collecting():
        from burnish.cli.chat import run_chat

    source, overrides = _recipe_and_overrides(words)
    run_chat(claim_output(), source, overrides, compare)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER")],
    step: Annotated[int | None, typer.Option(metavar="N", help="Any step that the run has kept.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter alone, as PEFT loads it.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Of the weights: float32 (default), bfloat16 or float16. With --gguf: float16 (default), or q8_0 too.",
        ),
    ] = None,
    base: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where the starting model lies, if it is needed and has moved."),
    ] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="Write model.gguf for llama.cpp, and a Modelfile.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload to the Hugging Face Hub, privately.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let --push write to a public repository.")] = False,
) -> None:
    """Write a run's model into a new folder, as its model/ holds one."""
    from burnish.run import verbs

    results = claim_output()
    target = verbs.export(
        run, folder, step=step, adapter=adapter, dtype=dtype, base=base, gguf=gguf, push=push, public=public
    )
    results.print(target)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html.")
    ] = None,
) -> None:
    """Write one self-contained page on a run, or on several overlaid."""
    from burnish.run import verbs

    results = claim_output()
    results.print(verbs.report(*runs, output=output and results.resolve(output)))


def _recipe_and_overrides(words: list[str] | None) -> tuple[str | None, list[str]]:
    """The first word names a recipe or a run, unless it is a key=value. A file's name may have "=" in it too."""
    if not words:
        return None, []
    if "=" in words[0] and not Path(words[0]).exists():
        return None, words
    return words[0], words[1:]


def _is_first_host() -> bool:
    """Of several hosts, the first prints the results and the notices. Each prints its own error."""
    import jax

    return not jax.distributed.is_initialized() or jax.process_index() == 0


class _NoticeHandler(logging.Handler):
    """Prints what Burnish logs to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _is_first_host():
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        notify(prefix + record.getMessage())


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. An error that the user can mend is one line, unless BURNISH_TRACEBACK is set.

    Without `arguments`, it takes those of the process, and treats the process as its own.
    """
    logger = logging.getLogger("burnish")
    logger.handlers = [_NoticeHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    work = partial(app, arguments, prog_name="burnish")
    if arguments is None:
        Command().run_as_process(work)
    else:
        Command().run_as_function(work)
