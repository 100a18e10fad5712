"""A stand-in for staging that packs on its device. It takes CPU values, and uses the reference
codec. What it queues runs in order on one thread, which a test can hold through `device.link`."""

import concurrent.futures
import struct
import threading
import types

import xferkit
from xferkit.staging.packed import _unpack_section, code_for
from xferkit.staging.sections import MAX_SECTIONS, SECTION_BYTES

TRAITS = xferkit.Traits(capabilities=(xferkit.Queueing, xferkit.Packing))

# `after_measuring` is called on the device's thread.
device = types.SimpleNamespace(link=threading.Event(), after_measuring=None)
device.link.set()


def read(slot):
    return b"".join(run.view for run in slot.runs)


def slot_with(data):
    return xferkit.Region(bytearray(data) + b"\0").slot(0, len(data))


def spans(sections):
    ends = struct.unpack_from(f"<{MAX_SECTIONS}I", sections)
    return [(start, end) for start, end in zip((0, *ends), ends, strict=False) if start < end]


class Copy:
    def __init__(self, staging, work):
        self._staging, self._work, self._queued = staging, work, []

    def start(self):
        self._queued.append(self._staging.queue(self._work))

    def run(self):
        self.start()
        self._queued[-1].result(60)

    def query(self):
        return all(future.done() for future in self._queued)

    def checksums(self):
        return self._queued[-1].result(0)


class Unpacking(Copy):
    def __init__(self, staging, pieces, sections):
        super().__init__(staging, None)
        self._pieces, self._sections, self._results = pieces, sections, list(sections)
        self._stop = 0

    def start(self):
        self.start_sections(MAX_SECTIONS)

    def start_sections(self, stop):
        numbers, self._stop = range(self._stop, stop), stop
        self._queued.append(self._staging.queue(lambda: self._unpack(numbers)))

    def _unpack(self, numbers):
        pieces = self._pieces
        for place, table in enumerate(self._sections):
            stored, checksums = read(pieces.slot(place, table.nbytes)), table[4 * MAX_SECTIONS :]
            parts = {n: stored[a:b] for n, (a, b) in enumerate(spans(table)) if n in numbers}
            if any(
                struct.pack("<Q", xferkit.checksum(part)) != checksums[8 * n : 8 * n + 8]
                for n, part in parts.items()
            ):
                self._results[place] = None
                continue
            value = pieces.values[place]
            for number, part in parts.items():
                at = number * SECTION_BYTES
                raw = slot_with(bytes(min(pieces.sizes[place] - at, SECTION_BYTES)))
                try:
                    _unpack_section(memoryview(part), code_for(value.dtype), raw.tensor.numpy())
                except xferkit.TransferError:
                    continue
                self._staging.scatter([xferkit.Piece(value, pieces.starts[place] + at, raw)])
        return self._results


class Staging:
    device_type = "cpu"

    def __init__(self):
        host = xferkit.open_plugin("staging", "host")
        self.gather, self.scatter, self.fence = host.gather, host.scatter, host.fence
        self.register, self.unregister = host.register, host.unregister
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def close(self):
        self._thread.shutdown()

    def queue(self, work):
        return self._thread.submit(lambda: device.link.wait(60) and work())

    def prepare(self, values):
        pass

    def mark(self, _):
        reached = self._thread.submit(lambda: None)
        return types.SimpleNamespace(query=reached.done, hold_stream=lambda: reached.result(60))

    def plan_gather(self, pieces):
        def put(place):
            data = self._flat(pieces, place)
            xferkit.copy_slot(pieces.slot(place, len(data)), slot_with(data))
            return xferkit.checksum(data)

        return Copy(self, lambda: list(map(put, range(len(pieces)))))

    def plan_scatter(self, pieces, checksums):
        def take(piece, expected):
            if (found := xferkit.checksum(data := read(piece.slot))) == expected:
                self.scatter([piece._replace(slot=slot_with(data))])
            return found

        return Copy(self, lambda: list(map(take, pieces, checksums)))

    def plan_measure(self, pieces):
        def measure():
            tables = [xferkit.Sections.of(self._packed(pieces, at)) for at in range(len(pieces))]
            if device.after_measuring:
                device.after_measuring()
            return tables

        return Copy(self, measure) if code_for(pieces.values[0].dtype) else None

    def plan_pack(self, pieces, measured):
        def put(place, table):
            rooms = [end - start for start, end in spans(table)]
            parts = self._packed(pieces, place)
            if any(len(part) > room for part, room in zip(parts, rooms, strict=True)):
                return None
            parts = [part.ljust(room, b"\0") for part, room in zip(parts, rooms, strict=True)]
            xferkit.copy_slot(pieces.slot(place, table.nbytes), slot_with(b"".join(parts)))
            return xferkit.Sections.of(parts)

        return Copy(self, lambda: list(map(put, range(len(pieces)), measured)))

    def plan_unpack(self, pieces, sections):
        return Unpacking(self, pieces, sections) if code_for(pieces.values[0].dtype) else None

    def _flat(self, pieces, place):
        slot = slot_with(bytes(pieces.sizes[place]))
        self.gather([xferkit.Piece(pieces.values[place], pieces.starts[place], slot)])
        return slot.view

    def _packed(self, pieces, place):
        return xferkit.pack(self._flat(pieces, place), pieces.values[place].dtype)


@xferkit.hookimpl
def xferkit_staging():
    return Staging()
