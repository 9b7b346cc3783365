"""Priority orders one caller's waiting requests, moves nobody else's, and starves none."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.scheduling.test_sharing import SHORT, Steps
from tests.support.tiny_models import greedy
from tokenplane_engine.scheduling.queue import MAX_OVERTAKES, GroupQueue
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


def arrive(queue, caller, priority):
    sequence = TokenSequence([1])
    sequence.group = RequestGroup(caller=caller)
    sequence.priority = priority
    queue.add(sequence)
    return sequence


def serve(queue):
    """Start and end the first sequence, and return it."""
    group = queue.front()[0]
    (sequence,) = group.waiting
    group.has_started = True
    queue.discard(sequence)
    return sequence


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.tuples(st.sampled_from("abc"), st.integers(-3, 3)), max_size=60))
def test_callers_take_turns_as_if_there_were_no_priority(events):
    queue, first_come = GroupQueue(4), []
    for event in events:
        if event:
            arrive(queue, *event)
            first_come.append(event[0])
        elif first_come:
            assert serve(queue).group.caller == first_come.pop(0)
        assert [group.caller for group in queue.front()] == first_come


def test_an_urgent_request_passes_a_backlog_that_is_longer_than_the_scheduler_looks():
    queue = GroupQueue(4)
    backlog = [arrive(queue, "", 0) for _ in range(700)]
    urgent = arrive(queue, "", -1)
    assert [serve(queue) for _ in range(701)] == [urgent, *backlog]


def test_a_cancelled_request_gives_up_the_place_that_it_had():
    queue = GroupQueue(4)
    first, other, urgent = arrive(queue, "a", 0), arrive(queue, "b", 0), arrive(queue, "a", -1)
    assert list(queue) == [urgent, other, first]
    queue.discard(first)
    assert list(queue) == [urgent, other]


def test_a_flood_of_urgent_requests_leaves_the_backlog_a_share():
    queue = GroupQueue(4)
    backlog = [arrive(queue, "", 5) for _ in range(3)]
    served = []
    for turn in range(3 * (MAX_OVERTAKES + 1)):
        arrive(queue, "", -turn)
        served.append(serve(queue))
    assert served[MAX_OVERTAKES :: MAX_OVERTAKES + 1] == backlog


def test_waiting_calls_start_by_priority_and_preempt_nothing(open_llm):
    steps = Steps(open_llm(max_num_seqs=1))
    priorities = {"last": 7, "second": 0, "first": -2, "third": 0}
    for name, priority in priorities.items():
        steps.submit(name, SHORT, greedy(2, priority=priority), during=2)
    steps.run([[1, 2]], greedy(4, priority=9))
    assert [steps.tokens_at[name][0] for name in ("first", "second", "third", "last")] == [5, 7, 9, 11]
    assert steps.llm.stats().preemptions == 0


def test_the_prompts_of_one_call_start_by_priority_and_return_in_order(open_llm):
    steps = Steps(open_llm(max_num_seqs=1))
    prompts = [[length] * length for length in (2, 3, 4, 5)]
    results = steps.run(prompts, [greedy(1, priority=priority) for priority in (1, 0, -1, 0)])
    assert steps.rows == [4, 3, 5, 2]
    assert [result.prompt_token_ids for result in results] == prompts
