"""`python -m tynx.ort script.py`: run a program with tynx in ONNX Runtime's place."""

import os
import runpy
import sys

from tynx_onnx.ort import install

_USAGE = """usage: python -m tynx.ort script.py [arguments]
       python -m tynx.ort -m module [arguments]
       python -m tynx.ort -c code [arguments]

Runs the program with `import onnxruntime` giving tynx.ort."""


def main(words: list[str]) -> None:
    match words:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            install()
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            install()
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                print(f"tynx.ort: expected a script, but {script!r} is missing", file=sys.stderr)
                sys.exit(2)
            sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(script))
            install()
            runpy.run_path(script, run_name="__main__")
        case _:
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
