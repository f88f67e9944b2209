"""`unskew evaluate`."""

from __future__ import annotations

import json

from unskew.cli.predict import (
    AllowOption,
    DataArgument,
    DateOrderOption,
    DecimalOption,
    DiffersOption,
    LocalOption,
    RunArgument,
    ThresholdOption,
    TimeZoneOption,
    load_model,
    print_lines,
)


def command(
    run: RunArgument,
    data: DataArgument,
    threshold: ThresholdOption = None,
    local: LocalOption = False,
    allow: AllowOption = None,
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
    time_zone: TimeZoneOption = None,
    differs: DiffersOption = None,
) -> None:
    """Print JSON: the model's scores on labelled data, as result.json has them."""
    from unskew.trained.csv_output import escaped

    scores = load_model(run, allow, decimal, date_order, threshold, time_zone, differs, local).evaluate(data)
    # A key to a line: indenting throughout would give each cell of the confusion matrix its own.
    entries = [
        f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in scores.items()
    ]
    print_lines(["{", escaped(",\n".join(entries)), "}"])
