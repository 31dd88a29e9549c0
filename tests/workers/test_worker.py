import pytest

from tests.router.core.clusters import expected_output, record
from tests.workers.benches import Bench, deliver_one, start_hand_off
from workers.engine.interface import EngineError
from workers.request import Key, Rank
from workers.settings import Role
from workers.wire import messages as wire

KEY = Key("request", 1)


def test_a_reservation_holds_cells_and_lapses_unless_it_is_renewed():
    bench = Bench(lease_s=10)
    bench.run(wire.Reserve(KEY, record(40), Rank()))
    bench.now = 9
    bench.run(wire.Renew((KEY, Key("unknown", 1))))
    bench.now = 18
    bench.run()
    load = bench.worker.load()
    assert (load.reserved, load.running, load.kv_used, bench.engine.occupied_cells) == (1, 0, 41, 0)

    bench.now = bench.worker.next_deadline_s()
    bench.run()
    assert (bench.now, bench.events(wire.Expired)) == (19, [wire.Expired(KEY)])
    assert (bench.reports[-1].load.kv_used, bench.worker.next_deadline_s()) == (0, None)


def test_kv_that_nobody_acknowledges_is_held_for_one_lease_from_the_last_answer():
    sender, receiver = Bench(lease_s=10), Bench()
    start_hand_off(sender, receiver, record(64))
    sender.now = 9
    deliver_one(sender, receiver)
    assert sender.worker.next_deadline_s() == 19

    sender.now = 19
    sender.run()
    assert len(sender.events(wire.HandOffFailed)) == 1
    assert sender.reports[-1].load.kv_used == 0


def test_a_take_over_computes_only_what_has_not_arrived():
    sender, receiver, request = Bench(), Bench(), record(80, 5)
    key = start_hand_off(sender, receiver, request)
    deliver_one(sender, receiver)
    receiver.run(wire.TakeOver(key, tuple(sender.tokens())))
    assert sender.tokens() + receiver.tokens() == expected_output(request)
    assert receiver.worker.load().prompt_tokens_computed == 80 - 32


def test_a_take_over_that_comes_after_the_last_range_changes_nothing():
    sender, receiver, request = Bench(), Bench(), record(20, 5)
    key = start_hand_off(sender, receiver, request)
    deliver_one(sender, receiver)
    receiver.run(wire.TakeOver(key, ()))
    assert receiver.tokens() == expected_output(request)


def test_repeated_and_late_commands_do_no_harm():
    bench, request = Bench(), record(20, 5)
    start = wire.Start(KEY, request, Rank())
    bench.run(start, start, wire.Cancel(Key("request", 0)))
    bench.run(wire.Cancel(KEY), wire.TakeOver(KEY, ()))
    assert bench.tokens() == expected_output(request)


def test_joining_anew_drops_the_orphans_and_keeps_the_cache():
    bench = Bench()
    bench.worker.handle(wire.Start(KEY, record(64, 100), Rank()))
    bench.worker.handle(wire.Reserve(Key("other", 1), record(), Rank()))
    bench.worker.step()
    joined = bench.worker.join(bench.worker.profile("decode-0", Role.DECODE, "", 1, "", "model"))
    assert (joined.load.kv_used, joined.load.kv_cached, len(joined.blocks)) == (0, 32, 2)

    bench.reports.clear()
    bench.run()
    assert not any(report.tokens or report.events for report in bench.reports)


def test_an_idle_worker_has_nothing_to_wake_for():
    bench = Bench()
    bench.run(wire.Start(KEY, record(), Rank()))
    bench.reports.clear()
    assert (bench.worker.step(), bench.worker.next_deadline_s(), bench.reports) == (False, None, [])


def test_a_worker_whose_ledger_is_at_odds_with_the_engine_stops():
    bench = Bench()
    bench.worker.handle(wire.Start(KEY, record(), Rank()))
    bench.worker.step()
    bench.engine.trim(bench.worker.jobs[KEY].sequence_id, 3)
    with pytest.raises(EngineError, match="the ledger has 32 cells"):
        bench.run()
