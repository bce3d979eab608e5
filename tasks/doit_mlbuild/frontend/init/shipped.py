"""Copy the recipes that ship with the plugin into a project."""

from collections.abc import Mapping
from pathlib import Path

from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, suggest_name

_PACKAGE = Path(__file__).parents[2]
# The parent of the shipped configs/: in the wheel, or in an editable checkout.
_SHIPPED_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
DODO_IMPORT = "from doit_mlbuild import DOIT_CONFIG, task_mlbuild"
_PROJECT_FILES = {
    "dodo.py": f"{DODO_IMPORT}  # noqa: F401\n".encode(),
    ".gitignore": b"/work/\n/dist/\n/.doit.db*\n__pycache__/\n",
}


def list_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED_ROOT.glob("configs/*.yaml"))


def copy_recipes(names: list[str], project_root: Path) -> list[str]:
    """Copy the recipes in `names`, or all if it is empty. Return the paths that already differ."""
    contents: dict[str, bytes] = {}
    for name in names or list_recipes():
        if name not in list_recipes():
            raise BuildError(
                f"no recipe named '{name}' is shipped",
                hint=f"{suggest_name(name, list_recipes())} "
                "To create a recipe for another project, pass its URL or directory.",
            )
        for pattern in ("configs/{}.yaml", "configs/{}.lock", "configs/{}/**/*", "patches/{}/**/*"):
            contents |= {
                str(path.relative_to(_SHIPPED_ROOT)): path.read_bytes()
                for path in _SHIPPED_ROOT.glob(pattern.format(name))
                if path.is_file() and path.suffix != ".pyc"
            }
    return write_missing_files(contents, project_root)


def write_missing_files(contents: Mapping[str, bytes], project_root: Path) -> list[str]:
    """Write `contents`, dodo.py and .gitignore under `project_root`, overwriting nothing.

    Return the paths in `contents` that already exist with different content.
    """
    for path, content in {**_PROJECT_FILES, **contents}.items():
        if not (project_root / path).exists():
            files.write_bytes(project_root / path, content)
    return [path for path in contents if (project_root / path).read_bytes() != contents[path]]
