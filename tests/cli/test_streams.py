import asyncio
import itertools
import threading

import pytest

from rerankq.cli import files
from tests.support.helpers import eventually


async def test_reading_runs_only_a_little_ahead():
    taken = []
    reading = files.read_on_thread(taken.append(number) or number for number in itertools.count())
    assert await anext(reading) == 0
    await eventually(lambda: len(taken) > files.READ_AHEAD)
    await asyncio.sleep(0.05)
    assert len(taken) <= files.READ_AHEAD + 2


async def test_a_failure_to_read_comes_after_what_was_read():
    reading = files.read_on_thread(1 // number for number in (1, 0))
    assert await anext(reading) == 1
    with pytest.raises(ZeroDivisionError):
        await anext(reading)


async def test_a_slow_reader_holds_up_the_writer_and_gets_every_line_in_a_few_writes(monkeypatch):
    writes, is_reading, accepted = [], threading.Event(), []
    monkeypatch.setattr(files, "_write", lambda data: is_reading.wait(60) and writes.append(data))

    async def write_many():
        output = files.LineWriter()
        for number in range(1000):
            await output.write(b"%d" % number)
            accepted.append(number)
        await output.flush()

    writing = asyncio.create_task(write_many())
    await asyncio.sleep(0.05)
    assert 0 < len(accepted) <= 2 * files.WRITE_BEHIND
    is_reading.set()
    await writing
    assert b"".join(writes).split() == [b"%d" % number for number in range(1000)]
    assert len(writes) < 50
