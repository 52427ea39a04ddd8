"""Makes the garbage collector run less often in the processes that the tests start.

At its default rate it takes a sixth of the time of importing torch.
"""

import gc

gc.set_threshold(50_000, 20)
