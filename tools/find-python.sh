#!/usr/bin/env bash
# Prints the path of the Python version that .python-version specifies. If there is none, uv installs it; without uv, the
# script fails with the command to run. PYTHON, if set, is the only candidate.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(< .python-version)

print_path_if_version_matches() {
  "$1" -c "import sys; sys.exit(1) if '%d.%d' % sys.version_info[:2] != '$version' else print(sys.executable)" 2> /dev/null
}

if [[ -n ${PYTHON:-} ]]; then
  print_path_if_version_matches "$PYTHON" && exit
  echo "capt-ray requires Python $version, but PYTHON=$PYTHON is another version or does not run." >&2
  exit 1
fi
for candidate in "python$version" python3 python; do
  print_path_if_version_matches "$candidate" && exit
done
if command -v uv > /dev/null; then
  uv python find --system "$version" 2> /dev/null && exit
  uv python install "$version" >&2 && uv python find --system "$version" && exit
fi
cat >&2 << END
capt-ray requires Python $version, the latest version that Ray supports, and none was found. Install it with uv
(https://docs.astral.sh/uv/), then run this command again:

    pipx install uv && uv python install $version

Or specify an interpreter: make PYTHON=/path/to/python$version
END
exit 1
