"""Paste the modules of runtime/ into the scripts that use them.

    python tools/sync.py
    python tools/sync.py sac_continuous.py

Given a script, first copy the definitions that it shares with other scripts, such as Normalizer, over theirs.
"""

import argparse
import ast
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RUNTIME_MARKER = "# ==== Generated runtime"
HEADER = f"""{RUNTIME_MARKER} {"=" * 95}
# tools/sync.py pastes the rest of this file from runtime/. In a copy of the script, edit it like any other code.
#
"""
ENTRY_POINT = """if __name__ == "__main__" and "__file__" in globals():  # a notebook cell has no __file__
    run_cli(Args, train)
"""

# The modules of runtime/, in reading order.
MODULE_NAMES = [
    "interfaces",
    "arguments",
    "devices",
    "cpu_threads",
    "seeding",
    "env_builder",
    "envs",
    "discrete_actions",
    "episode_history",
    "sub_envs",
    "vector_envs",
    "native_batches",
    "goal_envs",
    "extra_rewards",
    "outliers",
    "outlier_reports",
    "checkpoint_files",
    "serialization",
    "attributes",
    "optimizers",
    "checkpoints",
    "progress",
    "run_directory",
    "run_store",
    "forks",
    "signals",
    "metrics",
    "evaluation",
    "compilation",
    "cuda_graphs",
    "run",
    "ranks",
]

# Top-level names that each script defines in its own way. Scripts that have any other name share its text.
UNSHARED_NAMES = {"Args", "PRESETS", "ALGORITHM", "SCRIPT", "Agent", "train", "validate_args"}

# Shared names that have several variants. The scripts in one group agree, and so do those in no group.
VARIANT_GROUPS = {
    "build_mlp": ["td3_continuous sac_continuous sac_elegant_ttur", "xqc_continuous", "ppo_clip"],
    "Batch": ["dqn_discrete", "ppo_clip"],
    "Actor": ["sac_continuous sac_elegant_ttur", "xqc_continuous", "ppo_clip"],
    "Critic": [
        "dqn_discrete",
        "ddpg_continuous",
        "td3_continuous sac_continuous",
        "xqc_continuous",
        "sac_elegant_ttur",
        "ppo_clip",
    ],
    "td_target": ["dqn_discrete", "td3_continuous", "sac_continuous sac_elegant_ttur", "xqc_continuous", "ddpg_her"],
    "critic_loss": ["dqn_discrete", "td3_continuous sac_continuous", "xqc_continuous", "sac_elegant_ttur", "ppo_clip"],
    "actor_loss": ["td3_continuous", "sac_continuous", "xqc_continuous", "sac_elegant_ttur", "ppo_clip", "ddpg_her"],
    "take_gradient_step": ["sac_elegant_ttur ppo_clip", "ddpg_her"],
    "make_env": ["dqn_discrete", "ppo_clip", "ddpg_her"],
    "load_agent": ["dqn_discrete", "ppo_clip"],
}


class RuntimeModule(NamedTuple):
    summary: str  # its docstring
    imports: set[str]  # its import statements, without those of other runtime modules
    dependencies: set[str]  # the runtime modules that it imports
    body: str


class Difference(NamedTuple):
    path: Path
    name: str
    actual: str
    expected: str


def read_runtime_module(name: str) -> RuntimeModule:
    source = (ROOT / "runtime" / f"{name}.py").read_text("utf-8")
    tree = ast.parse(source)
    import_nodes = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = set()
    dependencies = set()
    for node in import_nodes:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("runtime."):
            dependencies.add(str(node.module).removeprefix("runtime."))
        else:
            imports.add(ast.unparse(node))
    body = "\n".join(source.split("\n")[import_nodes[-1].end_lineno :]).strip()
    return RuntimeModule(str(ast.get_docstring(tree)), imports, dependencies, body)


def select_runtime_modules(script_source: str) -> dict[str, RuntimeModule]:
    """Return the modules that define a name which `script_source` reads, and their dependencies."""
    modules = {name: read_runtime_module(name) for name in MODULE_NAMES}
    used_names = {node.id for node in ast.walk(ast.parse(script_source)) if isinstance(node, ast.Name)}
    pending = {name for name, module in modules.items() if used_names & get_definitions(module.body).keys()}
    selected = set()
    while pending:
        selected |= pending
        pending = {dependency for name in pending for dependency in modules[name].dependencies} - selected
    return {name: module for name, module in modules.items() if name in selected}


def sort_imports(statements: set[str]) -> str:
    command = [sys.executable, "-m", "ruff", "check", "--quiet", "--select=I", "--fix-only", "-"]
    source = "\n".join(sorted(statements)) + "\n"
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True, cwd=ROOT).stdout


def generate_script(source: str) -> str:
    """Return `source` with everything from RUNTIME_MARKER on generated again."""
    own_source, marker, _ = source.partition(RUNTIME_MARKER)
    if not marker:
        raise SystemExit(f"A script has no line that starts with: {RUNTIME_MARKER}")
    modules = select_runtime_modules(own_source)
    contents = "".join(f"#   {name:<18}{module.summary}\n" for name, module in modules.items())
    imports = sort_imports({statement for module in modules.values() for statement in module.imports})
    sections = [f"{HEADER}{contents}#\n# ruff: noqa: E402, F811\n{imports.rstrip()}"]
    sections += [f"# ---- {name}: {module.summary}\n{module.body}" for name, module in modules.items()]
    return own_source + "\n\n\n".join([*sections, ENTRY_POINT])


def get_definitions(source: str) -> dict[str, str]:
    """Return the text of each top-level function, class and assignment before the runtime, with its decorators."""
    source = source.partition(RUNTIME_MARKER)[0]
    lines = source.splitlines(keepends=True)
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            definitions[node.name] = "".join(lines[first_line - 1 : node.end_lineno])
        elif isinstance(node, ast.Assign):
            definitions[ast.unparse(node.targets[0])] = "".join(lines[node.lineno - 1 : node.end_lineno])
    return definitions


def find_differences(script_path: Path) -> Iterator[Difference]:
    """Yield each definition of another script that should equal this script's, and does not."""
    expected = get_definitions(script_path.read_text("utf-8"))
    for path in sorted(script_path.parent.glob("*.py")):
        for name, text in get_definitions(path.read_text("utf-8")).items():
            groups = [group.split() for group in VARIANT_GROUPS.get(name, [])]
            is_same_variant = all((script_path.stem in group) == (path.stem in group) for group in groups)
            if name in expected and name not in UNSHARED_NAMES and is_same_variant and text != expected[name]:
                yield Difference(path, name, text, expected[name])


def copy_shared_definitions(script_path: Path) -> None:
    for path, name, actual, expected in list(find_differences(script_path)):
        path.write_text(path.read_text("utf-8").replace("\n" + actual, "\n" + expected), "utf-8", newline="\n")
        print(f"{path.name}: {name}")


def paste_runtime(directory: Path) -> None:
    for path in sorted(directory.glob("*.py")):
        source = path.read_text("utf-8")
        generated_source = generate_script(source)
        if generated_source != source:
            path.write_text(generated_source, "utf-8", newline="\n")
            print(f"{path.name}: runtime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", nargs="?", choices=sorted(path.name for path in ROOT.glob("*.py")))
    if script_name := parser.parse_args().script:
        copy_shared_definitions(ROOT / script_name)
    paste_runtime(ROOT)


if __name__ == "__main__":
    main()
