import sys

from cgen.cli.commands import main

sys.exit(main())
