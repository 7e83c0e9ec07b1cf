from kvkeep.engine.scheduler import Demand, Scheduler

STREAM = Demand(1, 1, 50, True)


def prompt(length, entries=0):
    return Demand(length, length, entries, False)


def test_a_prompt_reads_much_alone_and_little_beside_a_stream():
    assert Scheduler(192, 14, 1000).plan([prompt(4000)]) == [192]
    assert Scheduler(192, 14, 1000).plan([prompt(4000), STREAM]) == [14, 1]
    assert Scheduler(192, 14, 1000).plan([prompt(4000)], keep_short=True) == [14]


def test_a_large_cache_shortens_the_chunk_but_never_stops_it():
    assert Scheduler(192, 14, 1000).plan([prompt(4000, entries=1000), STREAM]) == [7, 1]
    assert Scheduler(192, 14, 1000).plan([prompt(4000, entries=10**6), STREAM]) == [1, 1]


def test_short_prompts_pass_long_ones_without_starving_them():
    scheduler, demands = Scheduler(100, 14, 1000), [prompt(9000), prompt(8000), *[prompt(50)] * 3]
    assert [scheduler.plan(demands) for _ in range(2)] == [[100, 0, 0, 0, 0], [0, 0, 50, 50, 0]]
