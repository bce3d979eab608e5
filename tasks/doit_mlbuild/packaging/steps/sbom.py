"""The sbom step: write a CycloneDX 1.6 document of a package's sources, changes and tools.

It has no timestamp or serial number, so the same build gives the same bytes.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import Step, StepResult
from doit_mlbuild.packaging.metadata import Metadata, create_metadata
from doit_mlbuild.packaging.steps.package import PackageStep
from doit_mlbuild.recipe.model import format_value
from doit_mlbuild.source.component import Component
from doit_mlbuild.source.steps.fetch import FetchStep
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.secrets import redact_secrets


class Provenance:
    """The part of the document that all packages of a variant share."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @cached_property
    def sources(self) -> list[Component]:
        steps = self._backend.source.get_dependencies()
        return [step.create_component() for step in steps if isinstance(step, FetchStep)]

    @cached_property
    def tools(self) -> list[Component]:
        return self._backend.toolchain.list_components()

    @cached_property
    def digest(self) -> str:
        return files.digest_value([self.sources, self.tools, list(self.iterate_properties())])

    def iterate_properties(self) -> Iterator[tuple[str, str]]:
        """Yield the options, the architectures, and each source change in the order applied."""
        config, source = self._backend.config, self._backend.source
        for name, value in (config.options | {"symbols": config.settings.symbols}).items():
            yield f"option:{name}", format_value(value)
        for name, architectures in self._backend.toolchain.tools.architectures.items():
            yield from ((f"{name}-architecture", each) for each in architectures)
        for step in source.stack.transforms:
            if step.result.value.files:
                yield step.kind, f"{step.description} sha256:{step.result.value.text_digest}"
        for path, state in sorted(source.result.value.items()):
            kind = "link to " if manifest.is_link(state) else "sha256:"
            yield (
                "unsaved-edit",
                f"{path} {kind + manifest.get_value(state) if state else 'deleted'}",
            )


class SbomStep(Step[None]):
    kind = "sbom"

    def __init__(self, package: PackageStep, provenance: Provenance) -> None:
        self._package, self._provenance = package, provenance
        self._relative_path = f"dist/{package.stem}.cdx.json"
        super().__init__(package, package.package_name, f"Write {self._relative_path}", [package])

    def get_target_paths(self) -> list[Path]:
        return [self.workspace.root / self._relative_path]

    @cached_property
    def metadata(self) -> Metadata:
        return create_metadata(self.config, self._package.package_name, self._package.spec)

    def describe_action(self) -> ActionSpec:
        return ActionSpec(
            {
                "the package's metadata": files.digest_value(self.metadata),
                "the package's provenance": self._provenance.digest,
            },
            output_paths=[self._relative_path],
        )

    def execute_action(self, action: ActionSpec) -> StepResult[None]:
        (path,) = self.get_target_paths()
        with self.workspace.write_artifact(self.name, path) as output:
            output.write(json.dumps(self._create_document(), indent=1).encode() + b"\n")
        return self.create_file_result(path, None)

    def _create_document(self) -> dict[str, Any]:
        package, provenance = self.metadata, self._provenance
        sha256 = manifest.get_value(*self._package.result.outputs.values())
        root_component = _encode_component(
            Component(package.name, package.full_version, "", {"sha256": sha256} if sha256 else {}),
            "library",
        ) | {
            "description": package.summary,
            "properties": _encode_properties(provenance.iterate_properties()),
        }
        if package.license:
            root_component["licenses"] = [{"license": {"name": package.license}}]
        if package.homepage:
            root_component["externalReferences"] = [
                {"type": "website", "url": quote(redact_secrets(package.homepage), safe=":/#")}
            ]
        return {
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {
                "component": root_component,
                "tools": {
                    "components": [
                        _encode_component(tool, "application") for tool in provenance.tools
                    ]
                },
            },
            "components": [
                *(_encode_component(source, "library") for source in provenance.sources),
                *(
                    {
                        "type": "library",
                        "name": name,
                        "properties": _encode_properties([("provided-by", "the user")]),
                    }
                    for name in self._package.result.value.external_libraries
                ),
            ],
        }


def _encode_component(component: Component, component_type: str) -> dict[str, Any]:
    fields = {
        "type": component_type,
        "name": component.name,
        "version": component.version,
        "hashes": [
            {"alg": f"SHA-{algorithm.removeprefix('sha')}", "content": digest}
            for algorithm, digest in sorted(component.hashes.items())
        ],
        "properties": _encode_properties(
            [("origin", component.origin)] if component.origin else []
        ),
    }
    return {key: value for key, value in fields.items() if value}


def _encode_properties(properties: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [
        {"name": f"mlbuild:{name}", "value": redact_secrets(value)} for name, value in properties
    ]
