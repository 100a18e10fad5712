"""The options of both hooks. A plugin has one table, whichever hooks are in use."""

from typing import Literal

import attrs

from xferkit import Size, option


@attrs.frozen(kw_only=True)
class Options:
    protocol: Literal["rdma", "tcp"] = option("rdma", help="What carries the bytes.")
    device: str = option("", help="RDMA devices, such as mlx5_0,mlx5_1. All of them if empty.")
    hostname: str | None = option(None, help="The address at which peers reach this process.")
    gpu: int | None = option(
        None, help="For pushes: the GPU that holds the pool. Host memory if unset."
    )
    master: str | None = option(None, help="For storage: HOST:PORT of mooncake_master.")
    segment_size: Size | None = option(
        None,
        help="For storage: memory that this process gives to the store. None if unset.",
        role="donation",
    )
