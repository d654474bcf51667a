import sys

from latentia._tools.cli import main

sys.exit(main())
