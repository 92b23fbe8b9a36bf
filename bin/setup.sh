# What bin/up and bin/test share. It keeps to bash 3.2, which macOS ships. They set $root first.

venv=$root/.venv

say() { printf 'inferq: %s\n' "$*" >&2; }
die() { say "$*"; exit 78; }
have() { command -v "$1" >/dev/null 2>&1; }

# Prints the interpreter's real path if it is new enough. It runs in /, so that pyenv goes by the user's
# own choice and not by this project's .python-version.
check_python() {
    (cd / && "$1" -c 'import sys, ensurepip; sys.version_info >= (3, 11) or sys.exit(1); print(sys.executable)') \
        2>/dev/null
}

find_python() {
    local candidate
    if [ -n "${PYTHON:-}" ]; then
        check_python "$PYTHON" || die "PYTHON=$PYTHON is not the name or full path of a Python 3.11+ with venv."
        return
    fi
    for candidate in "python$(cat "$root/.python-version")" python3 python3.12 python3.13 python3.14 python \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.*/bin/python3 "$(uv python find '>=3.11' 2>/dev/null)"; do
        check_python "$candidate" && return
    done
    if python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        die "This Python cannot make virtual environments: run \`sudo apt-get install python3-venv\`."
    fi
    die "Python 3.11 or newer is needed: get it with \`sudo apt-get install python3.11-venv\`," \
        "\`brew install python@3.11\` or \`uv python install 3.11\`, or name yours in PYTHON."
}

# install_project [EXTRA...]: makes .venv hold the project with these extras, at the versions in constraints.txt.
install_project() {
    local stamp=$venv/inferq-installed inputs place='' last='' extras='' extra python missing=''
    inputs=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
    if [ -f "$stamp" ]; then
        { read -r place; read -r last; read -r extras; } <"$stamp" || true
    fi

    # An environment breaks when its folder is moved or copied, or its Python is removed. -P needs 3.11.
    if [ "${place:-$root}" != "$root" ] || ! "$venv/bin/python" -P -c '' 2>/dev/null; then
        python=$(find_python) || exit
        say "Making $venv with $python."
        "$python" -m venv --clear "$venv" || die "Could not make $venv."
        last='' extras=''
    fi
    [ "$last" = "$inputs" ] || missing=yes
    for extra in "$@"; do
        case ",$extras," in
            *",$extra,"*) ;;
            *) missing=yes extras=${extras:+$extras,}$extra ;;
        esac
    done
    [ -n "$missing" ] || return 0

    say "Installing inferq${extras:+[$extras]}. The first time, this takes a few minutes."
    printf '%s\n' "$root" >"$stamp"
    [ -e "$venv/bin/pip3" ] || "$venv/bin/python" -m ensurepip >/dev/null
    (cd "$root" && "$venv/bin/python" -m pip install --disable-pip-version-check \
        --constraint constraints.txt --editable ".${extras:+[$extras]}") >"$venv/install.log" 2>&1 || {
        tail -n 20 "$venv/install.log" >&2
        die "The installation failed; all that pip said is in $venv/install.log."
    }
    printf '%s\n' "$root" "$inputs" "$extras" >"$stamp"
}
