import sys

from mtplx_tui.cli import main

sys.exit(main())
