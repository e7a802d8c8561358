"""`python -m tynx`."""

from tynx._cli import main

raise SystemExit(main())
