"""Runs the dashboard as `python -m mtplx_tui`."""

import sys

from mtplx_tui.cli import main

sys.exit(main())
