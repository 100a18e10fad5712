from tests.push.conftest import (  # noqa: F401  The transports' tests share the pushes' fixtures.
    clock,
    config,
    connect,
    fork,
    new_network,
    nursery,
    rx,
    start,
    transport,
    tx,
    unused_address,
)
