"""Stores cases as the test vectors that docs/formats.md describes, and reads them back."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "replayer" / "vectors"
FORMAT = 1


def load(folder=FOLDER):
    """Returns each case by its name."""
    index = json.loads((folder / "index.json").read_text())
    assert index["format"] == FORMAT
    for case in index["cases"].values():
        case["provisioning"] = (folder / case["provisioning"]).read_bytes()
        for call in case["calls"]:
            arguments, outcome = call.setdefault("arguments", {}), call["outcome"]
            call.setdefault("accesses", [])
            for fields, key in ((arguments, "data"), (arguments, "seal_id"), (outcome, "result")):
                if isinstance(fields.get(key), str):
                    fields[key] = bytes.fromhex(fields[key])
            if "file" in arguments:
                arguments["data"] = (folder / arguments.pop("file")).read_bytes()
    return index["cases"]


def save(cases, folder=FOLDER):
    """Replaces the folder's files. Each is named after the first case that uses it."""
    folder.mkdir(exist_ok=True)
    for old in (*folder.glob("*.recording"), *folder.glob("*.device")):
        old.unlink()
    names, entries = {}, []

    def stored(data, name):
        if data not in names:
            names[data] = name
            with (folder / name).open("xb") as file:
                file.write(data)
        return names[data]

    for name, case in cases.items():
        lines = []
        for call in case["calls"]:
            if call["call"] == "receive":
                file = stored(call["arguments"]["data"], f"{name}.recording")
                call = call | {"arguments": {"offset": call["arguments"]["offset"], "file": file}}
            lines.append(_encode({key: value for key, value in call.items() if value}))
        head = case | {"provisioning": stored(case["provisioning"], f"{name}.device"), "calls": []}
        entries.append(f'"{name}":{_encode(head)[:-2]}\n ' + ",\n ".join(lines) + "]}")
    (folder / "index.json").write_text(f'{{"format":{FORMAT},"cases":{{\n' + ",\n".join(entries) + "\n}}\n")


def _encode(value):
    return json.dumps(value, separators=(",", ":"), default=bytes.hex)
