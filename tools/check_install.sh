#!/bin/sh
# Installs opreg outside the checkout, from a wheel and from the git URL of its last commit, and
# runs the demo in a directory that has a `codegen` package of its own.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

"${PYTHON:-python3}" -m venv "$scratch/venv"
python="$scratch/venv/bin/python"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$checkout"
cp -R "$checkout/examples" "$scratch/project"
cd "$scratch/project"
mkdir codegen
echo 'OWNER = "the user"' > codegen/__init__.py

for source in "$scratch"/opreg-*.whl "git+file://$checkout"; do
    "$python" -m pip install --quiet "$source"
    "$python" demo.py > /dev/null
    "$scratch/venv/bin/opreg" list > /dev/null
    "$python" -c 'import codegen, opreg_codegen; assert codegen.OWNER == "the user"'
    if "$python" -m pip list --format freeze | grep -iE '^(torch|mpi4py|mpich|onnx)='; then
        echo "the base install must not pull these in" >&2
        exit 1
    fi
    "$python" -m pip uninstall --quiet --yes opreg
    echo "works when installed from $source"
done
