# Sourced by the other scripts: goes to the checkout, then makes, fills and activates .venv. $1 names the extras.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
source .venv/bin/activate
installed=".venv/installed-${1:-base}"
if ! cmp -s pyproject.toml "$installed"; then
  echo "Installing into .venv ..."
  # The release of torch that the tests and the published figures use.
  pip install --quiet torch==2.13.0 --editable ".${1:+[$1]}"
  cp pyproject.toml "$installed"
fi
