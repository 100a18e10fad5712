"""Quantities, for people."""


def show_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes} bytes"


def show_speed(nbytes: int, seconds: float) -> str:
    rate = nbytes / seconds
    return f"{rate / 1e9:.2f} GB/s" if rate >= 1e8 else f"{rate / 1e6:.1f} MB/s"


def show_time(seconds: float) -> str:
    if seconds >= 0.01:
        return f"{seconds * 1e3:,.0f} ms"
    if seconds >= 1e-5:
        return f"{seconds * 1e6:,.0f} µs"
    return f"{seconds * 1e6:.1f} µs"
