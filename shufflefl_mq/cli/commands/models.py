"""Commands that write or use a trained model."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from shufflefl_mq.cli import options
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.experiments import render_scores
lazy from shufflefl_mq.inference import export, personalisation, prediction
lazy from shufflefl_mq.storage.model_files import read_model_metadata

app = typer.Typer()

_TableModel = Annotated[Path, Option(metavar="FILE", help="A table's exported model: global, site or personal.")]


@app.command("export", epilog="Example: shufflefl export --state alice --out alice.safetensors")
def export_model(
    state: options.StateDirectory = Path("analyzer"),
    out: Annotated[Path | None, Option(metavar="FILE", help="The file to write. Default: model.FORMAT.")] = None,
    file_format: Annotated[
        Literal["safetensors", "onnx"] | None,
        Option("--format", metavar="FORMAT", help="safetensors, or onnx for a table. Default: by the suffix of --out."),
    ] = None,
    client: Annotated[int | None, Option(metavar="N", help="The index of a client's key, from 0.")] = None,
    person: Annotated[str | None, Option(metavar="ID", help="The id of a person at a site.")] = None,
    as_json: options.Json = False,
) -> None:
    """Save the global model, a site's or a personal one.

    An analyzer's directory gives the global model, a site's its own model, and a client's its personal one.
    """
    out = out or Path(f"model.{file_format or 'safetensors'}")
    is_onnx = (file_format or out.suffix.lower().removeprefix(".")) == "onnx"
    kind, version, final = (export.export_onnx_model if is_onnx else export.export_model)(state, out, client, person)
    printing.print_message(
        f"Wrote the {kind} model to {out}.", as_json, model=kind, out=out, version=version, final=final
    )
    if kind == "global" and not final:
        printing.print_warning(f"It is version {version}, and not the final model: the run has not ended.")
    elif not final:
        printing.print_warning(
            f"It comes from version {version} of the global model, and not from the final one. If the run has "
            "ended, get the exported model from the analyzer's operator, and run `shufflefl personalise`."
        )


@app.command("personalise", epilog="Example: shufflefl personalise --model global.safetensors --data site.csv")
def personalise_model(
    model: Annotated[Path, Option(metavar="FILE", help="The exported global model.")],
    data: Annotated[Path, Option(metavar="PATH", help="One person's samples, or a site's table.")],
    out: Annotated[Path, Option(metavar="FILE", help="The safetensors file to write.")] = Path("own.safetensors"),
    person: options.Person = None,
    task: options.TaskName = None,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Fine-tune a global model on your own data.

    It needs no key or broker, and spends no budget. The result is not private.
    """
    personalisation.personalise(task, model, data, person=person, out=out, device=device)
    kind = read_model_metadata(out).kind
    printing.print_message(f"Wrote the {kind} model to {out}.", as_json, model=kind, out=out)


@app.command(
    "predict", epilog="Example: shufflefl predict --model model.safetensors --data new.csv --out predicted.csv"
)
def predict_table(
    model: _TableModel,
    data: Annotated[Path, Option(metavar="PATH", help="The table. It needs no target column.")],
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")] = Path("predictions.csv"),
    person: Annotated[str | None, Option(metavar="COLUMN", help="An id column to copy to the output.")] = None,
    task: options.TaskName = None,
    as_json: options.Json = False,
) -> None:
    """Predict the target of each row of a table.

    The output has one row for each input row, in order. Its last column is the predicted number, or the last class's
    probability. An unseen category or an unreadable number counts as missing, and a malformed row has no prediction.
    """
    columns, summary = prediction.predict_columns(model, data, task, person, out)
    message = f"Wrote {summary['rows']:,} rows to {out}."
    printing.print_message(message, as_json, out=out, columns=list(columns), **summary)


@app.command("evaluate", epilog="Example: shufflefl evaluate --model model.safetensors --data site.csv")
def evaluate_table(
    model: _TableModel,
    data: Annotated[Path, Option(metavar="PATH", help="The table, with its target column.")],
    task: options.TaskName = None,
    as_json: options.Json = False,
) -> None:
    """Score a model exactly, on your own rows.

    Each row has the same weight. It spends no budget, and the result is not private.
    """
    printing.print_result(prediction.evaluate(model, data, task=task), render_scores, as_json)
