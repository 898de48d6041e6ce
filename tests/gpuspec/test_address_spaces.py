"""The MMU's modes and the bits of a page-table entry mean the same to all who decode them."""

import itertools

import pytest

from gpuspec import pagetables
from gpuspec.address_spaces import NoTables, translation_mode
from gpuspec.faults import Fault
from gpuspec.pagetables import ACCESS_FLAG, PAGE_SIZE, TableFormat
from gpuspec.registers import SpaceCommand, SpaceReg, space_base
from gpuspec.skus import SKUS
from grt.debug.memory_image import MemoryImage
from grt_trust.errors import Refused
from replayer.actions import Write
from replayer.safety_rules import SafetyRules

ROOT, PAGE = 0x8000_0000, 0xC000_0000
SETTINGS = list(itertools.product(range(16), range(4)))  # the low bits of TRANSCFG and of TRANSTAB
KNOWN_MODES = {
    (0, 0): NoTables.UNMAPPED,
    (0, 2): NoTables.IDENTITY,
    (0, 3): TableFormat.LEGACY,
    **{(1, low): NoTables.UNMAPPED for low in range(4)},
    **{(2, low): NoTables.IDENTITY for low in range(4)},
    **{(6, low): TableFormat.AARCH64 for low in range(4)},
}


def update(transcfg, transtab):
    base = space_base(0)
    return [
        Write(base + SpaceReg.TRANSCFG_LO, transcfg),
        Write(base + SpaceReg.TRANSTAB_LO, ROOT | transtab),
        Write(base + SpaceReg.COMMAND, SpaceCommand.UPDATE),
    ]


def tables_found_by_the_verifier(actions):
    rules = SafetyRules(SKUS["g71-mp8"], range(ROOT, ROOT + PAGE_SIZE))
    for action in actions:
        rules.check(action)
    return list(rules.tables)


def test_only_the_low_bits_select_the_mode():
    for transcfg, transtab in SETTINGS:
        expected = KNOWN_MODES.get((transcfg, transtab), NoTables.UNKNOWN)
        assert translation_mode(transcfg=transcfg, transtab=transtab) is expected
        assert translation_mode(transcfg=transcfg | 0xFFFF_FFF0, transtab=transtab | 0xFFFF_FFFC) is expected


def test_the_verifier_allows_only_page_tables_or_no_access_at_all():
    for setting in SETTINGS:
        mode = KNOWN_MODES.get(setting)
        if isinstance(mode, TableFormat):
            assert tables_found_by_the_verifier(update(*setting)) == [ROOT]
        elif mode is NoTables.UNMAPPED:
            assert tables_found_by_the_verifier(update(*setting)) == []
        else:
            with pytest.raises(Refused, match="without page tables"):
                tables_found_by_the_verifier(update(*setting))


def test_the_debugger_follows_the_same_tables():
    for setting in SETTINGS:
        image, mode = MemoryImage(), KNOWN_MODES.get(setting)
        for action in update(*setting):
            image.apply(action)
        found = [(space.form, space.root) for space in image.spaces.values()]
        assert found == ([(mode, ROOT)] if isinstance(mode, TableFormat) else [])


@pytest.mark.parametrize("form", TableFormat)
def test_the_tests_of_a_single_entry_miss_no_access_that_a_walk_grants(form):
    links = {ROOT + level * PAGE_SIZE: (ROOT + (level + 1) * PAGE_SIZE) | 3 for level in range(3)}
    assert all(pagetables.points_to_table(link, level) for level, link in enumerate(links.values()))
    assert not any(map(pagetables.grants_access, links.values()))
    permissions = set()
    for low_bits, flag in itertools.product(range(256), (0, ACCESS_FLAG)):
        entry = PAGE | flag | low_bits
        assert not pagetables.points_to_table(entry, 3)
        try:
            leaf = pagetables.walk({**links, ROOT + 3 * PAGE_SIZE: entry}.get, form, ROOT, 0)
        except Fault:
            continue
        permissions.add((leaf.readable, leaf.writable))
        assert pagetables.grants_access(entry) == leaf.readable
        assert pagetables.may_allow_writes(entry, form) or not leaf.writable
    assert {(False, False), (True, False), (True, True)} <= permissions
