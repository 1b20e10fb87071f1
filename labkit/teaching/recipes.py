"""Research variants of the scripts. Each is a list of edits in recipes.toml, and docs/cookbook.md explains it."""

import difflib
import tomllib
from pathlib import Path
from typing import NamedTuple

from labkit.source.patching import patch_script
from labkit.source.scripts import read_script

RUNTIME_MARKER = "# ==== Generated runtime"


class Recipe(NamedTuple):
    script: str
    description: str
    expect: list[str]  # the deliberate changes, as arguments of `check --expect`
    edits: list[list[str]]
    runtime: str | None = None  # another script, whose generated runtime the edits need

    def build_source(self) -> str:
        source = patch_script(self.script, *self.edits)
        if self.runtime is None:
            return source
        _, marker, runtime = read_script(self.runtime).partition(RUNTIME_MARKER)
        return source.partition(RUNTIME_MARKER)[0] + marker + runtime

    def format_diff(self, new_file_name: str) -> str:
        old_lines = read_script(self.script).splitlines(keepends=True)
        new_lines = patch_script(self.script, *self.edits).splitlines(keepends=True)
        return "".join(difflib.unified_diff(old_lines, new_lines, f"{self.script}.py", new_file_name, n=2))


def load_recipes() -> dict[str, Recipe]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Recipe(**fields) for name, fields in table.items()}
