import gc
import sys

from .cli import main

status = main()
gc.freeze()  # or leaving would spend half a second on collecting torch's objects
sys.exit(status)
