"""`python -m smalti` is the `smalti` command."""

import sys

from smalti._cli import main

if __name__ == "__main__":
    sys.exit(main())
