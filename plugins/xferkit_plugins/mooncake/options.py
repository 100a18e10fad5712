"""The options of both hooks. A plugin has one table, whichever hooks are in use."""

from typing import Literal

import attrs

from xferkit import ConfigError, Size, option


@attrs.frozen(kw_only=True)
class Options:
    protocol: Literal["rdma", "tcp"] = option("rdma", help="What carries the bytes.")
    device: str = option("", help="RDMA devices, such as mlx5_0,mlx5_1. All of them if empty.")
    hostname: str | None = option(None, help="The address at which peers reach this process.")
    gpu: int | Literal["current"] | None = option(
        None, help='For pushes: the GPU that holds the pool, or "current". Host memory if unset.'
    )
    master: str | None = option(
        None, help="For storage: HOST:PORT of mooncake_master, or etcd://HOST:PORT for failover."
    )
    segment_size: Size | None = option(
        None,
        help="For storage: memory that this process gives to the store. None if unset.",
        role="donation",
    )
    replicas: int = option(1, help="For storage: how many holders get a copy of each record.")
    pin: Literal["none", "soft", "hard"] = option(
        "none", help="For storage: soft records are evicted after all others, and hard ones never."
    )

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.replicas <= 8:
            raise ConfigError(f"mooncake.replicas must be from 1 to 8, not {self.replicas}.")

    @property
    def devices(self) -> list[str]:
        """Mooncake itself would take a space for part of a name, and drop that device."""
        return self.device.replace(",", " ").split()
