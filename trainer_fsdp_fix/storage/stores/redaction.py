"""Takes out of another library's message whatever might be a secret."""

import os
import re

_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_")
_SHORTEST_SECRET = 8  # A shorter value, such as `true`, would be found in ordinary words.
_LONGEST_MESSAGE = 300


def redacted(message: str) -> str:
    """Return the first line, without URLs and quotations, and with each store variable's name in place of its value."""
    variables = {name: value.strip() for name, value in dict(os.environ).items() if name.startswith(_PREFIXES)}
    for name, value in sorted(variables.items(), key=lambda item: -len(item[1])):
        if value:
            message = message.replace(f'"{value}"', f"${name}")
        if len(value) >= _SHORTEST_SECRET:
            message = message.replace(value, f"${name}")
    line = message.partition("\n")[0]
    line = re.sub(r'".*"|".*|<.*', "...", line)
    return re.sub(r"\S*(://|\?)\S+", "...", line)[:_LONGEST_MESSAGE].rstrip(" .:")
