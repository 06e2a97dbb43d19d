from itertools import count

import pytest


def test_every_request_of_a_killed_instance_finishes_elsewhere(world):
    requests = [world.running(output_tokens=100) for _ in range(6)]
    victims = [request for request in requests if request.current.instance == "a"]
    world.node("a").kill()
    world.assert_all_finish_undisturbed(*requests)
    assert {request.attempts[-1].reason for request in victims} == {"crash"}


def test_an_instance_that_wakes_after_being_written_off_does_no_harm(world):
    request = world.running(output_tokens=400)
    world.node("a").freeze()
    world.run_until(lambda: len(request.attempts) == 2 and request.current.delivered, within_s=6)
    world.node("a").wake()
    world.run_for(1)
    newcomer = world.submit()
    world.assert_all_finish_undisturbed(request, newcomer)
    assert newcomer.attempts[0].instance == "a"


def test_a_request_outlives_any_number_of_crashes_if_it_gets_well_on_between_them(make_world):
    world = make_world("0")
    request = world.submit(prompt_tokens=10, output_tokens=2500)
    for life in range(8):
        world.run_until(lambda n=life: len(request.output) > 300 * (n + 1))
        world.node(str(life)).kill()
        world.add_instance(str(life + 1))
    world.assert_all_finish_undisturbed(request)


@pytest.mark.parametrize("instances", ["a", "ab", "abcd"])
@pytest.mark.parametrize("tokens", [1, 5, 100])
def test_a_request_that_crashes_decode_fails_within_five_deaths_and_no_neighbour_does(
    make_world, instances, tokens
):
    world = make_world(instances)
    innocents = [world.running(100, 700) for _ in range(8)]
    poison, deaths = world.submit(100, 3000), []

    def crash_whoever_decodes_the_poison():
        attempt = poison.current
        is_due = attempt and len(poison.output) >= attempt.first_index + tokens
        if is_due and attempt.instance not in deaths:
            deaths.append(attempt.instance)
            world.node(attempt.instance).kill()
            world.clock.after(1, world.add_instance, str(len(deaths)))
        return poison.end

    world.run_until(crash_whoever_decodes_the_poison)
    assert (poison.end.code, len(deaths)) == ("crashes_instances", 5)
    world.assert_all_finish_undisturbed(*innocents)


def test_instances_that_die_before_a_request_reaches_them_are_not_its_fault(make_world):
    world = make_world("abcdef")
    request = world.running()
    for _ in range(5):
        world.node(request.current.instance).kill()
        attempts = len(request.attempts)
        world.run_until(lambda n=attempts: len(request.attempts) > n)
    world.assert_all_finish_undisturbed(request)


def test_a_request_that_crashes_instances_is_tried_alone_and_then_failed(world):
    innocents = [world.running(output_tokens=300) for _ in range(4)]
    poison = world.submit()
    innocents += [world.submit() for _ in range(4)]  # these start, and are struck, beside it
    names, company = map(str, count()), []

    def crash_whoever_runs_the_poison():
        for instance in list(world.instances.values()):
            sequences = instance.role.sequences.values()
            if instance.is_alive and any(
                s.request == poison.request.id and s.started for s in sequences
            ):
                company.append(len(sequences) - 1)
                instance.kill()
                world.clock.after(1, world.add_instance, next(names))
        return poison.end

    world.run_until(crash_whoever_runs_the_poison)
    assert poison.end.code == "crashes_instances"
    assert len(company) == 3
    assert company[0] > 0
    assert company[2] == 0
    world.assert_all_finish_undisturbed(*innocents)


def test_a_cancel_in_the_middle_of_a_step_gives_no_block_away_too_soon(make_world):
    world = make_world(kv_blocks=80, prefill_token_ms=2)
    cancelled = world.submit(600)
    moving = world.running(600, 100)
    doomed = world.submit(prompt_tokens=600)
    world.cancel(cancelled)
    world.run_until(lambda: doomed.current and doomed.current.started)
    destination = world.instances[doomed.current.instance]
    world.cancel(doomed)
    world.run_for(0.1)
    assert destination.role.pool.held == 38, "the step in flight still writes to them"
    assert world.migration_answer(moving, to=destination.name) is None
    world.assert_all_finish_undisturbed(moving)
