from xferkit.prefix.geometry import Geometry
from xferkit.prefix.groups import Group, GroupKind
from xferkit.prefix.shards import Topology

BLOCK = 16


def geometry(tp=1):
    """Two layers of full attention with two heads, in blocks that are small enough for spans."""
    topology = Topology(tp, ((("first", "second"),),), (2,))
    return Geometry([Group(GroupKind.FULL, BLOCK, True)], topology, [1024], lambda *_: 0)
