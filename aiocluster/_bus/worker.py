"""A worker's end: `aiocluster.bus` and `aiocluster.state`."""

from .bus import Bus
from .end import End
from .state import State

end = End(
    "aiocluster.bus and aiocluster.state work only in a running worker. In the primary, use "
    "cluster.bus and cluster.state. In unit tests, use aiocluster.testing.local()."
)
bus = Bus(end)
state = State(end)
