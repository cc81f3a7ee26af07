"""Each bench/NAME.py is a link to this file, which runs `python -m bench NAME` from any directory."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first on the path, where its modules would hide others of the same names.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [str(folder.parents[1]), *(entry for entry in sys.path if entry != str(folder))]
    from bench.__main__ import main

    sys.exit(main([Path(__file__).stem, *sys.argv[1:]]))
