"""One more row in the table of drivers is all that a recorder needs to offer a third one."""

import pytest

from cloud_recorder import driver_table
from cloud_recorder.driver_table import DriverSpec, describe_kernel_source
from cloud_recorder.drivers import load_stack
from cloud_recorder.worker.request import BadRequest, compile_request
from gpushim.messages import Request
from grt_trust.boot import measurement
from grt_trust.boot.measurement import measure
from support.loopback import TracedGpu, hello_for, stack
from support.service import tiny


class OutsideCopy(driver_table._BundledSource):
    """grt's own driver, as if it came from a Linux tree."""

    digest = b"the hash of a third driver"


@pytest.fixture(autouse=True)
def third_driver(monkeypatch):
    row = DriverSpec("third", lambda tree: OutsideCopy() if tree else None, "vendor's tree", "ask the vendor")
    monkeypatch.setattr(driver_table, "DRIVERS", (driver_table.DRIVERS[0], row))


def test_it_is_built_and_measured_when_its_source_is_given(tmp_path):
    offered = load_stack(str(tmp_path))
    assert list(offered.drivers) == ["mali", "third"]
    assert offered.code == measure("recorder", OutsideCopy.digest) and offered.is_installed()
    assert offered.drivers["mali"] == stack().drivers["mali"]
    assert offered.drivers["third"].version != offered.drivers["mali"].version
    assert offered.measurement != stack().measurement


def test_without_its_source_the_user_and_the_operator_are_told_what_it_needs():
    hello = hello_for(TracedGpu(), Request(tiny(), "md", driver="third"))
    with pytest.raises(BadRequest, match="'third' until it is given a vendor's tree; ask the vendor"):
        compile_request("a-device", hello, drivers=load_stack().drivers)
    assert describe_kernel_source() == "A vendor's tree, whose third is offered as a driver"


def test_another_python_changes_the_measurement_and_keeps_the_histories(monkeypatch):
    before = load_stack()
    monkeypatch.setattr(
        measurement, "runtime_parts", lambda party: [measurement.Part("python", "4", "0" * 64)]
    )
    after = load_stack()
    assert after.measurement != before.measurement and not before.is_installed()
    assert after.drivers["mali"].version == before.drivers["mali"].version
