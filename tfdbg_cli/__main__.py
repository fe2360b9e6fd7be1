import sys

from tfdbg_cli.app.cli import main

sys.exit(main())
