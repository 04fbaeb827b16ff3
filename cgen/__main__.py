import sys

from cgen.cli import main

sys.exit(main())
