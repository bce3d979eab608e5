"""The Make backend: the script backend with generated scripts."""

from collections.abc import Iterable

from doit_mlbuild.backends.script import ScriptBackend
from doit_mlbuild.recipe import model, placeholders


class MakeBackend(ScriptBackend):
    programs = ("make",)
    conda_packages = ("make", "ccache")
    section: model.Make

    def get_scripts(self) -> dict[str, str]:
        section = self.section
        arguments = _quote_words(["-C", section.directory, *section.args])
        make = f'make -j"$JOBS" PREFIX="$PREFIX" prefix="$PREFIX" {arguments}'
        install = f'{make} DESTDIR="$DESTDIR" -- {_quote_words(section.install)}'
        return {
            "build": f"{make} -- {_quote_words(section.targets)}",
            "install": install if section.install else "",
        }


def _quote_words(words: Iterable[str]) -> str:
    return " ".join(map(placeholders.quote_shell_word, words))
