"""Keep passwords and tokens out of messages, logs and generated files."""

import re
from collections.abc import Mapping

# A password with an unescaped / shows as a port that is not a number.
_URL_PATTERN = re.compile(
    r"(\b[a-z][a-z0-9+.-]*://)(?:([^/\s]*|[^/\s:\[]+:(?!\d*/)[^\s@]*)@)?([^\s?]*)(?:\?[^\s'\"]*)?"
)
_NAME_PATTERN = (
    r"(?i)(^|[_-])(token|password|passwd|secret|credentials?|auth|(api|access|private)_?key)"
    r"(:\w+)?($|_)"
)
_QUERY_PARAMETER_PATTERN = re.compile(r"[?&]([\w-]+)=([^&\s]+)")
_MIN_LENGTH = 6  # a shorter value, such as true, is no secret and would match ordinary text
REDACTED = "***"
known_secrets: set[str] = set()


def register_secrets(values: Mapping[str, object]) -> None:
    """Remember each value or query parameter with a secret's name, and each URL's password."""
    for name, text in ((name, value) for name, value in values.items() if isinstance(value, str)):
        urls = _URL_PATTERN.findall(text) if "@" in text else ()
        candidates = [user_info.rpartition(":")[2] for _, user_info, _ in urls]
        for key, value in [(name, text), *_QUERY_PARAMETER_PATTERN.findall(text)]:
            if re.search(_NAME_PATTERN, key) and not value.startswith("/"):
                candidates += value.splitlines()  # logs are filtered line by line
        known_secrets.update(each for each in candidates if len(each) >= _MIN_LENGTH)


def has_secret(text: str) -> bool:
    return any(each in text for each in known_secrets) or (
        "@" in text and redact_secrets(text) != text
    )


def redact_secrets(text: str) -> str:
    """Return `text` without registered secrets, and without each URL's user info and query."""
    text = _URL_PATTERN.sub(r"\1\3", text) if "://" in text else text
    for secret in sorted(known_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text
