"""`python -m smalti.compat`: runs a script or a module with TileLang aliased."""

import os
import runpy
import sys

from smalti.compat import alias_tilelang

_USAGE = "usage: python -m smalti.compat (script.py | -m module) [arguments]"


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        sys.exit(_USAGE)
    alias_tilelang()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif os.path.exists(sys.argv[0]):
        script = os.path.abspath(sys.argv[0])
        sys.path[0] = os.path.dirname(script)
        runpy.run_path(script, run_name="__main__")
    else:
        sys.exit(f"smalti.compat: there is no file {sys.argv[0]}")


if __name__ == "__main__":
    main(sys.argv[1:])
