from qpipe.cli.main import main

raise SystemExit(main())
