"""The cache of decoded chains changes the speed of a run, and nothing else."""

import pytest

from gpuspec import jobs
from gpuspec.faults import AccessType, ExceptionCode
from gpuspec.registers import Domain, PowerReg
from support.board import CODE, COMMANDS, DATA, G71, Board
from support.stack import add_shader, floats


class Adder(Board):
    """Its one job has run, so it is cached."""

    def __init__(self, result=DATA + 16):
        super().__init__()
        self.prepared = 0
        engine = self.gpu.cores.engine
        prepare = engine.prepare

        def counting(*arguments):
            self.prepared += 1
            return prepare(*arguments)

        engine.prepare = counting
        self.data = self.map(DATA)
        self.job = self.addition(add_shader(G71, 2))
        self.aim(result)
        self.put(self.data, floats([1, 2, 10, 20]))
        assert self.run(self.job) == ExceptionCode.DONE

    def aim(self, result):
        self.put(self.commands + 0x140, jobs.pack_buffer_table([(DATA, 8), (DATA + 8, 8), (result, 8)]))

    def floats_at(self, address):
        return list(self.gpu.memory.view(address, 8).cast("f"))


def test_a_chain_is_decoded_once_and_computes_on_fresh_data():
    board = Adder()
    board.gpu.memory.take_written()
    board.put(board.data, floats([3, 4]))
    assert board.run(board.job) == ExceptionCode.DONE
    assert (board.prepared, board.floats_at(board.data + 16)) == (1, [13, 24])
    assert board.word(board.commands) == ExceptionCode.DONE
    assert board.gpu.memory.take_written() == [(board.commands, 16), (board.data + 16, 8)]


def test_a_changed_buffer_table_is_seen():
    board = Adder()
    board.aim(DATA + 32)
    assert (board.run(board.job), board.floats_at(board.data + 32)) == (ExceptionCode.DONE, [11, 22])


def test_changed_code_is_seen():
    board = Adder()
    board.put(board.code, add_shader(G71, 2).replace(b"add", b"mul"))
    assert (board.run(board.job), board.floats_at(board.data + 16)) == (ExceptionCode.DONE, [10, 40])


def test_a_job_whose_outcome_was_not_cleared_still_fails():
    board = Adder()
    assert board.run(b"") == ExceptionCode.INVALID_DATA


def test_it_is_as_stale_as_the_tlb_and_no_staler():
    board = Adder()
    moved = board.map(DATA)
    board.put(moved, floats([5, 5, 5, 5]))
    assert (board.run(board.job), board.floats_at(moved + 16)) == (ExceptionCode.DONE, [0, 0])
    board.flush(DATA)
    assert (board.run(board.job), board.floats_at(moved + 16)) == (ExceptionCode.DONE, [10, 10])


def test_a_permission_that_was_taken_away_is_checked_again():
    board = Adder()
    board.map(CODE, physical=board.code)
    board.flush(CODE)
    assert board.run(board.job) == ExceptionCode.RUNNING
    assert board.fault() == (ExceptionCode.PERMISSION_FAULT + 3, AccessType.EXECUTE, CODE)


@pytest.mark.parametrize("fault", [ExceptionCode.POWER_FAULT, ExceptionCode.BUS_FAULT])
def test_it_still_needs_power_and_the_memory(fault):
    board = Adder()
    if fault is ExceptionCode.POWER_FAULT:
        board.gpu.write(Domain.SHADER + PowerReg.PWROFF_LO, 1)
    else:
        board.gpu.memory.open_to_gpu = False
    assert board.run(board.job) == fault


def test_a_chain_that_writes_among_its_own_descriptors_is_never_cached():
    board = Adder(result=COMMANDS + 0xE0)
    assert board.run(board.job) == board.run(board.job) == ExceptionCode.DONE
    assert board.prepared == 3
