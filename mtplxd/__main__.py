"""Runs the command as `python -m mtplxd`."""

import sys

from mtplxd.cli import main

sys.exit(main())
