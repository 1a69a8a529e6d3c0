import sys

from tests.habits.survey import main  # worker processes can import that module, but not this one

sys.exit(main())
