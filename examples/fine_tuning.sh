#!/usr/bin/env bash
# Three parties' private texts fine-tune a fourth's language model, on two devices whose hosts see no text, no
# weight and no gradient. One party gets the adapter, and chats with it. Each home stands for a machine.
#
#   pip install '.[language,cluster]'
#   examples/fine_tuning.sh [ALICE.jsonl BOB.jsonl CAROL.jsonl]
#
# A line of a file is {"text": ...} or {"messages": [...]}. Without files, each party has questions and answers
# about its own modules of Python's library. MODEL, LENGTH and QUESTION may be set in the environment.
set -euo pipefail

model=${MODEL:-hf:HuggingFaceTB/SmolLM2-135M-Instruct}
question=${QUESTION:-What does shutil.copytree do?}
parties=(alice bob carol)
if (($# != 0 && $# != 3)); then
  echo "give a file of texts for each of the three parties, or none" >&2
  exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for party in "${parties[@]:0:$#}"; do
  cp "$1" "$work/$party.jsonl"
  shift
done
cd "$work"

as() {
  local who=$1
  shift
  echo "$who\$ grt $*" >&2
  GRT_HOME=$work/$who grt "$@"
}

[[ -e alice.jsonl ]] || python - <<'PYTHON'
import importlib
import inspect
import json

MODULES = {"alice": "math statistics", "bob": "os.path tempfile glob gzip signal", "carol": "operator"}
for party, modules in MODULES.items():
    with open(f"{party}.jsonl", "w") as file:
        for module in modules.split():
            for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
                if function.__doc__ and not name.startswith("_"):
                    answer = " ".join(inspect.getdoc(function).split("\n\n")[0].split())
                    turns = [("user", f"What does {module}.{name} do?"), ("assistant", answer)]
                    print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=file)
PYTHON

# The host's development authority stands for the devices' maker, and all trust it.
as host init
for party in owner "${parties[@]}"; do
  as $party init --authority host
  as $party party new $party >$party.party
done

as owner seal model "$model" --train --lora 8 --quantise q8_0 --length "${LENGTH:-80}" --batch 4 \
  --architecture architecture.onnx -o model.sealed
for party in "${parties[@]}"; do
  as $party seal data $party.jsonl --model model.sealed --hold-out 15% -o $party.data
done
data=(--data alice.data --data bob.data --data carol.data)
as host record model.sealed --chain 0 --cluster local:2 -o recordings
as host job new --model model.sealed --recording recordings "${data[@]}" --epochs 2 --learning-rate 0.001 \
  --warmup-steps 2 --clip-norm 1 --receiver bob -o job.json ${JOB_OPTIONS:-}

challenges=() approvals=()
for party in owner "${parties[@]}"; do
  as $party party add ./*.party >/dev/null
  as $party job challenge job.json -o $party.challenge
  challenges+=(--challenge $party.challenge) approvals+=(--approval $party.approval)
done
as host job attest job.json --recording recordings "${challenges[@]}" --cluster local:2 -o tees.report
for party in owner "${parties[@]}"; do
  as $party job approve job.json --attestation tees.report --recording recordings \
    --architecture architecture.onnx -o $party.approval --yes >$party.read
done
cat carol.read

# The parties can now go offline.
as host job run job.json --model model.sealed "${data[@]}" "${approvals[@]}" --cluster local:2 \
  --checkpoint job.checkpoint -o adapter.sealed
as bob job open job.json adapter.sealed -o adapter

# This base is public, so Bob can serve it himself. With a secret one he would use `grt seal adapter`.
echo "$question" | as bob chat "$model" --quantise q8_0 --max-new-tokens 60
echo "$question" | as bob chat "$model" --quantise q8_0 --max-new-tokens 60 --adapter adapter
