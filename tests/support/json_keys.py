"""The keys that `--json` promises. Every test that runs a command with it checks them.

Add freely, but remove and rename nothing.
"""

_RECORD = """mode sku jobs register_accesses commits speculated_commits mispredictions injected_mispredictions
    polls_offloaded blocking_round_trips memory_sync_bytes bytes_sent bytes_received seconds attempts
    device_busy_seconds cloud_peak_memory_bytes recording_bytes speculated_commits_by_origin
    awaited_commits_by_origin"""
_REPLAY = "load_seconds run_seconds engine kernel_seconds fallbacks"
_LAYERS = "layers.number layers.label layers.seconds layers.fallbacks"

# By command, and any option that brings them. `a.b` is a key of each item of the list `a`.
KEYS = {
    "record": _RECORD,
    "replay": _REPLAY,
    "replay --layers": _LAYERS,
    "run": f"{_REPLAY} cached",
    "run --layers": _LAYERS,
    "run --verify": "errors",
    "native": _REPLAY,
    "generate": "prompt_tokens tokens text finish_reason prefill_seconds decode_seconds fallbacks",
    "check": """recordable unchecked_nodes skeleton
        obstacles.node obstacles.op obstacles.message obstacles.pins""",
    "instrument": """files polling_loops.file polling_loops.function polling_loops.line
        polling_loops.offloaded polling_loops.reason register_sites.file register_sites.function
        register_sites.line register_sites.kind register_sites.accessor register_sites.bits
        passed_over.file passed_over.function passed_over.line passed_over.reason""",
    "check-trace": "reads compared mismatches",
    "attest": """device sku authority measurement endorsed version mode engine confinement policy nonce
        parts.name parts.version parts.digest development""",
    "attest --verify": "verified",
    "measure": "notes measurements.party measurements.engine measurements.measurement measurements.parts",
    "trust list": "policy revocations certificates endorsements endorsed_only",
    "trust certify": "device recorder authority expires",
    "trust revocations": "authority number issued ids measurements added dropped",
    "demo": "modes relative_error",
    "init": "home sku created development endorsed_only",
    "inspect": """device sku driver recorder authority development stack_measurement skeleton_hash inputs
        outputs weights weight_bytes jobs layers actions memory_bytes size_table""",
    "diff": "same first_difference",
    "cache list": "recordings",
    "cache prune": "removed bytes",
    "history export": "histories.driver histories.sku histories.stack histories.contexts",
    "platform build": "platform built",
    "platform provision": "device sku revoked",
    "party list": "name known",
    "seal model": "owner model skeleton_hash hidden tokeniser",
    "seal model --train": "batch parameters trained fixed tied parted",
    "seal model --architecture": "disclosed_values",
    "seal model --lora": "rank alpha modules length",
    "seal adapter": "owner adapter model",
    "seal data": "owner data examples held_out classes cut left_out",
    "seal inputs": "number records",
    "seal prompt": "number tokens",
    "seal weights": "skeleton_hash weight_bytes bytes",
    "job run": "steps",
    "job verify": """verified manifest receiver result device authority development measurement engine
        disclosed""",
    "job resume": "steps resumed_after loss",
    "release": "model manifest device measurement phase recorder terms used changes warnings",
    "bench service": "clients failed recordings_per_second",
    "bench sealed": "tokens_equal overhead",
    "bench language": "bandwidth speeds perplexities sealed",
    "bench training": "bitwise_equal resume_equal accuracy overhead",
    "bench devices": "devices bitwise_equal survives_loss overhead",
}


def check_keys(words, facts):
    """Asserts that the JSON `facts` of the command line `words` have every promised key."""
    words = list(map(str, words))
    wanted = []
    if words[0] == "record" and "--cluster" in words:
        for report in facts["devices"].values():
            check_keys(["record"], report)
        return
    for form, keys in KEYS.items():
        command, _, option = form.partition(" --")
        if words[: len(command.split())] == command.split() and (not option or f"--{option}" in words):
            wanted += keys.split()
    if words[0] == "run" and not facts.get("cached"):
        wanted += _RECORD.split()
    if words[0] == "attest":
        if "--verify" not in words:
            wanted += ["token" if "eat" in words else "evidence", "format"]
        if facts.get("development"):
            wanted.append("warning")
    for path in wanted:
        key, _, inner = path.partition(".")
        assert key in facts, f"`grt {' '.join(words)}` has lost the key {key}"
        assert not inner or all(inner in item for item in facts[key]), f"{key} has lost the key {inner}"
