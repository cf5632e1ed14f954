"""A ring of records in the host's memory, which may be a file that other processes map too.

Row number `n`, counted from the first ever added, lies in slot `n % capacity`. In a file, a row
that readers can see is never changed directly: the change is put together in the journal, announced
in `State`, and then copied. So whoever holds the lock after a writer's death can finish the copy.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from treetensor_cy._kernels.descriptor cimport INT64, Leaf
from treetensor_cy._kernels.file_lock cimport FileLock
from treetensor_cy._kernels.leaf cimport describe_data
from treetensor_cy._kernels.making cimport new_tensor
from treetensor_cy._kernels.records cimport Codec, Reading
from treetensor_cy._kernels.torch_state cimport Mode

import torch

cnp.import_array()

cdef enum:
    MAX_BREAKS = 503
    TRIES_PER_WINDOW = 64


cdef struct State:  # stored in files
    int64_t checksum      # of the layout
    int64_t added
    int64_t call_end      # what `added` is once the latest call has finished
    int64_t pending_slot  # plus one; 0 if the journal has nothing to copy
    int64_t first_byte    # of the record, from which on the journal has it
    int64_t stop_byte
    int64_t pending_added
    int64_t break_count
    int64_t call_start    # what `added` was before the latest call
    int64_t breaks[MAX_BREAKS]  # numbers of rows that follow an unfinished call, in a ring


STATE_BYTES = sizeof(State)


cdef struct Flag:
    int64_t offset
    int size
    bint has_sign  # it is a float, whose zero may have its last bit set


cdef extern from "<atomic>":
    # The stores before this are made before those after it.
    void then "[] { std::atomic_signal_fence(std::memory_order_seq_cst); }"() noexcept


def draw_seed(generator):
    """One number from torch's generator: one for each row would take as long as the read."""
    cdef int64_t* seed
    if generator is not None and generator.device.type != "cpu":
        return torch.randint(2**62, (), generator=generator, device=generator.device).item()
    holder = new_tensor(INT64, 0, NULL, <char**>&seed)
    holder.random_() if generator is None else holder.random_(generator=generator)
    return seed[0]


cdef inline int64_t draw_below(uint64_t* seed, int64_t limit) noexcept:
    """SplitMix64. 53 bits leave no bias that a buffer could show."""
    seed[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = seed[0]
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    cdef double fraction = <int64_t>((bits ^ bits >> 31) >> 11) * (1.0 / (1ULL << 53))
    return min(<int64_t>(fraction * limit), limit - 1)


cdef bint is_flagged(char* record, vector[Flag]& flags) noexcept:
    cdef int k
    for flag in flags:
        for k in range(flag.size):
            if record[flag.offset + k] & (127 if flag.has_sign and k == flag.size - 1 else 255):
                return True
    return False


@cython.final
cdef class Ring:
    """`rows` and `state` are arrays of bytes. With a lock, `state` ends with the journal.

    `reserve(count)` makes sure that there is room to write so many slots, and returns how many
    there is room for.
    """

    cdef Codec codec
    cdef readonly cnp.ndarray rows
    cdef cnp.ndarray state_bytes
    cdef FileLock lock
    cdef object reserve
    cdef State* state
    cdef char* start
    cdef char* journal
    cdef int64_t capacity, reserved

    def __init__(self, Codec codec not None, rows, state, FileLock lock=None, reserve=None):
        self.codec, self.rows, self.state_bytes = codec, rows, state
        self.lock, self.reserve, self.capacity = lock, reserve, len(rows)
        self.reserved = self.capacity if reserve is None else 0
        needed = STATE_BYTES + (0 if lock is None else codec.size)
        if rows.shape != (self.capacity, codec.size) or state.nbytes < needed or not len(rows):
            raise ValueError("the arrays do not fit the records")
        self.start, self.state = cnp.PyArray_BYTES(rows), <State*>cnp.PyArray_BYTES(state)
        self.journal = <char*>(self.state + 1)

    def __len__(self):
        return self.length()

    @property
    def added(self):
        return self.state.added

    def restore(self, records, int64_t added):
        """For a ring with no lock, and so no other user."""
        self.rows[: len(records)] = records
        self.state.added = self.state.call_end = added

    def check(self, bint repairs):
        while not self.enter(repairs):
            pass
        self.leave()

    cdef inline int64_t length(self) noexcept:
        return max(0, min(self.state.added, self.capacity))

    cdef inline char* record(self, int64_t slot) noexcept:
        return self.start + slot * self.codec.size

    cdef bint enter(self, bint to_write) except -1:
        """False if Python code may have run instead. None may run from here to `leave`."""
        if self.lock is None:
            return True
        if not self.lock.acquire(to_write):
            return False
        cdef State* state = self.state
        cdef bint is_sound = 0 <= state.call_start <= state.added <= state.call_end < 1LL << 62
        is_sound &= state.break_count >= 0 and 0 <= state.pending_slot <= self.length()
        if state.pending_slot:
            is_sound &= 0 <= state.first_byte <= state.stop_byte <= self.codec.size
            is_sound &= state.added <= state.pending_added <= state.call_end
        if not is_sound:
            self.leave()
            raise ValueError(f"the state of the buffer at {self.lock.name!r} is damaged")
        if to_write and state.pending_slot:
            self.copy_journal()
        if to_write and state.added != state.call_end:
            self.add_break()
        return True

    cdef inline void leave(self) noexcept:
        if self.lock is not None:
            self.lock.release()

    # Writing.

    cdef void add_break(self) noexcept:
        """A writer died in mid-call, so the next row does not continue its episode."""
        cdef State* state = self.state
        state.breaks[state.break_count % MAX_BREAKS] = state.added
        then()
        state.break_count += 1
        then()
        state.call_end = state.added

    cdef void apply_journal(self, char* record) noexcept:
        cdef int64_t first = self.state.first_byte
        memcpy(record + first, self.journal + first, self.state.stop_byte - first)

    cdef void copy_journal(self) noexcept:
        self.apply_journal(self.record(self.state.pending_slot - 1))
        self.state.added = self.state.pending_added
        then()
        self.state.pending_slot = 0
        then()

    cdef inline void write_row(self, int64_t slot, int64_t row, bint is_new) noexcept:
        cdef State* state = self.state
        cdef int64_t first = self.codec.first_byte, stop = self.codec.stop_byte
        if self.lock is None or slot >= state.added:
            self.codec.put(self.record(slot), row)
            then()
            state.added += is_new
            return
        if not is_new:  # other fields may lie between the given ones
            memcpy(self.journal + first, self.record(slot) + first, stop - first)
        self.codec.put(self.journal, row)
        state.first_byte, state.stop_byte, state.pending_added = first, stop, state.added + is_new
        then()
        state.pending_slot = slot + 1
        then()
        self.copy_journal()

    cdef bint enter_with_room(self, int64_t more) except -1:
        if not self.enter(True):
            return False
        cdef int64_t needed = min(self.state.added + more, self.capacity)
        if needed <= self.reserved:
            return True
        self.leave()
        self.reserved = self.reserve(needed)
        return False

    cdef int64_t write_planned(self, int64_t count) except -2:
        """The first new row's slot; -1 if the write has to be planned again."""
        if not self.enter_with_room(count):
            return -1
        cdef int64_t first = self.state.added % self.capacity, slot = first, row
        self.state.call_start, self.state.call_end = self.state.added, self.state.added + count
        then()
        for row in range(count):
            self.write_row(slot, row, True)
            slot = slot + 1 if slot + 1 < self.capacity else 0
        self.leave()
        return first

    cdef object slots_from(self, int64_t first, int64_t count):
        cdef int64_t* slots
        cdef int64_t row
        result = new_tensor(INT64, 1, &count, <char**>&slots)
        for row in range(count):
            slots[row], first = first, first + 1 if first + 1 < self.capacity else 0
        return result

    def append(self, rows, bint is_batch):
        """The slot, or for a batch the slots; None if the values need converting."""
        cdef list values = self.codec.match(rows, is_batch)
        cdef int64_t first = -1, count = 0
        while first < 0:
            count = -1 if values is None else self.codec.plan(values, is_batch)
            if count < 0:
                return None
            first = self.write_planned(count)
        return self.slots_from(first, count) if is_batch else first

    def append_encoded(self, list values not None, int64_t count):
        cdef int64_t first = -1
        while first < 0:
            self.codec.plan_encoded(values, count)
            first = self.write_planned(count)
        return self.slots_from(first, count)

    cdef int read_slots(self, index, vector[int64_t]& slots, Leaf* leaf) except -1:
        """The ring only grows, so what is in range now still is under the lock."""
        cdef Mode mode = Mode(False, True)
        cdef int64_t length = self.length(), i, slot
        if not describe_data(index, leaf, &mode) or leaf.dtype != INT64 or not leaf.dense:
            if not (isinstance(index, cnp.ndarray) and index.size == 0):
                return False
            leaf.ndim, leaf.numel = cnp.PyArray_NDIM(index), 0
            leaf.shape = <int64_t*>cnp.PyArray_DIMS(index)
        slots.resize(leaf.numel)
        for i in range(leaf.numel):
            slot = (<int64_t*>leaf.data)[i]
            if not -length <= slot < length:
                raise IndexError(f"slot {slot} is out of range for a buffer of {length} rows")
            slots[i] = slot + length if slot < 0 else slot
        return True

    def update(self, index, list values not None):
        cdef vector[int64_t] slots
        cdef Leaf leaf
        cdef size_t row
        if not self.read_slots(index, slots, &leaf):
            raise TypeError("expected a contiguous array of int64")
        while not slots.empty():
            self.codec.plan_encoded(values, slots.size())
            if self.enter_with_room(0):
                for row in range(slots.size()):
                    self.write_row(slots[row], row, False)
                self.leave()
                break

    # Reading.

    cdef inline int64_t end_for_readers(self) noexcept:
        return self.state.pending_added if self.state.pending_slot else self.state.added

    cdef inline char* whole_record(self, int64_t slot, char* patched) noexcept:
        return patched if slot + 1 == self.state.pending_slot else self.record(slot)

    cdef int patch(self, vector[char]& patched) except -1:
        """The record that a dead writer left unfinished. A reader may not write to the file."""
        if self.state.pending_slot:
            patched.resize(self.codec.size)
            memcpy(patched.data(), self.record(self.state.pending_slot - 1), self.codec.size)
            self.apply_journal(patched.data())
        return 0

    cdef int copy_slots(self, Reading reading, int64_t* slots) except -1:
        cdef vector[char*] records
        cdef vector[char] patched
        cdef int64_t row
        records.resize(reading.count)
        self.patch(patched)
        for row in range(reading.count):
            records[row] = self.whole_record(slots[row], patched.data())
        reading.copy(records.data())
        return 0

    def read(self, index):
        """The tree of these slots; None unless they are contiguous int64."""
        cdef vector[int64_t] slots
        cdef Leaf leaf
        if not self.read_slots(index, slots, &leaf):
            return None
        cdef Reading reading = self.codec.start_reading(leaf.ndim, leaf.shape, True)
        while not self.enter(False):
            pass
        try:
            self.copy_slots(reading, slots.data())
        finally:
            self.leave()
        return reading.tree()

    def read_all(self):
        """Oldest first, and as many as there are when it starts to make room for them."""
        cdef int64_t count = self.length(), row, first
        cdef vector[int64_t] slots
        cdef Reading reading = self.codec.start_reading(1, &count, True)
        slots.resize(count)
        while not self.enter(False):
            pass
        try:
            first = max(0, self.end_for_readers() - self.capacity)
            for row in range(count):
                slots[row] = (first + row) % self.capacity
            self.copy_slots(reading, slots.data())
        finally:
            self.leave()
        return reading.tree()

    cdef bint is_window(self, int64_t first, int64_t length, vector[Flag]& ends, char* patched):
        cdef int64_t k, count = self.state.break_count
        if count > MAX_BREAKS and first < self.state.breaks[count % MAX_BREAKS]:
            return False  # the breaks among such old rows are forgotten
        for k in range(min(count, <int64_t>MAX_BREAKS)):
            if first < self.state.breaks[k] < first + length:
                return False
        for k in range(first, first + length - 1 if not ends.empty() else first):
            if is_flagged(self.whole_record(k % self.capacity, patched), ends):
                return False
        return True

    cdef bint draw_windows(
        self, int64_t* slots, int64_t count, int64_t length, vector[Flag]& ends, uint64_t seed
    ) except -1:
        """Each whole window is as likely as any other. False if there is none."""
        cdef int64_t choices = self.length() - length + 1, i, k, first
        cdef int64_t oldest = self.end_for_readers() - self.length()
        cdef int64_t tries = min(TRIES_PER_WINDOW * count, 2 * count + choices)
        cdef vector[int64_t] firsts  # all of them, once guessing has taken too long
        cdef vector[char] patched
        self.patch(patched)
        for i in range(count if choices > 0 else 0):
            while tries > 0:
                first = oldest + draw_below(&seed, choices)
                if self.is_window(first, length, ends, patched.data()):
                    break
                tries -= 1
            if tries == 0 and firsts.empty():
                for first in range(oldest, oldest + choices):
                    if self.is_window(first, length, ends, patched.data()):
                        firsts.push_back(first)
                if firsts.empty():
                    return False
            if tries == 0:
                first = firsts[draw_below(&seed, firsts.size())]
            for k in range(length):
                slots[i * length + k] = (first + k) % self.capacity
        return choices > 0

    def sample(self, int64_t count, length, ends, uint64_t seed, bint with_slots):
        """None if there is nothing to draw. `ends` has the fields of each `Flag`."""
        cdef int64_t shape[2]
        cdef int64_t* slots
        cdef int64_t i, limit
        cdef int ndim = 1 if length is None else 2
        cdef vector[Flag] flags
        cdef vector[int64_t] own_slots
        for offset, size, has_sign in ends:
            flags.push_back(Flag(offset, size, has_sign))
        shape[0], shape[1] = count, 1 if length is None else length
        if shape[1] > self.length():
            return None
        cdef Reading reading = self.codec.start_reading(ndim, shape, True)
        if with_slots:
            drawn = new_tensor(INT64, ndim, shape, <char**>&slots)
        else:
            own_slots.resize(reading.count)
            slots, drawn = own_slots.data(), None
        while not self.enter(False):
            pass
        try:
            limit = self.length()
            for i in range(count if ndim == 1 else 0):
                slots[i] = draw_below(&seed, limit)
            is_drawn = ndim == 1 or self.draw_windows(slots, count, shape[1], flags, seed)
            if is_drawn:
                self.copy_slots(reading, slots)
        finally:
            self.leave()
        if not is_drawn:
            return None
        return (reading.tree(), drawn) if with_slots else reading.tree()
