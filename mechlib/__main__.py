"""`python -m mechlib`."""

from mechlib.cli import main

raise SystemExit(main())
