"""`mobile-llm tune`: a wider search than the background's, which also gives a failed GPU another chance."""

from typing import Any

import click

from mobile_llm.cli import doctor, options, terminal
from mobile_llm.errors import MobileLLMError


@click.command()
@click.argument("model")
@click.option("--seconds", type=options.Number(1, 3600), default=180, help="How long to search. Default: 180.")
@options.device_options
@options.json_option
def command(model: str, seconds: float, as_json: bool, **flags: Any) -> None:
    """Check and time the kernels for MODEL afresh, and keep the fastest for later starts."""
    from mobile_llm import disk_cache
    from mobile_llm.apps import diagnosis
    from mobile_llm.selection.effort import Effort
    from mobile_llm.selection.selector import Selector

    if not disk_cache.can_save():
        raise MobileLLMError("The result could not be kept. Free some disk space, or set XDG_CACHE_HOME to a folder.")
    with doctor.request_for(model, flags) as request:
        selector = Selector(request, Effort(terminal.progress, seconds), afresh=True, thorough=True)
        diagnosis.give_another_chance(selector)
        report = diagnosis.decide(selector)
    if report["choice"]["path"] == "none":
        raise MobileLLMError("{reason}\n{next_step}".format(**report["choice"]).strip())
    if as_json:
        terminal.echo_json(report)
    else:
        terminal.echo("\n".join(terminal.wrapped(doctor.choice_lines(report), terminal.columns())))
