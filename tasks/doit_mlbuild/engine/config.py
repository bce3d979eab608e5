"""The immutable configuration of one variant of one recipe."""

import os
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.recipe.model import Recipe, Source, Value
from doit_mlbuild.recipe.settings import Settings


class VariantConfig(Struct, frozen=True):
    name: str
    recipe: Recipe  # expanded with this variant's option values
    recipe_path: Path
    options: dict[str, Value]
    settings: Settings
    recipe_ctime_ns: int  # from before the recipe was read

    @property
    def arch(self) -> str:
        return self.recipe.build.cross.arch if self.recipe.build.cross else os.uname().machine

    @property
    def patches_dir(self) -> Path:
        return self.recipe_path.parents[1] / "patches" / self.recipe.name

    @property
    def tool_downloads(self) -> tuple[Source, ...]:
        toolchain = self.recipe.toolchain
        return toolchain.downloads if toolchain and self.settings.toolchain != "system" else ()
