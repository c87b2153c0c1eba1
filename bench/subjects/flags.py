"""The options for a user's model as the command line spells them, for `run` and `explain` alike."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter


@Parameter(name="*", group="Your own model")
@dataclass(frozen=True, kw_only=True)
class Own:
    """A user's model and data.

    Parameters
    ----------
    model
        FILE.py:NAME, hf:NAME, a .pt2 export, .onnx, a .joblib or .pkl estimator, or a booster's
        own file. A Python file or a pickle will be run.
    data
        The rows to explain: a table (CSV, XLSX, Parquet), an NPY array, a .txt of one text a line,
        a .jsonl of questions with their contexts, or a folder of images.
    drop
        Columns that are not features, such as the label.
    id
        A column that names the rows. It is no feature, and is copied to every output.
    as_text
        Columns to keep exactly as they are written, such as postcodes.
    target
        The output to explain, by class name or position. By default the second of an estimator's
        two classes, and otherwise each row's largest output.
    output
        Explain a classifier's probability, or its margin (log-odds). Boosted trees are explained on
        their margin by default, which for a Poisson model, say, is not its prediction.
    baseline
        What a removed feature becomes. Tables: by default its value in every row of the data; or
        sample:N for N of those rows, mean, median, zero, a number or a file of one row. Text: mask
        or delete. Images: also blur. In run, several are compared.
    background
        A file of rows to take the reference from, such as the training set.
    by
        What a feature is: word, token, sentence or paragraph; patch:N or pixel; or axis:N.
    fixed
        Of a pair of texts, the one that is never removed: its column, or 0 or 1.
    prompt
        For a language model's answers, a template that holds {context} and {question}.
    group
        NAME=PATTERN, such as 'Home=Home_*', makes one feature of several columns. Repeatable.
        auto makes one of each set of strongly related columns.
    shape
        The shape of a table's row, where it is an image: 1,8,8.
    batch
        Model rows in one pass. By default, by the memory that a pass holds.
    precision
        Faster and less exact arithmetic for a network. tf32 is for GPUs.
    device
        cpu or cuda. By default, where the model is.
    encoding
        Of a text file that is not UTF-8, such as cp1252 or utf-16.
    decimal
        The decimal mark, where a file's numbers do not show it.
    defaults
        0.2 for that release's reference of 16 rows, and its probability for boosted trees.
    """

    model: str | None = None
    data: str | None = None
    drop: list[str] | None = None
    id: str | None = None
    as_text: list[str] | None = None
    target: str | None = None
    output: Literal["probability", "margin", "prediction"] | None = None
    baseline: str | None = None
    background: str | None = None
    by: str | None = None
    fixed: str | None = None
    prompt: str | None = None
    group: list[str] | None = None
    shape: str | None = None
    batch: int | None = None
    precision: Literal["float32", "tf32", "bfloat16"] | None = None
    device: Annotated[str | None, Parameter(group="How to run")] = None
    encoding: str | None = None
    decimal: str | None = None
    defaults: Literal["0.2"] | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


NO_MODEL = Own()
