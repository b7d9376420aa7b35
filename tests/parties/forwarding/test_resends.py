"""When a shuffler sends the in-flight round again."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from shufflefl_mq.parties.forwarding.service import ForwardingService


@pytest.mark.parametrize(("send_seconds", "expected_delays"), [(0, [30, 60, 120]), (3600, [3630, 7260, 14520])])
async def test_resend_delay_includes_the_sending_time_and_doubles(monkeypatch, send_seconds, expected_delays):
    clock, delays = SimpleNamespace(seconds=0.0), []

    async def send_round(_connection, _round_number):
        clock.seconds += send_seconds

    async def advance_clock(timeout_seconds):
        delays.append(timeout_seconds)
        clock.seconds += timeout_seconds
        if len(delays) == len(expected_delays):
            raise StopAsyncIteration

    service = SimpleNamespace(
        _changed=asyncio.Event(),
        _backlog=0,
        _poll_round=None,
        _call=AsyncMock(return_value=(None, 1)),
        _send_round=send_round,
        _erase_and_wait=advance_clock,
    )
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "get_running_loop", lambda: SimpleNamespace(time=lambda: clock.seconds))
        with pytest.raises(StopAsyncIteration):
            await ForwardingService._forward_rounds(service, None)
    assert delays == expected_delays
