# Sourced by the other scripts. Defines $root, make_venv and the setup functions.
# PYTHON picks the interpreter, VENV the environment and TORCH_VERSION (or "newest") the torch.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# make_venv DIR: create the environment if needed, give it torch and put it first on PATH.
# NumPy comes along because importing torch warns without it.
make_venv() {
    [[ -x $1/bin/pip ]] || "${PYTHON:-python3}" -m venv "$1"
    VIRTUAL_ENV=$(cd "$1" && pwd)
    export VIRTUAL_ENV PATH="$VIRTUAL_ENV/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
    if [[ ${TORCH_VERSION:-} == newest ]]; then
        pip install --quiet --upgrade torch numpy
    elif [[ -n ${TORCH_VERSION:-} ]] || ! pip show --quiet torch 2>/dev/null; then
        echo "Installing torch ${TORCH_VERSION:-2.13.0} in $1" >&2
        pip install --quiet "torch==${TORCH_VERSION:-2.13.0}" numpy
    fi
}

# setup [EXTRAS]: install this checkout, unless it has been with the same pyproject.toml.
setup() {
    make_venv "${VENV:-$root/.venv}"
    local stamp="$VIRTUAL_ENV/installed-${1:-package}.toml"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing compiled_optim${1:+[$1]}" >&2
        pip install --quiet --editable "$root${1:+[$1]}"
        cp "$root/pyproject.toml" "$stamp"
    fi
}

# DeepSpeed, in a folder of its own, since other packages act differently once they can import it.
setup_deepspeed() {
    DEEPSPEED="$VIRTUAL_ENV/deepspeed"
    if [[ ! -d $DEEPSPEED ]]; then
        echo "Installing DeepSpeed" >&2
        pip install --quiet pydantic psutil
        DS_BUILD_OPS=0 pip install --quiet --target "$DEEPSPEED" --no-deps --no-build-isolation \
            deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
    fi
}

# The peers, and Triton for the check of CUDA kernels. Their dependencies would replace torch.
setup_without_dependencies() {
    local stamp="$VIRTUAL_ENV/installed-peers.txt"
    if ! cmp -s "$root/perf/requirements.txt" "$stamp"; then
        echo "Installing the peers" >&2
        pip install --quiet --no-deps --requirement "$root/perf/requirements.txt"
        cp "$root/perf/requirements.txt" "$stamp"
    fi
    # A CUDA build of torch brings its own. This is the one for torch 2.13.
    if [[ $(uname) == Linux ]] && ! pip show --quiet triton 2>/dev/null; then
        pip install --quiet --no-deps triton==3.7.1
    fi
}
