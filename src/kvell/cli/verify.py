"""`kvell verify`."""

from __future__ import annotations

import typer

from kvell.cli.flags import Model
from kvell.engine.options import DEFAULT_MODEL, EngineOptions


def verify(options: EngineOptions, model: Model = DEFAULT_MODEL) -> None:
    """Check that every path gives the same bits on this model and machine."""
    from kvell.engine.devices import settle_device
    from kvell.engine.verify import verify as verdicts

    options = settle_device(options)
    print(f"{model}, {options.device}, quant {options.quant}: each path against one request at a time", flush=True)
    failed = False
    for verdict in verdicts(model, options):
        result = "DIFFERENT" if verdict.different else "identical" if verdict.exercised else "NOT TAKEN"
        same = verdict.compared - verdict.different
        row = f"{result}  {verdict.path:<44}{same} of {verdict.compared} tokens and logprobs"
        if verdict.different:
            row += f" ({verdict.other_tokens} other tokens; logprobs up to {verdict.largest_gap:.1g} apart)"
        print(row, flush=True)
        failed |= not verdict.passed
    raise typer.Exit(int(failed))
