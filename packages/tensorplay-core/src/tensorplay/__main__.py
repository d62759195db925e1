"""``python -m tensorplay``."""

import sys

from tensorplay._cli import main

if __name__ == "__main__":
    sys.exit(main())
