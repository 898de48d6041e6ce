import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from drivershim import prediction_history as history_module
from drivershim.prediction_history import MAX_PRIOR_ERRORS, History, distil
from grt_trust.os.compression import deflate


def observe(history, site, value, confidence=1):
    situation = history.situation(history.add_event(site))
    prediction = history.predict(situation, confidence)
    history.learn(situation, value)
    history.add_event(value)
    return prediction


def test_a_prediction_needs_as_many_equal_outcomes_as_the_mode_asks():
    history = History("owner")
    assert [observe(history, 1, 7, confidence=3) for _ in range(5)] == [None, None, None, 7, 7]


def test_context_tells_apart_the_states_of_one_site():
    history = History("owner")
    rounds = [[observe(history, 1, value) for value in (0, 0, 5, 9)] for _ in range(200)]
    assert rounds[-1] == [0, 0, 5, 9]


def test_it_is_used_only_by_its_owner():
    taught = History("owner")
    observe(taught, 1, 7)
    assert observe(History("owner", taught.dump()), 1, 7) == 7
    assert observe(History("another", taught.dump()), 1, 7) is None


def test_the_least_recently_used_entries_are_dropped(monkeypatch):
    monkeypatch.setattr(history_module, "MAX_ENTRIES", 40)
    history = History("owner")
    for site in range(100):
        observe(history, 1000 + site, site)
    later = History("owner", history.dump())
    assert (observe(later, 1000, 0), observe(later, 1099, 99)) == (None, 99)


def prior_from(outcomes):
    """The prior of a device that has seen these (site, value) pairs."""
    reference = History("owner")
    for site, value in outcomes:
        observe(reference, site, value)
    return distil(reference.dump())[1]


def test_a_prior_predicts_at_first_sight_and_is_not_copied_into_the_history():
    history = History("owner", prior=prior_from([(1, 7), (2, 8)]))
    assert [observe(history, 1, 7, confidence=3), observe(history, 3, 9)] == [7, None]
    assert observe(History("owner", history.dump()), 2, 8) is None


def test_what_a_device_has_seen_itself_overrules_the_prior():
    own = History("owner")
    observe(own, 1, 5)
    prior = prior_from([(1, 7)])
    assert observe(History("owner", own.dump(), prior), 1, 5) == 5
    assert observe(History("owner", own.dump(), prior), 1, 5, confidence=3) is None


def test_a_prior_that_keeps_being_wrong_is_dropped():
    history = History("owner", prior=prior_from([(site, 7) for site in range(20)]))
    wrong = [observe(history, site, 8) for site in range(20)]
    assert wrong == [7] * MAX_PRIOR_ERRORS + [None] * (20 - MAX_PRIOR_ERRORS)


def test_a_prior_predicts_nothing_at_a_noisy_site():
    history = History("owner", prior=prior_from([(2, 5), *((1, value) for value in range(20))]))
    assert [observe(history, 2, 5), observe(history, 1, 0)] == [5, None]


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40), st.lists(st.integers(-(2**63), 2**64 - 1), min_size=3, max_size=3))
def test_any_stored_bytes_give_a_working_history(noise, entry):
    blank = History("owner")
    forged = msgspec.msgpack.encode([1, "owner", dict.fromkeys(blank.situation(blank.add_event(1)), entry)])
    for stored in (noise, deflate(noise), deflate(forged)):
        history = History("owner", stored)
        assert [observe(history, 1, 7) for _ in range(80)][-1] == 7
        assert observe(History("owner", history.dump()), 1, 7) in (7, None)
