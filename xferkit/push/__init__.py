"""Reserve, write, notify.

`sender` and `receiver` are the protocol: tables with no sockets, threads or clock. `sending` and
`receiving` drive them, and `pushes` is what a connector holds.
"""
