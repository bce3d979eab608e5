"""The description of an action: what its processes receive, and what its keys are made from."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, structs

from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.support import files
from doit_mlbuild.support.secrets import has_secret, redact_secrets

Key = dict[str, str]  # named parts, so that a rebuild can be explained


class Environment(Struct, frozen=True):
    variables: Mapping[str, str] = {}  # part of the key; values may contain placeholders
    placeholder_values: Mapping[str, str] = {}  # specific to this machine, so not part of the key
    # Cannot affect outputs, so not part of the key: proxies, the scheduler's and ccache's settings.
    unkeyed_variables: Mapping[str, str] = {}

    def extend_variables(self, additions: Mapping[str, str]) -> "Environment":
        """Return a copy where `additions` append to *FLAGS, prepend to *PATH, and set the rest."""
        variables = dict(self.variables)
        for name, value in additions.items():
            if variables.get(name) and name.endswith("FLAGS"):
                value = f"{variables[name]} {value}"
            elif variables.get(name) and name.endswith("PATH"):
                value = f"{value}:{variables[name]}"
            variables[name] = value
        unkeyed = {k: v for k, v in self.unkeyed_variables.items() if k not in additions}
        return Environment(variables, self.placeholder_values, unkeyed)

    def bind_placeholders(self, **values: str) -> "Environment":
        return structs.replace(self, placeholder_values={**self.placeholder_values, **values})

    def resolve_text(self, text: str) -> str:
        return placeholders.resolve_placeholders(text, self.placeholder_values)

    def resolve_variables(self) -> dict[str, str]:
        """Return the variables as a process receives them."""
        resolved = {name: self.resolve_text(value) for name, value in self.variables.items()}
        return {**resolved, **self.unkeyed_variables}


class ActionSpec(Struct, frozen=True):
    """Everything that determines a step's outputs, except the outputs of its `dependencies`."""

    inputs: Mapping[str, str] = {}  # parameters and file states, by description
    commands: Mapping[str, str | Sequence[str]] = {}  # by name: a bash script or an argument list
    environment: Environment = Environment()
    output_paths: Sequence[str] = ()  # relative to the project root
    version: int = 0  # filled in from `Step.version`

    def compute_cache_key(self) -> Key:
        """Return the parts that determine the outputs' content, for the package cache."""
        key = {"the implementation version": str(self.version), **self.inputs}
        key |= prefix_names("variable", self.environment.variables)
        for name, command in self.commands.items():
            if isinstance(command, str):
                key[f"the {name} script"] = command
                continue
            options = dict(argument.partition("=")[::2] for argument in command)
            key |= prefix_names("argument", options)
            key[f"the {name} command"] = files.digest_value(command)
        return key

    def compute_local_key(self) -> Key:
        """Return the cache key plus the output paths. The step reruns when any part changes."""
        key = self.compute_cache_key() | {"the output path": " ".join(self.output_paths)}
        # The key is stored, so it holds only the digest of a value with a secret.
        return {
            redact_secrets(k): files.digest_value(v) if has_secret(v) else v for k, v in key.items()
        }

    def run_command(
        self,
        name: str,
        cwd: Path,
        runner: CommandRunner,
        launcher_variables: Mapping[str, str] = {},
        *,
        trace: bool = True,
    ) -> None:
        """Run `commands[name]`. `launcher_variables` connect it to the job scheduler and ccache."""
        command = self.commands[name]
        if isinstance(command, str):
            arguments = process.create_script_command(
                placeholders.convert_to_shell_variables(command)
            )
        else:
            arguments = list(map(self.environment.resolve_text, command))
        env = {**self.environment.resolve_variables(), **launcher_variables}
        runner.run_command(arguments, cwd, env, trace=trace)


def prefix_names(prefix: str, values: Mapping[str, str]) -> Key:
    return {f"{prefix} {name}": value for name, value in values.items()}
