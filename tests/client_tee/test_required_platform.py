"""A process TEE in a home whose policy requires another platform."""

import onnx
import pytest

import grt
from client_tee.protocol import commands
from grt.home.folder import Home
from grt.tee.client import Tee
from grt_trust.attestation.policy import load_policy
from grt_trust.signed_report import verify_report
from support.networks import small_network
from support.parties import edit_policy

SEAL = commands.EncryptForDevice(b"notes")


@pytest.mark.slow
def test_it_records_and_attests_and_does_nothing_else(device):
    home = Home(device.home)
    with Tee(home) as tee:
        sealed = tee.invoke(SEAL, commands.Bytes).data
    edit_policy(device.home, '# platforms = ["optee"]', 'platforms = ["optee"]')
    onnx.save(small_network(0), device.folder / "m.onnx")
    device.run("record", "m.onnx", "-o", "m.grt")
    recording = (device.folder / "m.grt").read_bytes()
    with Tee(home) as tee:
        report = tee.invoke(commands.Attest("n"), commands.Bytes).data
        assert verify_report(report, "n", load_policy(device.home)).configuration.platform == "process"
        tee.invoke(commands.TakeRevocations([]), commands.Done)
        for command in (
            commands.Open(recording),
            commands.BeginSealing("0" * 64),
            SEAL,
            commands.DecryptForDevice(sealed),
            commands.BeginJob(b"", recording, {}),
            commands.BeginHosting("0" * 64, "0" * 64, commands.HostLimits(1, 1, 1, 1)),
        ):
            with pytest.raises(grt.TrustError, match="platform process, and the policy requires optee"):
                tee.invoke(command, commands.Done)
    edit_policy(device.home, 'platforms = ["optee"]', 'platforms = ["optee", "process"]')
    with Tee(home) as tee:
        tee.open(recording)
        assert tee.invoke(commands.DecryptForDevice(sealed), commands.Bytes).data == b"notes"
