"""`python -m histovault`."""

from histovault.cli.main import main

raise SystemExit(main())
