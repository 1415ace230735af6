"""A priority queue of rows, in arrays that a checkpoint can hold."""

from sbq_torch.jit import inline, outline

from .state import Queue


@inline
def _put(queue: Queue, row: int, place: int) -> None:
    queue.heap[place], queue.places[row] = row, place + 1


@outline
def raise_priority(queue: Queue, row: int, more: float, threshold: float) -> None:
    """Priorities add up, and a row joins the queue once its own is above the threshold."""
    queue.priorities[row] += more
    priority, place = queue.priorities[row], queue.places[row] - 1
    if place < 0:
        if priority <= threshold:
            return
        place = queue.size[0]
        queue.size[0] += 1
    while place and queue.priorities[queue.heap[(place - 1) >> 1]] < priority:
        _put(queue, queue.heap[(place - 1) >> 1], place)
        place = (place - 1) >> 1
    _put(queue, row, place)


@outline
def pop(queue: Queue) -> int:
    """The row keeps its priority."""
    queue.size[0] -= 1
    size, place = queue.size[0], 0
    first, last = queue.heap[0], queue.heap[size]
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and queue.priorities[queue.heap[child + 1]] > queue.priorities[queue.heap[child]]
        if queue.priorities[queue.heap[child]] <= queue.priorities[last]:
            break
        _put(queue, queue.heap[child], place)
        place = child
    _put(queue, last, place)
    queue.places[first] = 0
    return first
