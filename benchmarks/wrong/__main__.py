import sys

from benchmarks.wrong import main

sys.exit(main())
