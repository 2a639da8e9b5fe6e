"""NCCL's rules, played on paper.

Every call blocks its rank until it is matched, in order and with no tags. NCCL's calls are
asynchronous, but it may hold any of them up, as when it first connects two peers. What ends
under these rules therefore ends under NCCL.
"""

from dataclasses import dataclass


class ViolationError(AssertionError):
    pass


@dataclass(frozen=True)
class Group:
    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    group: Group
    signature: object  # operator, type and size


@dataclass(frozen=True)
class Batch:
    group: Group
    sends: tuple[tuple[int, object], ...]  # (peer, what)
    receives: tuple[tuple[int, object], ...]


def play(programs):
    """Raises unless every rank gets through its calls. Returns the number of transfers made."""
    return _Game(programs).play()


class _Game:
    def __init__(self, programs):
        self.programs = programs
        self.position = [-1] * len(programs)
        self.sends, self.receives = [[] for _ in programs], [[] for _ in programs]
        self.batched_groups = set()
        self.transfers = 0
        for rank in range(len(programs)):
            self.advance(rank)

    def play(self):
        ranks = range(len(self.programs))
        while waiting := [rank for rank in ranks if self.call(rank)]:
            moved = [self.move(rank) for rank in waiting]
            if not any(moved):
                raise ViolationError(f"deadlock: { {rank: self.call(rank) for rank in waiting} }")
        return self.transfers

    def call(self, rank):
        program, position = self.programs[rank], self.position[rank]
        return program[position] if position < len(program) else None

    def advance(self, rank):
        self.position[rank] += 1
        if isinstance(call := self.call(rank), Batch):
            self.sends[rank], self.receives[rank] = list(call.sends), list(call.receives)

    def move(self, rank):
        call = self.call(rank)
        if call is None:
            return False
        if isinstance(call, Batch) and call.group in self.batched_groups:
            return self.transfer(rank, call)
        # A collective, and a group's first batched call, need all of the group.
        calls = [self.call(member) for member in call.group.ranks]
        if not all(type(other) is type(call) and other.group == call.group for other in calls):
            return False
        if isinstance(call, Batch):
            self.batched_groups.add(call.group)
            return True
        if len(set(calls)) > 1:
            raise ViolationError(f"mismatch: {calls}")
        for member in call.group.ranks:
            self.advance(member)
        return True

    def transfer(self, rank, call):
        moved = False
        for send in list(self.sends[rank]):
            peer, what = send
            theirs = self.call(peer)
            if not (isinstance(theirs, Batch) and theirs.group == call.group):
                continue
            if receive := next((each for each in self.receives[peer] if each[0] == rank), None):
                if receive[1] != what:
                    raise ViolationError(f"mismatch: {rank} sends {what}, {peer} takes {receive}")
                self.sends[rank].remove(send)
                self.receives[peer].remove(receive)
                self.transfers += 1
                moved = True
        if not self.sends[rank] and not self.receives[rank]:
            self.advance(rank)
            return True
        return moved
