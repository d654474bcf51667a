import sys

from latentia._cli import main

sys.exit(main())
