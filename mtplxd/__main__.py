import sys

from mtplxd.cli import main

sys.exit(main())
