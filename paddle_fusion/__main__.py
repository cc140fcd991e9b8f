import sys

from paddle_fusion.cli import main

sys.exit(main())
