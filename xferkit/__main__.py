from xferkit.cli import main

raise SystemExit(main())
