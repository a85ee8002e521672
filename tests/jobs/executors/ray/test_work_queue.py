"""The work queue and its task board, with no Ray between them."""

import itertools
import pickle
from contextlib import ExitStack, closing

import pytest
from ray.exceptions import RayError

from shardwork.jobs.executors.ray.task_board import Offer, TaskBoard
from shardwork.jobs.executors.ray.work_queue import WorkQueue, stream
from shardwork.jobs.messages import WorkItem
from tests.support.harness import wait_for

pytestmark = pytest.mark.timeout(60)


class FakeBoard:
    """Stands in for the coordinator, and can restart or be unreachable as that can."""

    def __init__(self):
        self.board = TaskBoard()
        self.failures_left = 0
        self.forgotten = []
        self.warnings = []

    def restart(self):
        self.board = TaskBoard()

    def offer(self, offer, forget):
        if self.failures_left:
            self.failures_left -= 1
            raise RayError
        self.forgotten += forget
        warnings, self.warnings = self.warnings, []
        return self.board.offer(offer), warnings

    def take(self, start):
        return self.board.take(start)


@pytest.fixture
def board():
    return FakeBoard()


@pytest.fixture
def start_queue(board):
    with ExitStack() as stack:

        def start(work_items, max_unfinished=lambda: 100, bundle=False):
            queue = WorkQueue(board, work_items, max_unfinished, bundle=bundle)
            return stack.enter_context(closing(queue))

        yield start


def work(count=None):
    """So many work items, or no end of them. Their units are named by number."""
    return (WorkItem(str(number), [], 1) for number in itertools.islice(itertools.count(), count))


def tasks(board):
    """The number and the units of each task, as the read task gets them."""
    for pickled in stream(board):
        number, work_items = pickle.loads(pickled)
        yield number, [item.unit for item in work_items]


def test_each_unit_is_streamed_once_and_in_order(board, start_queue):
    queue = start_queue(work(3))
    assert list(tasks(board)) == [(0, ["0"]), (1, ["1"]), (2, ["2"])]
    assert queue.error is None


def test_no_work_ends_the_stream(board, start_queue):
    start_queue(work(0))
    assert list(tasks(board)) == []


def test_a_task_finishes_once_and_its_crashes_are_forgotten(board, start_queue):
    queue = start_queue(work(2))
    assert len(list(tasks(board))) == 2
    assert [queue.finished(number, 1) for number in (1, 1, 7)] == [True, False, False]
    assert wait_for(lambda: board.forgotten) == ["1"]


def test_a_board_that_restarts_gets_the_unfinished_tasks_under_the_same_numbers(board, start_queue):
    queue = start_queue(work(3))
    assert len(list(tasks(board))) == 3
    queue.finished(1, 1)
    wait_for(lambda: board.forgotten)
    board.restart()
    assert list(tasks(board)) == [(0, ["0"]), (1, []), (2, ["2"])]


def test_a_stream_goes_on_after_the_board_has_restarted(board, start_queue):
    queue, units = start_queue(work(6), lambda: 2), []
    for number, task in tasks(board):
        units += task
        if number == 2:
            board.restart()
        assert queue.finished(number, 1)
    assert units == list("012345")


def test_a_board_that_cannot_be_reached_is_tried_again(board, start_queue):
    board.failures_left = 2
    start_queue(work(2))
    assert list(tasks(board)) == [(0, ["0"]), (1, ["1"])]


def test_an_error_in_the_source_ends_the_stream_after_the_work_before_it(board, start_queue):
    error = OSError("the plan cannot be read")

    def failing():
        yield from work(2)
        raise error

    queue = start_queue(failing())
    assert list(tasks(board)) == [(0, ["0"]), (1, ["1"])]
    assert queue.error is error


def test_the_queue_runs_ahead_only_as_far_as_its_capacity(board, start_queue):
    taken, capacity = [], 3

    def counted():
        for item in work():
            taken.append(item)
            yield item

    def taken_once_published(count):
        wait_for(lambda: len(board.take(0)[0]) >= count)
        return len(taken)

    queue = start_queue(counted(), lambda: capacity)
    assert taken_once_published(3) == 3
    queue.finished(0, 1)
    assert taken_once_published(4) == 4
    capacity = 5
    assert taken_once_published(6) == 6


@pytest.mark.parametrize(
    ("bundle", "seconds_per_unit", "sizes"),
    [
        (True, 0.001, [1, 2, 4, 8, 16, 32, 32]),
        (True, 0.25, [1, 2, 4, 4]),
        (True, 5, [1, 1, 1]),
        (False, 0.001, [1, 1, 1]),
    ],
)
def test_quick_units_share_a_task(board, start_queue, bundle, seconds_per_unit, sizes):
    queue, found = start_queue(work(sum(sizes)), lambda: 1, bundle=bundle), []
    for number, units in tasks(board):
        found.append(units)
        queue.finished(number, seconds_per_unit * len(units))
    assert list(map(len, found)) == sizes
    assert [int(unit) for units in found for unit in units] == list(range(sum(sizes)))


def test_the_workers_warnings_are_logged_by_the_driver(board, start_queue, caplog):
    board.warnings = ["Waiting for the store."]
    start_queue(work(1))
    wait_for(lambda: "Waiting for the store." in caplog.text, 20)


def test_a_board_takes_only_an_offer_that_builds_on_what_it_has():
    board = TaskBoard()
    first = Offer(since=0, tasks={0: b"a", 1: b"b"}, total=2, ended=False)
    second = Offer(since=2, tasks={1: None, 2: b"c"}, total=3, ended=True)
    assert board.offer(second) == 0
    assert board.take(0) == ([], False)
    # Ray may deliver an offer twice.
    assert [board.offer(offer) for offer in (first, first, second, first)] == [2, 2, 3, 3]
    assert board.take(0) == ([None, b"b", b"c"], True)
    assert board.take(2) == ([b"c"], True)
