"""Finds races on shared memory in the IR of a Triton kernel that was compiled for sm_90.

A wgmma reads its operands from shared memory after it is issued, until a wait retires it. A
pipelined loop keeps each operand in a ring of slots, fills `prefetched` of them before it starts,
and refills one on each turn. If it leaves a wgmma pending across that refill, the slot that is
being read must not be the one that is refilled: the ring needs more slots than it prefetches.
"""

import re
from typing import NamedTuple

_VIEWS = ("ttg.memdesc_index", "ttg.memdesc_trans", "ttg.memdesc_subslice", "ttg.memdesc_reshape")
_WRITES = ("ttg.async_copy_global_to_local", "ttg.local_store")
_LINE = re.compile(r"( *)(?:(%[\w.]+)(?::\d+)? = )?([a-z_]+\.\w+)(.*)")


class Operation(NamedTuple):
    depth: int
    result: str | None
    name: str
    text: str

    @property
    def operands(self):
        return re.findall(r"%[\w.]+(?:#\d+)?", self.text.partition(" : ")[0])


def pending_operands(ttgir):
    """`(slots, prefetched)` for each ring that a loop refills while a wgmma may be reading it."""
    matches = filter(None, map(_LINE.match, ttgir.splitlines()))
    operations = [Operation(len(match[1]), *match.groups()[1:]) for match in matches]
    rings = []
    for index, dot in enumerate(operations):
        if dot.name != "ttng.warp_group_dot" or "isAsync = true" not in dot.text:
            continue
        loop = _enclosing_loop(operations, index)
        if loop is None or _is_retired_at_once(operations, index, loop):
            continue
        for operand in dot.operands[:2]:
            allocation = _allocation(operations, index, operand)
            if allocation is None:  # The operand is in registers.
                continue
            writes = [i for i in range(loop.stop) if _written(operations, i) == allocation]
            if allocation in loop:  # Allocated and filled anew on every turn, in the same place.
                rings.append((1, 1))
            elif any(i in loop for i in writes):
                slots = re.search(r"memdesc<(\d+)x", operations[allocation].text)[1]
                rings.append((int(slots), max(1, sum(i < loop.start for i in writes))))
    return rings


def has_race(ttgir):
    return any(slots <= prefetched for slots, prefetched in pending_operands(ttgir))


def _enclosing_loop(operations, index):
    depth = operations[index].depth
    for start in reversed(range(index)):
        if operations[start].depth < depth:
            depth = operations[start].depth
            if operations[start].name == "scf.for":
                after = (i for i in range(index, len(operations)) if operations[i].depth <= depth)
                return range(start + 1, next(after))
    return None


def _is_retired_at_once(operations, index, loop):
    """Whether the loop waits for all its wgmmas before it next writes to shared memory."""
    for operation in operations[index : loop.stop] + operations[loop.start : index]:
        if operation.name == "ttng.warp_group_dot_wait" and "pendings = 0" in operation.text:
            return True
        if operation.name in (*_WRITES, "ttg.local_alloc"):
            return False
    return False


def _allocation(operations, index, value):
    """The index of the `local_alloc` that a value, used at `index`, is a view of."""
    name, _, position = value.partition("#")
    source = next((i for i in reversed(range(index)) if operations[i].result == name), None)
    operation = None if source is None else operations[source]
    if operation is None or operation.name == "ttg.local_alloc":
        return source
    if operation.name in _VIEWS:
        return _allocation(operations, source, operation.operands[0])
    if operation.name == "ttng.warp_group_dot_wait":  # It hands its operands on.
        return _allocation(operations, source, operation.operands[int(position or 0)])
    return None


def _written(operations, index):
    operation = operations[index]
    if operation.name not in _WRITES:
        return None
    return _allocation(operations, index, operation.operands[1])
