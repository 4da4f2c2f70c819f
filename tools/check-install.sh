#!/usr/bin/env bash
# Installs the last commit in two new environments, from a wheel and from a git URL, and runs the demo in each.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=$("$repository/tools/find-python.sh")
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
cd "$temp_directory"

for method in wheel git; do
  "$python" -m venv "$method"
  package="git+file://$repository"
  if [ "$method" = wheel ]; then
    wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$package"
    package=$(echo dist/*.whl)
  fi
  # Without constraints.txt, so that the dependencies are those that a user would get.
  "$method/bin/pip" install --quiet "$package"
  "$method/bin/capt-ray" demo --out "demo-$method"
  "$method/bin/capt-ray" export "demo-$method/update" --out "model-$method"
  test -f "$method"/lib/python*/site-packages/capt_ray/py.typed
  echo "installed from $method: passed"
done
