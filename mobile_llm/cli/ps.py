from datetime import UTC, datetime, timedelta
from typing import Any

import click

from mobile_llm.cli import options, terminal
from mobile_llm.cli.serve import HOST, PORT, key_option
from mobile_llm.errors import MobileLLMError

TIMEOUT = 10
FOR_EVER = timedelta(days=365)


@click.command("ps")
@options.with_flags(options.ADDRESS)
@key_option
@options.json_option
def command(host: str | None, port: int | None, api_key: str | None, as_json: bool) -> None:
    """Show the models that the running server has loaded."""
    import requests

    from mobile_llm.server import access

    url = access.url_of(host or HOST, port or PORT)
    try:
        with requests.Session() as session:
            session.trust_env = False  # a proxy must not see the key
            headers = {"Authorization": f"Bearer {access.chosen_key(api_key)}"}
            response = session.get(f"{url}/api/ps", headers=headers, timeout=TIMEOUT, allow_redirects=False)
        if response.status_code == 401:
            raise MobileLLMError(f"The server at {url} has another key. Give it with --api-key.")
        models = response.json()["models"]
        rows = list(map(row, models))
    except (requests.RequestException, ValueError, KeyError, TypeError):
        raise MobileLLMError(f"No server answers at {url}. Run `mobile-llm serve`, or give its --port.") from None
    if as_json:
        terminal.echo_json(models)
    elif rows:
        terminal.echo("\n".join(rows))
    else:
        terminal.notify("The server is running, with no model loaded.")


def row(model: dict[str, Any]) -> str:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    idle = "kept" if left > FOR_EVER else f"freed in {max(left.total_seconds(), 0) / 60:.1f} min"
    state = f"{model['requests']} under way" if model["requests"] else idle
    size = terminal.size(model.get("size", 0))
    return f"{model['name']}  {size}  {model['device']}  context {model['context_length']}  {state}"
