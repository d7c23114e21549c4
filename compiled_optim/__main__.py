import sys

from compiled_optim.tool.cli import main

if __name__ == "__main__":
    sys.exit(main())
