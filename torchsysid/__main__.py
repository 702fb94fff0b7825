"""`python -m torchsysid`."""

from torchsysid.cli import main

raise SystemExit(main())
