"""`unskew evaluate`."""

from __future__ import annotations

import json

from unskew.cli.predict import (
    AllowOption,
    DataArgument,
    DateOrderOption,
    DecimalOption,
    RunArgument,
    load_model,
    print_lines,
)


def command(
    run: RunArgument,
    data: DataArgument,
    allow: AllowOption = None,
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Print JSON: the model's accuracy, balanced accuracy and recall on labelled data."""
    from unskew.trained.csv_output import escaped

    scores = load_model(run, allow, decimal, date_order).evaluate(data)
    # A key to a line: indenting throughout would give each cell of the confusion matrix its own.
    entries = [
        f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in scores.items()
    ]
    print_lines(["{", escaped(",\n".join(entries)), "}"])
