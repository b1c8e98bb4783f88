"""`python -m balancing`."""

import sys

from balancing.cli import main

if __name__ == "__main__":
    sys.exit(main())
