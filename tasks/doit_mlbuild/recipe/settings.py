"""Parse `name=value` settings from the command line and [tool.mlbuild] in pyproject.toml."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from doit_mlbuild.recipe import scalars
from doit_mlbuild.recipe.loader import RawSetting
from doit_mlbuild.recipe.model import PACKAGE_FORMATS, format_value
from doit_mlbuild.support import cgroups, units
from doit_mlbuild.support.errors import BuildError, Location, suggest_name
from doit_mlbuild.support.network import NetworkPolicy

COMMAND_LINE = Location("command line")
TASK_ARGUMENTS = ("name", "files", "prefix", "python")
_SOURCE_PREFIX = "source"
_REWRITE_PREFIX = "rewrite"


class Settings(Struct, frozen=True):
    toolchain: str = "recipe"
    jobs: int = field(default_factory=cgroups.count_usable_cores)
    ccache: bool | None = None  # None: enabled if the toolchain has ccache
    formats: tuple[str, ...] = ("tar",)
    symbols: str = "strip"
    audit: bool = True
    packager: str = "Unknown Packager"
    debian_mirror: str | None = None
    debian_extra_mirrors: tuple[str, ...] = ()
    conda_channel: str = "conda-forge"
    memory: int = 0  # in bytes; 0: all available memory
    package_cache: str = "local"
    package_cache_size: int = 10 << 30
    ccache_remote: str = ""
    bazel_remote_cache: str = ""
    upload: bool = True
    trace: bool = True
    test: bool = True
    precompile_edits: bool = True
    distcc: tuple[str, ...] = ()
    source_overrides: dict[str, RawSetting] = {}  # by source name; "" is the first source
    network: NetworkPolicy = NetworkPolicy()


def _parse_jobs(text: str) -> int:
    if not scalars.parse_count(text):
        raise ValueError("expected 1 or more")
    return int(text)


def _parse_formats(text: str) -> tuple[str, ...]:
    names = ["tar", *PACKAGE_FORMATS]
    validate = scalars.make_pattern_validator(
        "|".join(names), f"a comma-separated subset of {','.join(names)}"
    )
    return tuple(dict.fromkeys(validate(name.strip()) for name in text.split(",")))


def _parse_package_cache(text: str) -> str:
    """Return "local", the directory or URL in `text`, or "" if `text` disables the cache."""
    with suppress(ValueError):
        return "local" if scalars.parse_boolean(text) else ""
    return scalars.make_pattern_validator(
        r"(https?|file)://.+|(?!.*://).+", "false, a directory or a URL"
    )(text)


def _parse_distcc_hosts(text: str) -> tuple[str, ...]:
    """Split `text` at whitespace and commas, except commas that start a distcc host option."""
    hosts = re.split(r"\s+|,(?!(?:lzo|cpp|auth)\b)", text)
    validate = scalars.make_pattern_validator(
        r"[\w@\[][\w@.:\[\]/,-]*", "hosts such as build1/16,build2:4000/8"
    )
    return tuple(validate(host) for host in hosts if host)


_validate_mirror = scalars.make_pattern_validator(r"(https?|file)://.+", "a URL")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "toolchain": scalars.make_pattern_validator("recipe|system", "recipe or system"),
    "jobs": _parse_jobs,
    "ccache": lambda text: None if text == "auto" else scalars.parse_boolean(text),
    "formats": _parse_formats,
    "symbols": scalars.make_pattern_validator("strip|keep|package", "strip, keep or package"),
    "audit": scalars.parse_boolean,
    "packager": scalars.make_pattern_validator(r".*\S.*", "a name and an email address in <>"),
    "offline": scalars.parse_boolean,
    "debian_mirror": _validate_mirror,
    "conda_channel": scalars.make_pattern_validator(r"\S+", "a channel name or URL"),
}
# A recipe option cannot have one of these names. An option shadows any other setting of the same
# name, so adding a setting does not break existing recipes.
RESERVED = (*_PARSERS, _SOURCE_PREFIX, _REWRITE_PREFIX, *TASK_ARGUMENTS)
_PARSERS |= {
    "memory": lambda text: 0 if text == "auto" else units.parse_size(text),
    "package_cache": _parse_package_cache,
    "package_cache_size": units.parse_size,
    "ccache_remote": scalars.make_pattern_validator(
        r"((https?|redis|redis\+unix|file):[^\s|]+)?", "an http://, redis:// or file: URL"
    ),
    "bazel_remote_cache": scalars.make_pattern_validator(
        r"((https?|grpcs?)://\S+)?", "an http or grpc URL"
    ),
    "upload": scalars.parse_boolean,
    "trace": scalars.parse_boolean,
    "test": scalars.parse_boolean,
    "precompile_edits": scalars.parse_boolean,
    "distcc": _parse_distcc_hosts,
    "debian_extra_mirrors": lambda text: tuple(
        map(_validate_mirror, text.replace(",", " ").split())
    ),
}
NAMES = (*_PARSERS, _SOURCE_PREFIX, _REWRITE_PREFIX)


def parse_settings(raw_settings: Mapping[str, RawSetting]) -> Settings:
    values = {
        name: raw_settings[name].parse_value(name, _PARSERS[name])
        for name in raw_settings.keys() & _PARSERS.keys()
    }
    rewrites = _select_by_prefix(raw_settings, _REWRITE_PREFIX)
    for url_prefix, (text, location) in rewrites.items():
        if not (url_prefix and text):
            raise BuildError(
                "rewrite requires a URL prefix and its replacement",
                location,
                hint="Example: rewrite.https://github.com/=https://git.example.com/",
            )
    network = NetworkPolicy(
        {url_prefix: replacement.text for url_prefix, replacement in rewrites.items()},
        values.pop("offline", False),
    )
    return Settings(
        **values, source_overrides=_select_by_prefix(raw_settings, _SOURCE_PREFIX), network=network
    )


def _select_by_prefix(raw_settings: Mapping[str, RawSetting], prefix: str) -> dict[str, RawSetting]:
    """Return the items of `raw_settings` that are named `<prefix>.<key>`, by key."""
    return {
        name.partition(".")[2]: value
        for name, value in raw_settings.items()
        if name.partition(".")[0] == prefix
    }


def reject_unknown_names(
    raw_settings: Mapping[str, RawSetting], option_names: Collection[str]
) -> None:
    for name, value in raw_settings.items():
        if (
            name not in option_names
            and name not in NAMES
            and name.partition(".")[0] not in (_SOURCE_PREFIX, _REWRITE_PREFIX)
        ):
            raise BuildError(
                f"unknown option or setting '{name}'",
                value.location,
                suggest_name(name, [*option_names, *NAMES]),
            )


def load_project_config(path: Path) -> dict[str, dict[str, RawSetting]]:
    """Return the settings in the TOML file `path` by recipe name, or "" for all recipes."""
    if not path.exists():
        return {"": {}}
    import tomllib

    text = path.read_text(encoding="utf-8-sig")
    try:
        # Floats stay strings, so that version 1.10 does not become 1.1.
        table = tomllib.loads(text, parse_float=str).get("tool", {}).get("mlbuild", {})
    except tomllib.TOMLDecodeError as error:
        raise BuildError(str(error), Location(path.name)) from error

    def flatten_table(values: Mapping[str, Any], prefix: str = "") -> dict[str, RawSetting]:
        result: dict[str, RawSetting] = {}
        for key, value in values.items():
            if isinstance(value, dict):
                result |= flatten_table(value, f"{prefix}{key}.")
                continue
            key_match = re.compile(rf"^.*\b{re.escape(key)}[\"']? *=", re.M).search(
                text, max(text.find("tool.mlbuild"), 0)
            )
            location = Location(
                path.name, text.count("\n", 0, key_match.start()) + 1 if key_match else 0
            )
            items = value if isinstance(value, list) else [value]
            result[prefix + key] = RawSetting(",".join(map(format_value, items)), location)
        return result

    recipe_tables = {
        key: value
        for key, value in table.items()
        if isinstance(value, dict) and key not in (_SOURCE_PREFIX, _REWRITE_PREFIX)
    }
    shared_table = {key: value for key, value in table.items() if key not in recipe_tables}
    return {"": flatten_table(shared_table)} | {
        name: flatten_table(values) for name, values in recipe_tables.items()
    }
