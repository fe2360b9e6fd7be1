import sys

from tfdbg_cli.app.cli.entry import main

sys.exit(main())
