"""Makes `pip install ./python` build the project in the repository's root, which has the program's source."""

import os

from setuptools.build_meta import *

os.chdir(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
