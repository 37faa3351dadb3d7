"""Benchmarks the import of one long session log."""

import shutil
from compression import zstd
from functools import partial
from itertools import batched, count, islice

from benchmarks.inputs import CALL_GENERATORS, generate_log_lines, generate_realistic_call
from benchmarks.measurement import Measurement, Target
from benchmarks.processes import measure_cli_peak_memory, start_server, time_cli, time_reference

_EVENTS_PER_FRAME = 3
_MAX_NODE_STRING_LENGTH = 0x1FFFFFE8


def run_benchmarks(context):
    """Yield the measurements of this group."""
    event_count = context.scale_count(100_000)
    for shape in context.shapes:
        yield from _measure_log(context, shape, shape, event_count, CALL_GENERATORS[shape])
    if "realistic" in context.shapes:
        generate_call = partial(generate_realistic_call, result_chars=10_000)
        yield from _measure_log(context, "10 kB results", "realistic", event_count // 5, generate_call)


def _measure_log(context, label, shape, event_count, generate_call):
    random, store = context.create_random("import", label), context.get_store("home")
    jsonl_log, zstd_log, tiny_log = (context.directory / name for name in ("log.jsonl", "log.jsonl.zstd", "tiny.jsonl"))
    tiny_log.write_bytes(b"".join(generate_log_lines(random, [generate_call(random)], shape)))
    lines = islice(generate_log_lines(random, (generate_call(random) for _ in count()), shape), event_count + 1)
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: True})
    with jsonl_log.open("wb") as jsonl_file, zstd_log.open("wb") as zstd_file:
        for frame in map(b"".join, batched(lines, _EVENTS_PER_FRAME, strict=False)):
            jsonl_file.write(frame)
            zstd_file.write(compressor.compress(frame, compressor.FLUSH_FRAME))

    def time_import(log):
        shutil.rmtree(store.root, ignore_errors=True)
        return time_cli(store, "import", log, "--json")

    startup_ms, jsonl_ms, zstd_ms, reference_ms = context.measure_medians(
        *(partial(time_import, log) for log in (tiny_log, jsonl_log, zstd_log)),
        lambda: time_reference("capture", jsonl_log) if jsonl_log.stat().st_size < _MAX_NODE_STRING_LENGTH else None,
    )
    for log_format, log, total_ms in (("JSONL", jsonl_log, jsonl_ms), ("zstd", zstd_log, zstd_ms)):
        name = f"Import {event_count:,} events, {label}, {log.stat().st_size / 1e6:,.1f} MB of {log_format}"
        if context.scale < 1:  # Start-up dominates, so the difference would be noise.
            yield Measurement(f"{name}: CLI process", total_ms, reference_ms)
        else:
            yield Measurement(f"{name}: CLI excluding start-up", total_ms - startup_ms, reference_ms, Target(1, 2))
    empty_store = context.get_store(f"peak {label}")
    yield measure_cli_peak_memory(f"Peak memory of that import, {label}", empty_store, "import", zstd_log)
    if context.scale <= 1:
        with start_server(context.get_store(label)) as server:
            yield server.measure_max_latency(f"an import, {label}", "import?name=log.jsonl.zstd", zstd_log.read_bytes())
