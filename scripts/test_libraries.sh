#!/usr/bin/env bash
# Tests fastembed, optimum and torchvision's detectors on grt. Run `make test` first, and install PyTorch in .venv.
#
# optimum needs an older transformers than the other tests do, so both libraries get an environment of their
# own in FOLDER. It sees the packages of .venv behind its own, which saves a second copy of PyTorch.
set -euo pipefail

folder=$(realpath -m "${1:?usage: scripts/test_libraries.sh FOLDER [PYTEST OPTIONS]}")
shift
cd "$(dirname "$0")/.."

packages_of() {
  "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

.venv/bin/python -m venv --without-pip "$folder"
echo "import site; site.addsitedir('$(packages_of .venv)')" >"$(packages_of "$folder")/project.pth"
"$folder/bin/python" -m pip install -q --no-compile --no-warn-conflicts fastembed==0.10.0 optimum-onnx==0.1.0
# transformers would import torchvision if it could, and fail where that was built for another PyTorch.
"$folder/bin/python" -m pip install -q --no-compile --no-deps --upgrade --target "$folder/vision" torchvision==0.28.0
# The tests skip a library that they cannot import, which here would hide a broken installation.
"$folder/bin/python" -c 'import fastembed, optimum.onnxruntime'
# The huggingface_hub in .venv names a plugin that the older one here lacks.
pytest=("$folder/bin/python" -m pytest --disable-plugin-autoload -p pytest_asyncio.plugin "$@")
"${pytest[@]}" tests/grt/inference/stand_in/test_{libraries,t5_small}.py
PYTHONPATH=$folder/vision "${pytest[@]}" tests/grt/inference/stand_in/test_detectors.py
