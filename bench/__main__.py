"""`python -m bench NAME [options]` runs a comparison, and `python -m bench` lists them."""

import ast
import difflib
import importlib
import sys
from pathlib import Path

PROGRAM = "python -m bench"
HEADINGS = {"comparisons": "comparisons", "data": "data to prepare ahead, or else on first use"}


def commands(folder: str) -> dict[str, str]:
    """The first line of the docstring of each module that has a `main`. None is imported, since it may lack its packages."""
    found = {}
    for path in sorted(Path(__file__).with_name(folder).glob("[a-z]*.py")):
        module = ast.parse(path.read_bytes(), path)
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def listing() -> str:
    lines = [f"usage: {PROGRAM} NAME [options]"]
    for folder, heading in HEADINGS.items():
        lines += ["", f"{heading}:", *(f"  {name:<15} {summary}" for name, summary in commands(folder).items())]
    return "\n".join([*lines, "", f"`{PROGRAM} NAME --help` lists the options of one."])


def main(arguments: list[str]) -> int:
    name, *options = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(listing())
        return 0
    modules = {command: f"bench.{folder}.{command}" for folder in HEADINGS for command in commands(folder)}
    if name not in modules:
        hint = "".join(f" Did you mean `{nearest}`?" for nearest in difflib.get_close_matches(name, modules, n=1))
        print(f"No comparison is named `{name}`.{hint} `{PROGRAM}` lists them.", file=sys.stderr)
        return 2
    sys.argv = [f"{PROGRAM} {name}", *options]
    importlib.import_module(modules[name]).main()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
