from xferkit.tools.cli import main

raise SystemExit(main())
