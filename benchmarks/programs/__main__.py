import sys

from benchmarks.programs import main

sys.exit(main())
