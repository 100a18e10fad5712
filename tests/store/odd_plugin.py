"""A plugin for a helper process, whose figures are not of the types that the contract names."""

import xferkit

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Reporting,), helper=True)


class Storage:
    def contains(self, names):
        return [None] * len(names)

    def stats(self):
        return {"connected": True, "server": None}

    def close(self):
        pass


@xferkit.hookimpl
def xferkit_storage():
    return Storage()
